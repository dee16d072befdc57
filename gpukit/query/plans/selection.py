"""Which rows, or which groups, make a query's result, and in what order."""

from collections.abc import Sequence
from dataclasses import replace

from gpukit.backends.device import Capabilities
from gpukit.kernels.compact import matching_rows
from gpukit.kernels.fields import Field
from gpukit.kernels.ordering import sort_rows
from gpukit.kernels.project import Output, Piece, projections
from gpukit.kernels.rows import ROW_PADDING, Rows
from gpukit.query.plans.results import Results
from gpukit.shader.values import TRUE, Value

# Rows are downloaded in pieces, so that a large result needs little device memory.
_DOWNLOADED_BYTES, _STORED_BYTES = 128 << 20, 8 << 30
# Reading so many rows takes a GPU less time than launching the kernel.
_FIRST_ROWS = 1 << 22


class Selection:
    """Making one raises `UnsupportedError` if the device cannot run its kernels."""

    def __init__(
        self,
        keep: Value,
        results: Results,
        capabilities: Capabilities,
        order: Sequence[Field] = (),
        slice_: tuple[int, int] | None = None,
    ) -> None:
        self._keep, self._order, self._slice = keep, order, slice_
        if keep is not TRUE:
            projections((Output(keep, 1),), "tiles", capabilities)
        projections(results.outputs, "tiles" if keep is TRUE and not order else "listed", capabilities)
        nbytes = min(_STORED_BYTES if results.stored else _DOWNLOADED_BYTES, capabilities.max_binding_bytes)
        widest = 64 if results.stored else max([8, *(output.bits for output in results.outputs)])
        self._piece_rows = min(nbytes * 8 // widest, 1 << 30) // ROW_PADDING * ROW_PADDING

    def pieces(self, rows: Rows) -> list[Piece]:
        return self.cut(self._kept(rows))

    def cut(self, kept: list[Piece]) -> list[Piece]:
        """The slice of some rows, in pieces that are small enough. There is at least one."""
        total = sum(piece.length for piece in kept)
        offset, length = self._slice or (0, total)
        start, step = offset + total if offset < 0 else offset, self._piece_rows
        pieces = []
        for whole in kept:
            stop = min(start + length, whole.length)
            pieces += [whole._replace(skip=at, length=min(step, stop - at)) for at in range(max(start, 0), stop, step)]
            start -= whole.length
        return pieces or [kept[0]._replace(length=0)]

    def _kept(self, rows: Rows) -> list[Piece]:
        wanted = sum(self._slice) if self._slice and self._slice[0] >= 0 else None
        if self._order:
            listed, length = sort_rows(rows, self._keep, self._order, wanted)
            return [Piece(rows, listed, 0, length)]
        kept = []
        for segment in rows.segments:
            part = rows._replace(segments=[segment])
            kept.append(Piece.whole(part) if self._keep is TRUE else self._matches(part, wanted))
            if wanted is not None and (wanted := wanted - kept[-1].length) <= 0:
                break
        return kept

    def _matches(self, part: Rows, wanted: int | None) -> Piece:
        """All of a segment's, or at least the first `wanted`. Those of a `head` are often near the start."""
        (segment,) = part.segments
        if wanted is not None and wanted < _FIRST_ROWS < segment.rows // 8:
            first = part._replace(segments=[replace(segment, rows=_FIRST_ROWS)])
            listed, length = matching_rows(first, self._keep, wanted)
            if length >= wanted:
                return Piece(part, listed, 0, length)
        listed, length = matching_rows(part, self._keep, wanted)
        return Piece(part, listed, 0, length)
