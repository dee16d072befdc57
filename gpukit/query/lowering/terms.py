"""A column expression as kernel code, with what is known about its values."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gpukit.errors import UnsupportedError
from gpukit.kernels import lookup
from gpukit.kernels.rows import plane, unpack
from gpukit.shader.types import BOOL, F32, F64, I32, I64, U32, U64, Type
from gpukit.shader.values import FALSE, TRUE, Value, bit_pattern, constant, parameter
from gpukit.table.arrow import PHYSICAL, TEXT
from gpukit.table.encoding import Encoding
from gpukit.table.table import Column

BOOLEAN = Encoding(pl.Boolean())
_MACHINE = {"b1": BOOL, "i8": I64, "u8": U64, "f4": F32, "f8": F64}
_MACHINE |= {f"{kind}{size}": machine for kind, machine in (("i", I32), ("u", U32)) for size in (1, 2, 4)}
_TYPES = {polars: _MACHINE[numpy.str[1:]] for polars, numpy in PHYSICAL.items()}
_LIMITS = {
    polars: (int(np.iinfo(numpy).min), int(np.iinfo(numpy).max))
    for polars, numpy in PHYSICAL.items()
    if numpy.kind in "iu"
} | {pl.Boolean: (0, 1), pl.UInt128: (0, 2**63 - 1)}


class Term(NamedTuple):
    """Bounds hold for rows that are valid; a null row's code may be anything unless it is a dictionary's.

    They are bounds of `code + offset` if the encoding has an offset, and else of the values.
    """

    code: Value
    valid: Value
    encoding: Encoding
    low: Any
    high: Any
    has_nan: bool = False
    bits: int = 0  # the stored width, if the code comes straight from a plane
    upper: Value | None = None  # bits 64 to 127, as an I64, of values that may not fit a plain code

    @property
    def dtype(self) -> pl.DataType:
        return self.encoding.dtype


class Literal(NamedTuple):
    """A constant: the option of a literal node, or `None` for null."""

    dtype: pl.DataType
    value: Any


type Operand = Term | Literal


def machine_type(dtype: pl.DataType) -> Type:
    """The type that holds a dtype's physical values in a kernel."""
    if type(dtype) not in _TYPES:
        raise UnsupportedError(f"the device cannot compute on {dtype.base_type()} values")
    return _TYPES[type(dtype)]


def limits(dtype: pl.DataType) -> tuple[int, int]:
    """The whole numbers that a kernel can hold for a dtype."""
    if isinstance(dtype, pl.Decimal):
        largest = min(10**dtype.precision, 2**63) - 1
        return -largest, largest
    return _LIMITS[type(dtype)]


def fits(low: Any, high: Any, dtype: pl.DataType) -> bool:
    least, most = limits(dtype)
    return bool(least <= low and high <= most)


