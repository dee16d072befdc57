"""Parts on the workers of a Dask cluster. Dask holds them, sends the tasks, and rebuilds what a worker loses."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from threading import Lock
from typing import Any
from uuid import uuid4

import polars as pl
from distributed import Client, Future, KilledWorker, get_worker, stealing

from gpukit.backends import ledger
from gpukit.backends.discovery import device_for
from gpukit.config import requested_backend, settings
from gpukit.errors import GpukitError
from gpukit.query.plans.scan import PolarsMayRaiseError
from gpukit.query.resident.catalog import ColumnReport
from gpukit.query.resident.source import Source
from gpukit.query.spread import part
from gpukit.query.spread.part import Answer, Part, Parts, Task
from gpukit.run import listing
from gpukit.table.arrow import uncategorised

# Of the keys of our tasks.
_PREFIX = "gpukit"


@dataclass(frozen=True)
class _Recipe:
    """How a worker makes a part. It is no tuple, which Dask would search for tasks."""

    name: str
    plan: bytes
    backend: str | None  # none: the worker's own


@dataclass(frozen=True)
class _Summary:
    """What the client knows of a part."""

    name: str
    schema: dict[str, pl.DataType]
    rows: int
    contents: int
    whereabouts: tuple[str, str]
    columns: list[ColumnReport]


class _Held:
    """A part on a worker. If Dask moves it or spills it, only its recipe goes, and it is read again when it is used."""

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe, self._lock = recipe, Lock()
        self._loaded: tuple[Part, _Summary] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self._recipe,)

    def loaded(self) -> tuple[Part, _Summary]:
        with self._lock:
            self._loaded = self._loaded or _load(self._recipe)
            return self._loaded


def _load(recipe: _Recipe) -> tuple[Part, _Summary]:
    try:
        frame = pl.LazyFrame.deserialize(io.BytesIO(recipe.plan)).collect(engine="streaming")
    except (Exception, pl.exceptions.PanicException) as error:  # a part may run the user's own Python
        raise GpukitError(f"{recipe.name} cannot be read on the worker at {get_worker().address}: {error}") from None
    device = device_for(recipe.backend or requested_backend())
    made = frame if device is None else Source.of(frame, device)
    summary = dict(frame.schema), frame.height, _fingerprint(frame), part.whereabouts(made), list(part.columns(made))
    return made, _Summary(recipe.name, *summary)


def _fingerprint(frame: pl.DataFrame) -> int:
    """A hash of the values and their order, which is the same in every process."""
    columns = (pl.nth(at).cast(uncategorised(dtype)).alias(str(at)) for at, dtype in enumerate(frame.dtypes))
    rows = pl.struct(pl.int_range(pl.len()).alias("row"), *columns)
    return int(frame.lazy().select(rows.hash(0).bitwise_xor().fill_null(0)).collect(engine="streaming").item())


def _forbid_stealing() -> None:
    """Dask takes a part to be small, and would move it to any idle worker. No other library's tasks are affected."""
    stealing.fast_tasks.add(_PREFIX)


def _unpin(keys: list[str], dask_scheduler: Any) -> None:
    """If no worker is left when a part is lost, Dask waits for the very one that its task names."""
    dask_scheduler.set_restrictions(dict.fromkeys(keys, ()))


def _summarise(held: _Held) -> _Summary:
    return held.loaded()[1]


def _answer(held: _Held, message: bytes) -> Answer:
    """The message is pickled already, so that Dask looks for no tasks in its tuples."""
    task, *expected = pickle.loads(message)
    made, summary = held.loaded()
    if [summary.schema, summary.rows, summary.contents] != expected:
        raise GpukitError(
            f"{summary.name} had to be read again, and its contents have changed since gpukit.distribute(); "
            "distribute the table again"
        )
    return part.answer(made, task, f"{summary.whereabouts[1]} at {get_worker().address}")


@contextmanager
def _reaching(client: Client) -> Iterator[None]:
    if client.status in ("closing", "closed"):
        raise GpukitError("the Dask client is closed, and the parts of a distributed table go with their client")
    try:
        yield
    except CancelledError as error:
        raise GpukitError(f"Dask no longer has the table's parts; distribute it again: {error}") from None
    except KilledWorker as error:
        raise GpukitError(f"every worker that was given a part of the table died: {error}") from None


def _caught[T](work: Callable[..., T], *arguments: Any) -> T | Exception:
    """An error that the client expects is returned. A worker keeps a raised one, whose traceback holds the part."""
    try:
        return work(*arguments)
    except (GpukitError, PolarsMayRaiseError) as error:
        return type(error)(*error.args)


def _on_parts[T](
    client: Client, work: Callable[..., T], held: Sequence["Future[_Held]"], *more: Sequence[Any]
) -> list[T]:
    """Dask runs each call where its part is."""
    with _reaching(client):
        calls = client.map(partial(_caught, work), held, *more, key=_PREFIX, pure=False)
        results: list[Any] = client.gather(calls)
    for result in results:
        if isinstance(result, Exception):
            raise copy(result)  # which no frame of its own traceback refers to
    return results


class ClusterParts(Parts):
    def __init__(self, client: Client, held: list["Future[_Held]"], summaries: list[_Summary]) -> None:
        self._client, self._held, self._summaries = client, held, summaries
        self.schema, self.lengths = summaries[0].schema, [each.rows for each in summaries]
        backends, names = zip(*(each.whereabouts for each in summaries), strict=True)
        self.backend, self.name = listing(backends), f"{listing(names)} on a Dask cluster"

    @staticmethod
    def read(plans: dict[str, bytes], client: Client) -> "ClusterParts":
        """The workers take the parts in turn. Each plan comes under the name by which errors know it."""
        with _reaching(client):
            client.run_on_scheduler(_forbid_stealing)
            workers, held = cycle(sorted(client.nthreads()) or [None]), []
            for (name, plan), worker in zip(plans.items(), workers, strict=False):
                recipe, key = _Recipe(name, plan, settings().backend), f"{_PREFIX}-{uuid4().hex}"
                held.append(client.submit(_Held, recipe, key=key, workers=worker, allow_other_workers=bool(worker)))
            placed = [each.key for each in held if each.exception() is None]
            client.run_on_scheduler(_unpin, placed)
        first, *others = summaries = _on_parts(client, _summarise, held)
        for other in others:
            if list(other.schema.items()) != list(first.schema.items()):
                raise ValueError(f"{other.name} has the schema {other.schema}, and {first.name} has {first.schema}")
        return ClusterParts(client, held, summaries)

    def answer(self, tasks: Sequence[Task]) -> list[Answer]:
        pairs = zip(tasks, self._summaries, strict=True)
        messages = [pickle.dumps((task, each.schema, each.rows, each.contents)) for task, each in pairs]
        answers = _on_parts(self._client, _answer, self._held, messages)
        if nbytes := sum(int(frame.estimated_size()) for each in answers for frame in each.frames):
            is_metadata = all(query.is_row_count for query in tasks[0].queries)
            (ledger.enter_metadata if is_metadata else ledger.enter_download)(nbytes)
        return answers

    def columns(self) -> list[list[ColumnReport]]:
        """As they were when the parts were first read."""
        return [
            [
                column._replace(holdings=[each._replace(key=(held.key, each.key)) for each in column.holdings])
                for column in summary.columns
            ]
            for held, summary in zip(self._held, self._summaries, strict=True)
        ]

    def followed_by(self, other: Parts) -> Parts | None:
        if isinstance(other, ClusterParts) and other._client is self._client:
            return ClusterParts(self._client, self._held + other._held, self._summaries + other._summaries)
        return None
