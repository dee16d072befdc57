"""Chooses how to store a matrix, and says why."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.device import Queue
from gpukit.errors import UnsupportedError
from gpukit.kernels.spmv_csr import LANE_RUN, TILE
from gpukit.kernels.spmv_slices import SLICE_LANES, bits_for
from gpukit.sparse.compressed import Compressed
from gpukit.sparse.conversion import MAX_KEYS, Conversion, Keys, distinct_values, upload_segments
from gpukit.sparse.csr import build_csr
from gpukit.sparse.ell import EllSurvey, cut_rows, slice_widths
from gpukit.sparse.layout import Layout

LAYOUTS, ENCODINGS = ("ell", "csr"), ("plain", "dictionary", "constant")

# One thread converts a whole row, and lavapipe ends a thread after 65,535 loop iterations.
MAX_ELL_WIDTH = 4096
# A segment's words are counted in 32 bits.
_MAX_SLOTS = 1 << 29
# Past this many slots for each entry, skipping padding takes ELL longer than finding the rows takes CSR.
_ELL_PADDING = 1.5
# A thread sums a row of this many entries in the time of a launch. Longer ones need enough others to hide behind.
_ELL_SHORT_ROW, _ELL_ROWS = 96, 1 << 15


class Format(NamedTuple):
    """What `format=` asks for. A part that is none is chosen from the matrix."""

    layout: str | None
    encoding: str | None

    @staticmethod
    def parse(text: object) -> "Format":
        if not isinstance(text, str):
            raise TypeError(f"format must be a string, not {type(text).__name__}")
        parts = [] if text == "auto" else text.split("+")
        layout, encoding = (next((part for part in parts if part in names), None) for names in (LAYOUTS, ENCODINGS))
        if len(parts) != bool(layout) + bool(encoding):
            raise ValueError(
                f"format must be 'auto', a layout {LAYOUTS}, an encoding of the values {ENCODINGS}, "
                f"or one of each such as 'ell+plain', not {text!r}"
            )
        return Format(layout, encoding)


class Stored(NamedTuple):
    layout: Layout | None  # none if there is nothing for a kernel to read
    format: str
    reason: str


def convert(queue: Queue, matrix: Compressed, wanted: Format) -> Stored:
    entries = len(matrix.data)
    if not entries:
        return Stored(None, f"{wanted.layout or 'csr'}+{wanted.encoding or 'constant'}", "the matrix has no entries")
    most_slots = min(queue.device.capabilities.max_binding_bytes // max(4, matrix.data.itemsize), _MAX_SLOTS)
    widths = slice_widths(matrix)
    objection = _objection_to_ell(widths, entries, most_slots, wanted.layout)
    if objection and wanted.layout == "ell":
        raise UnsupportedError(f"format 'ell' cannot apply: {objection}")
    row_cuts = [] if objection else cut_rows(widths, matrix.shape[0], most_slots - most_slots % TILE)
    cuts = matrix.indptr[row_cuts].tolist() or [*range(0, entries, most_slots - most_slots % TILE), entries]
    segments = upload_segments(queue, matrix, cuts)

    distinct = None if wanted.encoding == "plain" else distinct_values(queue, matrix, segments, LANE_RUN)
    encoding, why = _choose_encoding(matrix, distinct, wanted.encoding)
    conversion = Conversion(queue, matrix, segments, None if encoding == "plain" else distinct)

    if not objection:
        survey = EllSurvey(conversion, widths, row_cuts)
        if wanted.layout or survey.nbytes <= matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes:
            padding, ell = 1 - entries / (SLICE_LANES * widths.sum()), survey.ell
            columns = f"{ell.column_bits}-bit {'codes for its diagonals' if ell.has_table else 'offsets'}"
            return Stored(survey.build(), f"ell+{encoding}", f"ELL has {padding:.0%} padding, and {columns}; {why}")
        objection = "ELL would take more memory than the CSR arrays"
    layout = build_csr(conversion)
    columns = f"columns take {layout.csr.column_bits} bits{', the commonest side by side' if layout.order else ''}"
    return Stored(layout, f"csr+{encoding}", f"{objection}; {columns}; {why}")


def _objection_to_ell(widths: NDArray[Any], entries: int, most_slots: int, wanted: str | None) -> str | None:
    longest, limit = int(widths.max()), min(MAX_ELL_WIDTH, (most_slots - most_slots % TILE) // SLICE_LANES)
    if wanted == "csr":
        return "CSR was asked for"
    if longest > limit:
        return f"a row has {longest:,} entries, and ELL holds at most {limit:,}"
    if wanted == "ell":
        return None
    if (slots := SLICE_LANES * int(widths.sum())) > _ELL_PADDING * entries:
        return f"the rows are skewed, so ELL would be {1 - entries / slots:.0%} padding"
    if longest > max(_ELL_SHORT_ROW, entries // _ELL_ROWS):
        return f"a row of {longest:,} entries is too long for one thread"
    return None


def _choose_encoding(matrix: Compressed, distinct: Keys | None, wanted: str | None) -> tuple[str, str]:
    if wanted == "plain":
        return wanted, "plain values were asked for"
    if distinct is None:
        encoding, why = "plain", f"it has over {MAX_KEYS} distinct values"
    elif len(distinct) == 1:
        encoding, why = "constant", "all values are equal"
    else:
        saves = np.ceil(len(matrix.data) * bits_for(len(distinct)) / 8) + distinct.nbytes < matrix.data.nbytes
        encoding, why = "dictionary" if saves else "plain", f"it has {len(distinct)} distinct values"
    if wanted and (distinct is None or (wanted == "constant" and len(distinct) > 1)):
        raise UnsupportedError(f"format {wanted!r} cannot apply: {why}")
    return wanted or encoding, why