def whole_number(literal: Literal) -> int:
    """A literal's physical value. Decimal arithmetic would round it to 28 digits."""
    if isinstance(literal.dtype, pl.Decimal):
        numerator, denominator = literal.value.as_integer_ratio()
        return int(numerator * 10**literal.dtype.scale // denominator)
    return int(literal.value)


def scale_of(dtype: pl.DataType) -> int:
    return dtype.scale if isinstance(dtype, pl.Decimal) else 0


def validity(operand: Operand) -> Value:
    return operand.valid if isinstance(operand, Term) else FALSE if operand.value is None else TRUE


def is_wide(operand: Operand) -> bool:
    """Whether its values may not fit a plain code."""
    if isinstance(operand, Term):
        return operand.upper is not None
    return operand.dtype.is_decimal() and operand.value is not None and abs(whole_number(operand)) >= 2**63


def every_value(encoding: Encoding, first: int, count: int) -> NDArray[Any]:
    """The physical values that a run of whole numbers stands for."""
    wholes = np.arange(count, dtype=np.uint64) + np.uint64(first % 2**64)
    return np.asarray(encoding.physical(wholes.view(np.int64))).astype(PHYSICAL[type(encoding.dtype)])


def truth(code: Value, valid: Value = TRUE) -> Term:
    return Term(code, valid, BOOLEAN, 0, 1)


def _single(term: Term) -> Term:
    if is_wide(term):
        raise UnsupportedError(f"this operation takes no {term.dtype.base_type()} that may need more than 64 bits")
    return term


class Bindings:
    """Names the literals, lookup tables and planes of one query, in order of use.

    No value or name of the user's enters a kernel, so queries of one shape share their kernels.
    """

    def __init__(self) -> None:
        self.literals: dict[str, int] = {}
        self.tables: dict[str, NDArray[np.uint32]] = {}
        self.planes: dict[str, tuple[str, str]] = {}  # a column's name, and "codes" or "validity"
        self.failures: list[Value] = []  # of the node that is being lowered
        self.shared: dict[Hashable, Any] = {}  # what is made `once`
        self.found: list[Hashable] = []  # the keys under which that was asked for

    def literal(self, number: float, of: Type, *, owner: Hashable = None) -> Value:
        """A parameter. One with an `owner` is made once, so that what uses it is computed once."""
        if owner is not None:
            return self.once((owner, number, of), lambda: self.literal(number, of))
        name = f"literal{len(self.literals)}"
        self.literals[name] = bit_pattern(number, of)
        return parameter(name, of)

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What was made under a key, which is made now if nothing was. It must not refer to the bindings."""
        if key not in self.shared:
            self.shared[key] = make()
        self.found.append(key)
        made: T = self.shared[key]
        return made

    def table(self, entries: NDArray[Any]) -> Callable[[Value], Value]:
        """A function from an index to that entry, as a Boolean or as unsigned bits."""
        (words, bits), name = lookup.pack(entries), f"table{len(self.tables)}"
        # A table that fits one parameter needs no upload and no load.
        word = self.literal(int(words[0]), U32) if bits < 32 and bits * len(entries) <= 32 else None
        if word is None:
            self.tables[name] = words

        def entry(index: Value) -> Value:
            found = unpack(name, bits, index)[0] if word is None else word >> index * bits & (1 << bits) - 1
            return found.ne(0) if bits == 1 else found

        return entry

    def column(self, name: str, column: Column, at: Value | None = None) -> Term:
        """The row's own entry, or else the entry `at` of a column whose segments are all one buffer."""
        code = self._entry(name, "codes", column.bits, at)
        if column.encoding.offset is None:
            code = code.bitcast(machine_type(column.encoding.dtype))
        valid = TRUE if column.validity is None else self._entry(name, "validity", 1, at).ne(0)
        term = Term(code, valid, column.encoding, column.low, column.high, column.has_nan, column.bits)
        return term if column.encoding.dictionary is None or isinstance(term.dtype, TEXT) else self.plain(term)

    def _entry(self, column: str, part: str, bits: int, at: Value | None) -> Value:
        name = f"plane{len(self.planes)}"
        self.planes[name] = column, part
        return plane(name, bits) if at is None else unpack(name, bits, at)[0]

    def plain(self, operand: Operand) -> Term:
        """The same values, with the physical value as the code."""
        of = machine_type(operand.dtype)
        if isinstance(operand, Literal):
            return self._plain_literal(operand, of)
        code, valid, encoding, low, high = _single(operand)[:5]
        if encoding.offset is None:
            return operand
        if encoding.dictionary is not None:  # times that were numbered as group keys
            counts = encoding.dictionary.to_physical().to_numpy()
            low, high = (int(counts.min()), int(counts.max())) if len(counts) else (0, 0)
            return Term(self.table(counts)(code).bitcast(of), valid, Encoding(encoding.dtype), low, high)
        if of is BOOL:
            return truth(code.ne(0), valid)
        if encoding.offset or of.kind != "f":
            whole = I64 if of.kind == "f" else of
            code = code.cast(whole) + (self.literal(encoding.offset, whole, owner=code) if encoding.offset else 0)
        if of.kind == "f":
            if encoding.digits:
                code = code.cast(F64) / self.literal(10**encoding.digits, F64, owner=code)
            code, low, high = code.cast(of), float(encoding.physical(low)), float(encoding.physical(high))
        return Term(code, valid, Encoding(encoding.dtype), low, high)

    def _plain_literal(self, literal: Literal, of: Type) -> Term:
        encoding = Encoding(literal.dtype)
        if literal.value is None:
            return Term(constant(0, of), FALSE, encoding, 0, 0)
        number = literal.value if of.kind == "f" else whole_number(literal)
        if of.kind != "f" and not fits(number, number, literal.dtype):
            raise UnsupportedError(f"the literal {literal.value} needs more than 64 bits")
        bound = 0.0 if math.isnan(number) else number
        return Term(self.literal(number, of), TRUE, encoding, bound, bound, math.isnan(number))

    def coded(self, operand: Operand) -> Term:
        """The same values with an offset, and so an unsigned code. Not for floats that have none."""
        if isinstance(operand, Literal) and isinstance(operand.dtype, TEXT):
            dictionary = pl.Series([operand.value], dtype=operand.dtype).drop_nulls()
            valid = FALSE if operand.value is None else TRUE
            return Term(constant(0), valid, Encoding(operand.dtype, 0, dictionary=dictionary), 0, 0)
        term = self.plain(operand) if isinstance(operand, Literal) else _single(operand)
        if term.encoding.offset is not None:
            return term
        if term.code.type is BOOL:
            return Term(term.code.cast(U32), term.valid, Encoding(term.dtype, 0), 0, 1, bits=1)
        code = (term.code - self.literal(term.low, term.code.type, owner=term.code)).bits()
        return Term(code, term.valid, Encoding(term.dtype, term.low), term.low, term.high)

    def holds(self, operand: Operand) -> Value:
        """True where a Boolean is true; false where it is false or null."""
        term = self.plain(operand)
        return term.code & term.valid

    def fail(self, condition: Value) -> None:
        """Polars raises if a row that it evaluates meets the condition."""
        if condition is not FALSE:
            self.failures.append(condition)
