"""The columns that kernels write at the end of a query: to be downloaded, or kept as a table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.backends.device import PACKED_BYTES, Buffer
from gpukit.errors import UnsupportedError
from gpukit.kernels.project import Output, Piece, project, project_in_batches
from gpukit.kernels.rows import plane_bytes
from gpukit.query.lowering.terms import Bindings, Term
from gpukit.shader.types import UNSIGNED
from gpukit.shader.values import TRUE, Value
from gpukit.table.arrow import PHYSICAL, bitmap, booleans, entries, to_series
from gpukit.table.encoding import narrowest
from gpukit.table.table import Column


class _Result(NamedTuple):
    term: Term
    codes: Output
    upper: Output | None
    validity: Output | None

    @staticmethod
    def of(term: Term, bindings: Bindings, exists: Value, *, stored: bool) -> "_Result":
        validity = None if term.valid is TRUE else Output(term.valid, 1)
        if term.upper is not None:
            if stored:
                raise UnsupportedError(f"{term.dtype} values that may need more than 64 bits cannot stay on the device")
            return _Result(term, Output(term.code, 64), Output(term.upper, 64), validity)
        if term.encoding.dictionary is not None:
            term, bits = term._replace(code=exists.select(term.code, 0)), narrowest(0, term.high)[0]
        elif stored and not (term.dtype.is_float() and term.encoding.offset is None):
            term = bindings.coded(term)
            bits = 1 if term.dtype == pl.Boolean else narrowest(0, term.high - (term.encoding.offset or 0))[0]
            of = term.code.type if bits == 1 else UNSIGNED[max(bits, 32)]
            term = term._replace(code=(exists & term.valid).select(term.code.cast(of), 0))
        else:
            term = bindings.plain(term)
            bits = 1 if term.dtype == pl.Boolean else 8 * PHYSICAL[type(term.dtype)].itemsize
        return _Result(term, Output(term.code, bits), None, validity)

    def series(self, planes: Mapping[Output | None, Any], rows: int) -> pl.Series:
        data, validity, encoding = planes[self.codes], planes.get(self.validity), self.term.encoding
        if self.codes.bits == 1:
            return booleans(data, rows, validity)
        if encoding.dictionary is not None:
            return entries(encoding.dictionary, data.view(f"u{self.codes.bits // 8}"), validity)
        values = data.view(PHYSICAL[type(encoding.dtype)])
        return to_series(encoding.dtype, values, validity, self.upper and planes[self.upper].view(np.int64))


class Results:
    """Some terms, each under a number of the caller's.

    A lookup has a row for every bin. Where no group `exists`, the terms may be past their bounds, so zero is stored.
    """

    def __init__(self, terms: Mapping[int, Term], bindings: Bindings, exists: Value = TRUE, *, stored: bool) -> None:
        self.stored = stored
        self._results = {index: _Result.of(term, bindings, exists, stored=stored) for index, term in terms.items()}
        parts = (part for each in self._results.values() for part in (each.codes, each.upper, each.validity))
        self.outputs = tuple(dict.fromkeys(part for part in parts if part))
        self._row_bits = sum(output.bits for output in self.outputs)
        self._masks = {each.validity for each in self._results.values()} - {
            each.codes for each in self._results.values()
        }

    def download(self, piece: Piece) -> dict[int, pl.Series]:
        """A large result comes a kernel's outputs at a time, and a small one in one wait."""
        queue, rows = piece.rows.queue, piece.length
        planes: dict[Output | None, Any] = {}
        is_small = plane_bytes(rows, self._row_bits) <= min(PACKED_BYTES, piece.rows.spare_bytes())
        for batch in [dict(project(self.outputs, piece))] if is_small else project_in_batches(self.outputs, piece):
            parts = [(plane, (rows * output.bits + 7) // 8) for output, plane in batch.items()]
            planes.update(zip(batch, queue.download_all(parts), strict=True))
        return {index: result.series(planes, rows) for index, result in self._results.items()}

    def from_arrays(self, arrays: Mapping[Value, NDArray[Any]], rows: int) -> dict[int, pl.Series]:
        """The same series, from the outputs' values as the host has worked them out."""
        planes: dict[Output | None, Any] = {}
        for output in self.outputs:
            values = arrays[output.value]
            if output.bits > 1:
                planes[output] = values if 8 * values.itemsize == output.bits else values.astype(f"u{output.bits // 8}")
            elif output not in self._masks or np.count_nonzero(values) < rows:
                planes[output] = bitmap(values)
        return {index: result.series(planes, rows) for index, result in self._results.items()}

    def store(self, pieces: Sequence[Piece]) -> dict[int, Column]:
        """Columns with a segment for each piece."""
        segments = [dict(project(self.outputs, piece, zeroed=True)) for piece in pieces]

        def planes(output: Output) -> tuple[Buffer, ...]:
            return tuple(segment[output] for segment in segments)

        return {
            index: Column(
                term.encoding,
                codes.bits,
                term.low,
                term.high,
                term.has_nan,
                planes(codes),
                validity and planes(validity),
            )
            for index, (term, codes, _, validity) in self._results.items()
        }
