"""The Polars engine for frames that were never uploaded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Never

import polars as pl

from gpukit.backends import discovery
from gpukit.backends.device import Device
from gpukit.config import requested_backend, settings
from gpukit.errors import DeviceMemoryError, UnsupportedError
from gpukit.query import hook, translate
from gpukit.query.assignment import Assignment, assign_scan
from gpukit.query.execute import Execution
from gpukit.query.prediction import Estimate
from gpukit.query.resident.scannable import Scannable
from gpukit.run import Recorder

# Polars is done with fewer rows before a device has received them and planned the query.
_LEAST_ROWS = 1 << 20
_NO_GPU = "there is no GPU, or the cpu backend was asked for"


class Engine(hook.Hook):
    """Runs a query on ordinary frames on the GPU, if that is predicted to be clearly faster than Polars.

        frame.lazy().group_by("zone").agg(pl.col("tip").mean()).collect(engine=gk.Engine())

    The prediction counts transfer and compilation, and `last_run().reason` shows it. Only the columns
    that the query uses are sent, and none stays. Queries on uploaded tables run as they always do.

    Args:
        always: Use the device whatever the prediction. So does a forced `strategy`.
    """

    def __init__(self, *, always: bool = False) -> None:
        if not isinstance(always, bool):
            raise TypeError(f"always must be True or False, not {always!r}")
        super().__init__(hook.usual_engine())
        self._always = always

    def __repr__(self) -> str:
        return f"gpukit.Engine({'always=True' if self._always else ''})"

    def collect(self, lf: pl.LazyFrame, **options: Any) -> Any:
        if options.get("background") or options.get("post_opt_callback"):
            return self._previous.collect(lf, **options)
        recorder, flags = Recorder(), options["optimizations"]
        visitor = translate.visit(lf, flags)
        if problem := translate.version_problem(visitor):
            return self._in_polars(lf, flags, recorder, problem, 0)
        inputs = translate.inputs(visitor, Scannable)
        if inputs.resident or inputs.has_cpu_table:
            return Execution(flags, self._previous).collect([lf])[0]
        if inputs.largest is None:
            return self._in_polars(lf, flags, recorder, "the query reads no frame in memory; upload its scan", 0)
        if requested_backend() == "cpu":
            return self._in_polars(lf, flags, recorder, _NO_GPU, inputs.rows)
        if self._always or settings().strategy != "auto":
            if (device := discovery.current_device()) is None:
                return self._in_polars(lf, flags, recorder, _NO_GPU, inputs.rows)
            return _Uploading(flags, self._previous, device, "the device was asked for").collect_one(lf)
        if inputs.rows < _LEAST_ROWS:
            reason = f"predicted to be faster in Polars, as is any query on under {_LEAST_ROWS:,} rows"
            return self._in_polars(lf, flags, recorder, reason, inputs.rows)
        return self._where_faster(lf, flags, visitor, inputs.largest, recorder)

    def collect_all(self, lfs: Iterable[pl.LazyFrame], **options: Any) -> list[pl.DataFrame]:
        queries = list(lfs)
        if any(map(hook.is_ours, queries)):
            return super().collect_all(queries, **options)
        return [self.collect(query, **options) for query in queries]

    def _where_faster(
        self, query: pl.LazyFrame, flags: pl.QueryOptFlags, visitor: Any, path: list[int], recorder: Recorder
    ) -> pl.DataFrame:
        outlines = _Outlines()
        outline = outlines.beside(None, translate.frame_at(visitor, path[0]))
        device = discovery.current_device() if (has_started := discovery.has_started()) else None
        if has_started and device is None:
            return self._in_polars(query, flags, recorder, _NO_GPU, outline.rows)
        chain = translate.chain(visitor, outline, path, query, outlines)
        if chain.obstacle or not chain.stages:
            recorder.fallbacks += [chain.obstacle] if chain.obstacle else []
            return self._in_polars(query, flags, recorder, "the device cannot run the query", outline.rows)
        estimate = Estimate(chain.stages[-1].query, outlines.frames)
        if (prediction := estimate.on(device)).favours_device and device is None:
            if (device := discovery.current_device()) is None:
                return self._in_polars(query, flags, recorder, _NO_GPU, outline.rows)
            prediction = estimate.on(device)
        start = perf_counter()
        if device is not None and prediction.favours_device:
            frame = _Uploading(flags, self._previous, device, str(prediction)).collect_one(query)
        else:
            frame = self._in_polars(query, flags, recorder, str(prediction), outline.rows)
        estimate.took(perf_counter() - start, on_device=prediction.favours_device)
        return frame

    def _in_polars(
        self, query: pl.LazyFrame, flags: pl.QueryOptFlags, recorder: Recorder, reason: str, rows: int
    ) -> pl.DataFrame:
        if recorder.fallbacks and settings().strict and discovery.current_device() is not None:
            raise UnsupportedError(recorder.fallbacks[0])
        start = perf_counter()
        frame = self._previous.collect(query, optimizations=flags)
        recorder.timings["polars"] = perf_counter() - start
        recorder.scanned("cpu", discovery.CPU_NAME, "polars", reason, rows)
        recorder.publish()
        return frame


@dataclass(eq=False)
class _Outline:
    """What translation asks of a table, for a frame that has yet to be uploaded."""

    schema: dict[str, pl.DataType]
    rows: int

    def may_be_large(self, _query: object) -> bool:
        return False


class _Outlines:
    """Stands in for `Companions`, and notes the frames that would be uploaded."""

    def __init__(self) -> None:
        self.frames: list[pl.DataFrame] = []

    def beside(self, _resident: object, frame: pl.DataFrame) -> _Outline:
        self.frames.append(frame)
        return _Outline(dict(zip(frame.columns, frame.dtypes, strict=True)), frame.height)

    def reached(self, _resident: object, _table: object) -> Never:
        raise AssertionError("a query that reads an uploaded table is never outlined")

    def united(self, sources: Sequence[_Outline], _names: tuple[str, ...]) -> _Outline:
        return _Outline(sources[0].schema, sum(source.rows for source in sources))

    def merged(self, parts: Sequence[translate.Stage]) -> _Outline:
        return _Outline(parts[0].query.schema, sum(part.sources[0].rows for part in parts))


class _Uploading(Execution):
    """The plan's largest frame is uploaded, and is then the table that the query scans."""

    def __init__(self, flags: pl.QueryOptFlags, usual: pl.Engine, device: Device, reason: str) -> None:
        super().__init__(flags, usual)
        self._device, self._reason = device, reason

    def collect_one(self, query: pl.LazyFrame) -> pl.DataFrame:
        start, recorder = perf_counter(), self._recorder
        frame = self._intercepted(query, self._flags)
        if not recorder.scans:
            recorder.scanned("cpu", discovery.CPU_NAME, "polars", "the device could not run the query", 0)
        backend, device, strategy, reason = recorder.scans[0]
        recorder.scans[0] = backend, device, strategy, f"{self._reason}; {reason}"
        self._finish(start)
        return frame

    def _assign(self, visitor: Any, query: pl.LazyFrame) -> list[Assignment]:
        path = translate.inputs(visitor, Scannable).largest
        assert path is not None
        try:
            source = self._companions.upload(translate.frame_at(visitor, path[0]), self._device)
        except DeviceMemoryError as error:
            if settings().strict:
                raise
            self._recorder.fallbacks.append(str(error))
            return []
        assignment = assign_scan(visitor, source, path, query, self._companions)
        if assignment.fallbacks and settings().strict:
            raise UnsupportedError("; ".join(dict.fromkeys(assignment.fallbacks)))
        self._recorder.fallbacks += assignment.fallbacks
        return [assignment]
