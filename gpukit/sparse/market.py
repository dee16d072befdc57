"""Matrix Market files, which SciPy reads.

Its reader takes the start of each number and skips the rest of the line, so that "1,5" and "1D3" would both
be 1. It also crashes on a last line that has anything after its number but no end. So it gets whole lines,
which have been held to the format's grammar.
"""

import codecs
import io
import os
import shutil
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import scipy.io
from scipy.sparse import coo_array

_WHOLE, _REAL = r"-?[0-9]+", r"-?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?|nan)"
# The numbers of a line, each with a pattern and an example.
_INDICES = [(_WHOLE, "3"), (_WHOLE, "1")]
_VALUES = {
    "pattern": [],
    "complex": [(_REAL, "1.5"), (_REAL, "-2e3")],
    **{field: [(_REAL, "-1.5e3")] for field in ("real", "double")},
    **{field: [(rf"{_WHOLE}(\.0*)?", "15")] for field in ("integer", "unsigned-integer")},
}
_QUOTED_LENGTH = 60


def read(path: str | os.PathLike[str]) -> Any:
    """A COO array."""
    content = _text(path)
    try:
        _, _, entries, layout, field, symmetry = _header(content)
        _check_lines(content, layout, field)
        matrix = coo_array(scipy.io.mmread(io.BytesIO(content), spmatrix=False))
        if layout == "coordinate" and symmetry != "general":
            _check_triangle(matrix.row[:entries], matrix.col[:entries], symmetry)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return matrix


def _text(path: str | os.PathLike[str]) -> bytes:
    content = io.BytesIO()
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", errors="replace") as file:
        try:
            shutil.copyfileobj(file, codecs.getwriter("utf-8")(content))
        except OSError as error:
            raise OSError(f"{os.fspath(path)}: {error}") from None
    content.write(b"\n")
    return content.getvalue()


def _header(content: bytes) -> Any:
    try:
        return scipy.io.mminfo(io.BytesIO(content))
    except ValueError as error:
        start = content[:_QUOTED_LENGTH].decode(errors="replace")
        raise ValueError(
            f"{str(error).rstrip('.')}. The file must be UTF-8 text, plain or in .gz or .bz2, with a header such as "
            f"'%%MatrixMarket matrix coordinate real general' and a line of sizes; it starts with {start!r}"
        ) from None


def _check_lines(content: bytes, layout: str, field: str) -> None:
    numbers = _INDICES * (layout == "coordinate") + _VALUES[field]
    entry, line = r"[ \t]+".join(pattern for pattern, _ in numbers), pl.col("line")
    lines = pl.scan_lines(content, row_index_name="number", row_index_offset=1)
    sizes = lines.filter(~line.str.contains(r"^\s*(%|$)")).head(1).collect(engine="streaming")["number"].item()
    faults = lines.slice(sizes).filter(~line.str.contains(rf"(?i-u)^\s*({entry})?\s*$"))
    for number, text in faults.head(1).collect(engine="streaming").rows():
        example = " ".join(example for _, example in numbers)
        raise ValueError(
            f"line {number} is {text[:_QUOTED_LENGTH]!r}, and with '{layout} {field}' in the header "
            f"an entry is written like {example!r}"
        )


def _check_triangle(row: Any, column: Any, symmetry: str) -> None:
    """SciPy mirrors each entry, so one that the file lists on both sides would count twice."""
    above, below = row < column, row > column
    if above.any() and below.any():
        places = np.minimum(row, column).astype(np.int64) << 32 | np.maximum(row, column)
        if len(twice := np.intersect1d(places[above], places[below])):
            i, j = (int(each) + 1 for each in divmod(twice[0], 1 << 32))
            raise ValueError(
                f"a {symmetry} file lists one triangle, and this has both ({i}, {j}) and ({j}, {i}); "
                "if it lists every entry, its header must say 'general'"
            )
