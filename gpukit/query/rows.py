"""A prepared query that returns rows, in their order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from gpukit.backends.device import Buffer, Bytes, Capabilities, Queue
from gpukit.kernels.compact import matching_rows
from gpukit.kernels.project import Output, project, project_rows
from gpukit.kernels.rows import ROW_PADDING, Segment, buffers_read, group_size
from gpukit.query import host
from gpukit.query.lower import Lowering
from gpukit.query.plan import Query
from gpukit.query.scan import TableScan
from gpukit.query.terms import Bindings, Literal, Term
from gpukit.shader.values import TRUE
from gpukit.table.arrow import PHYSICAL, booleans, to_frame
from gpukit.table.encoding import Encoding, narrowest
from gpukit.table.table import Table

# Rows are written and downloaded in pieces, so that a large result needs little device memory.
_PIECE_BYTES = 128 << 20
_MAX_OUTPUTS = 32


@dataclass(frozen=True)
class _Result:
    """A column that a kernel writes: the plane of its codes, and of its validity if it has nulls."""

    encoding: Encoding
    codes: Output
    validity: Output | None

    @staticmethod
    def of(term: Term, bindings: Bindings) -> "_Result":
        if term.encoding.dictionary is not None:
            bits = narrowest(0, term.high)[0] if term.bits else 32
        else:
            term = bindings.plain(term)
            bits = 1 if term.dtype == pl.Boolean else 8 * PHYSICAL[type(term.dtype)].itemsize
        code = term.code if bits == 1 else term.code.bits()
        return _Result(term.encoding, Output(code, bits), None if term.valid is TRUE else Output(term.valid, 1))

    def outputs(self) -> list[Output]:
        return [self.codes] if self.validity is None else [self.codes, self.validity]

    def series(self, planes: Mapping[Output, Bytes], rows: int) -> pl.Series:
        data, validity = planes[self.codes], None if self.validity is None else planes[self.validity]
        if self.codes.bits == 1:
            return booleans(data, rows, validity)
        is_plain = self.encoding.offset is None
        codes = data.view(PHYSICAL[type(self.encoding.dtype)] if is_plain else f"u{self.codes.bits // 8}")
        return self.encoding.decode(codes, validity)


@dataclass(frozen=True)
class _Piece:
    """`rows` rows of a segment from number `skip`: among those `listed`, or else among all."""

    segment: Segment
    listed: Buffer | None
    skip: int
    rows: int


class RowsPlan:
    def __init__(self, query: Query, table: Table) -> None:
        self._query, capabilities = query, table.device.capabilities
        self._on_host: dict[int, pl.Series] = {}
        for _, index in query.outputs:
            node = query.nodes[index]
            if node.op == "column" and isinstance(column := table.columns[node.option], pl.Series):
                self._on_host[index] = column
        computed = dict.fromkeys(index for _, index in query.outputs if index not in self._on_host)
        lowering = Lowering(query, table, computed)
        self._constants: dict[int, pl.Series] = {}
        self._results: dict[int, _Result] = {}
        for index in computed:
            if isinstance(operand := lowering.operands[index], Literal):
                self._constants[index] = host.compute_early(query, {}, index)
            else:
                self._results[index] = _Result.of(operand, lowering.bindings)
        outputs = dict.fromkeys(output for result in self._results.values() for output in result.outputs())
        self._batches = list(_batches(outputs, capabilities))
        self._size, self._predicate = group_size(capabilities), None
        if lowering.keep is TRUE:
            self.strategy, self.reason = "project", "no filter: each row is computed in place"
        else:
            self.strategy, self.reason = (
                "compact",
                "the filter is written as a bit mask, and its rows gathered in order",
            )
            self._predicate = project_rows((Output(lowering.keep, 1),), "tiles", self._size)
            capabilities.check(self._predicate.kernel)
        for batch in self._batches:
            capabilities.check(project_rows(batch, "listed" if self._predicate else "tiles", self._size).kernel)
        widest = max((output.bits for output in outputs), default=1)
        self._piece_rows = min(_PIECE_BYTES, capabilities.max_binding_bytes) * 8 // widest // ROW_PADDING * ROW_PADDING
        self.scan = TableScan(lowering)

    def run(self, queue: Queue) -> pl.DataFrame:
        arguments = self.scan.begin(queue)
        frames = [self._frame(queue, piece, arguments) for piece in self._pieces(queue, arguments)]
        return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=False)

    def _pieces(self, queue: Queue, arguments: Mapping[str, Any]) -> list[_Piece]:
        kept: list[_Piece] = []
        for segment in self.scan.segments:
            listed, rows = None, segment.rows
            if self._predicate and rows:
                listed, rows = matching_rows(queue, self._predicate, rows, segment.arguments(arguments))
            kept.append(_Piece(segment, listed, 0, rows))
        total = sum(piece.rows for piece in kept)
        offset, length = self._query.slice or (0, total)
        start = offset + total if offset < 0 else offset
        pieces = []
        for whole in kept:
            stop = min(start + length, whole.rows)
            skips = range(max(start, 0), stop, self._piece_rows)
            pieces += [_Piece(whole.segment, whole.listed, skip, min(self._piece_rows, stop - skip)) for skip in skips]
            start -= whole.rows
        return pieces or [_Piece(kept[0].segment, kept[0].listed, 0, 0)]

    def _frame(self, queue: Queue, piece: _Piece, shared: Mapping[str, Any]) -> pl.DataFrame:
        source = "listed" if self._predicate else "range" if piece.skip % ROW_PADDING else "tiles"
        arguments = piece.segment.arguments({**shared, "indices": piece.listed})
        planes: dict[Output, Bytes] = {}
        for batch in self._batches:
            scan, widths = project_rows(batch, source, self._size), [output.bits for output in batch]
            for output, plane in zip(
                batch, project(queue, scan, widths, piece.skip, piece.rows, arguments), strict=True
            ):
                planes[output] = queue.download(plane, (piece.rows * output.bits + 7) // 8)
        columns = {index: result.series(planes, piece.rows) for index, result in self._results.items()}
        columns |= {index: series.new_from_index(0, piece.rows) for index, series in self._constants.items()}
        columns |= self._host_columns(queue, piece)
        return to_frame({name: columns[index] for name, index in self._query.outputs}, piece.rows)

    def _host_columns(self, queue: Queue, piece: _Piece) -> dict[int, pl.Series]:
        first = piece.segment.first_row
        if piece.listed is None or not self._on_host or not piece.rows:
            return {index: series.slice(first + piece.skip, piece.rows) for index, series in self._on_host.items()}
        rows = queue.download(piece.listed, 4 * (piece.skip + piece.rows)).view(np.uint32)[piece.skip :] + first
        return {index: series[rows] for index, series in self._on_host.items()}


def _batches(outputs: Mapping[Output, None], capabilities: Capabilities) -> Iterator[tuple[Output, ...]]:
    """As many outputs to a kernel as it can bind, with their inputs and the list of rows."""
    batch: list[Output] = []
    inputs: set[Any] = set()
    for output in outputs:
        own = buffers_read([output.value])
        if batch and (len(inputs | own) + len(batch) + 2 > capabilities.max_bindings or len(batch) == _MAX_OUTPUTS):
            yield tuple(batch)
            batch, inputs = [], set()
        batch.append(output)
        inputs |= own
    if batch:
        yield tuple(batch)
