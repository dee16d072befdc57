"""The IR's types, and what each operation on them means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    name: str
    kind: str  # "b"oolean, "i"nteger, "u"nsigned, "f"loat or "v"ector of words
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name


BOOL = Type("bool", "b", 1, np.dtype(bool))
I32 = Type("i32", "i", 32, np.dtype("i4"))
U32 = Type("u32", "u", 32, np.dtype("u4"))
I64 = Type("i64", "i", 64, np.dtype("i8"))
U64 = Type("u64", "u", 64, np.dtype("u8"))
F32 = Type("f32", "f", 32, np.dtype("f4"))
F64 = Type("f64", "f", 64, np.dtype("f8"))
U32X2 = Type("u32x2", "v", 64, np.dtype("u4"))
U32X4 = Type("u32x4", "v", 128, np.dtype("u4"))

SIGNED = {32: I32, 64: I64}
UNSIGNED = {32: U32, 64: U64}
WORDS = {1: U32, 2: U32X2, 4: U32X4}


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, by: function(a, (by % (8 * a.dtype.itemsize)).astype(a.dtype))


@dataclass(frozen=True)
class Operation:
    kinds: str  # of the first operand
    evaluate: Callable[..., Any]


# Integers wrap and divide toward zero; floats round once per operation, as IEEE 754 says.
# Kernels must not depend on: an integer divided by zero, MIN / -1, a shift by the width or more,
# a comparison with NaN, or a float cast to an integer that cannot hold it.
OPERATIONS = {
    "add": Operation("iuf", np.add),
    "sub": Operation("iuf", np.subtract),
    "mul": Operation("iuf", np.multiply),
    "div": Operation("iuf", _divide),
    "rem": Operation("iu", np.fmod),
    "min": Operation("iu", np.minimum),
    "max": Operation("iu", np.maximum),
    "and": Operation("biu", np.bitwise_and),
    "or": Operation("biu", np.bitwise_or),
    "xor": Operation("biu", np.bitwise_xor),
    "not": Operation("biu", np.invert),
    "shl": Operation("iu", _shift(np.left_shift)),
    "shr": Operation("iu", _shift(np.right_shift)),
    "lt": Operation("iuf", np.less),
    "le": Operation("iuf", np.less_equal),
    "eq": Operation("biu", np.equal),
    "floor": Operation("f", np.floor),
    "trunc": Operation("f", np.trunc),
    "sqrt": Operation("f", np.sqrt),
    "popcount": Operation("u", lambda a: np.bitwise_count(a).astype(a.dtype)),
    "leading_zeros": Operation("u", lambda a: (32 - np.frexp(a)[1]).astype(a.dtype)),
    "select": Operation("b", np.where),
}
COMPARISONS = frozenset({"lt", "le", "eq"})


def evaluate(op: str, result: Type, *operands: Any) -> Any:
    """Apply an operation to NumPy arrays or scalars."""
    if op == "cast":
        return operands[0].astype(result.numpy)
    if op == "bitcast":
        return operands[0].view(result.numpy)
    return OPERATIONS[op].evaluate(*operands)
