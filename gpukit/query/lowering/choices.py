"""Operations that choose among their operands, or combine them across a row."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from gpukit.errors import UnsupportedError
from gpukit.query import host
from gpukit.query.host import functions
from gpukit.query.host.functions import options_of
from gpukit.query.lowering import arithmetic, casts, dictionaries
from gpukit.query.lowering.comparisons import compare, compared, is_nan, precedes
from gpukit.query.lowering.exact import Exact
from gpukit.query.lowering.tabulation import FEW_ENTRIES, size_of
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term, is_wide, validity
from gpukit.query.plan import Node, unsupported
from gpukit.shader.types import U32
from gpukit.shader.values import FALSE, TRUE, Value, constant
from gpukit.table.arrow import TEXT
from gpukit.table.encoding import Encoding

# Each costs a row a comparison.
_MAX_REPLACED = 32


def when(bindings: Bindings, node: Node, condition: Operand, chosen: Operand, otherwise: Operand) -> Term:
    return _select(bindings.holds(condition), *_alike(bindings, node, chosen, otherwise))


def coalesce(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    result, *others = _alike(bindings, node, *operands)
    for other in others:
        result = _select(result.valid, result, other)._replace(valid=result.valid | other.valid)
    return result


def replace(bindings: Bindings, node: Node, x: Operand, old: Operand, new: Operand) -> Term:
    """A few of many numbers, such as those that stand for a missing value. A table serves the rest better."""
    if not (isinstance(x, Term) and x.dtype.is_numeric() and size_of(x) > FEW_ENTRIES):
        raise unsupported(node.op, x.dtype)
    if not (isinstance(old, Literal) and isinstance(new, Literal) and isinstance(old.dtype, pl.List) and old.value):
        raise unsupported(node.op, x.dtype)
    if len(old.value) > _MAX_REPLACED:
        raise UnsupportedError(f"`replace` of more than {_MAX_REPLACED} numbers does not run on the device")
    keys = functions.constant(old.dtype.inner, old.value).cast(x.dtype, strict=False)  # type: ignore[arg-type]
    result = x
    for key, value in zip(keys, host.evaluate(node, [keys, old, new]), strict=True):
        is_key = compare(bindings, Node("eq_missing", pl.Boolean()), x, Literal(x.dtype, key))
        result = when(bindings, node, is_key, Literal(x.dtype, value), result)
    return result


def clip(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    """A bound that is null or NaN does nothing. Of two that cross, the lower is tried first."""
    if isinstance(node.dtype, (*TEXT, pl.Boolean)):
        raise unsupported(node.op, node.dtype)
    (x, *bounds), (has_min, has_max) = _alike(bindings, node, *operands), node.option
    lower, upper = bounds[0] if has_min else None, bounds[-1] if has_max else None
    low = max(x.low, lower.low) if lower and lower.valid is TRUE and not lower.has_nan else x.low
    high = min(x.high, upper.high) if upper and upper.valid is TRUE and not upper.has_nan else x.high
    result = x
    if upper:
        result, low = _select(upper.valid & precedes(bindings, upper, x), upper, result), min(low, upper.low)
    if lower:
        result, high = _select(lower.valid & precedes(bindings, x, lower), lower, result), max(high, lower.high)
    return result._replace(valid=x.valid, low=low, high=high)


def extreme(bindings: Bindings, node: Node, *operands: Operand) -> Term:
    """`min_horizontal` and `max_horizontal` skip nulls, and then NaNs."""
    is_min = node.op == "min_horizontal"

    def better(a: Term, b: Term) -> Term:
        wins = (precedes(bindings, a, b) if is_min else precedes(bindings, b, a)) | is_nan(b)
        return _select(a.valid & (~b.valid | wins), a, b)._replace(valid=a.valid | b.valid)

    return _pairwise(better, _alike(bindings, node, *operands))


def total(bindings: Bindings, node: Node, *values: Operand) -> Term:
    """`sum_horizontal` and `mean_horizontal`. A mean's sum is exact, or wraps, before it becomes a float."""
    is_mean, (ignores_nulls,) = node.op == "mean_horizontal", node.option
    dtype = _sum_type(values) if is_mean else node.dtype
    if not dtype.is_numeric() or (dtype == pl.Float32) != (node.dtype == pl.Float32) or len(values) < 1 + is_mean:
        raise unsupported(node.op, *dict.fromkeys(each.dtype for each in values))
    add, zero = Node("add", dtype), Literal(dtype, 0)

    def addend(operand: Operand) -> Operand:
        if isinstance(operand, Literal):
            return Literal(dtype, 0 if operand.value is None and ignores_nulls else _cast(operand, dtype))
        term = casts.cast(bindings, Node("cast", dtype, option="strict"), operand)
        return coalesce(bindings, add, term, zero) if ignores_nulls else term

    def plus(a: Operand, b: Operand) -> Operand:
        """A sum of literals stays one, since Polars skips adding it if it is zero."""
        if dtype.is_float() and isinstance(a, Literal) and isinstance(b, Literal) and None not in (a.value, b.value):
            return Literal(dtype, _cast(Literal(pl.Float64(), a.value + b.value), dtype))
        return arithmetic.binary(bindings, add, a, b)

    result = _pairwise(plus, [addend(each) for each in values])
    result = casts.lenient(bindings, result, node.dtype)
    if not is_mean:
        return result
    present = sum((validity(each).cast(U32) for each in values), constant(0))
    count = casts.lenient(bindings, Term(present, present.ne(0), Encoding(pl.UInt32()), 1, len(values)), node.dtype)
    return arithmetic.binary(bindings, Node("truediv", node.dtype), result, count)


def _sum_type(operands: Sequence[Operand]) -> pl.DataType:
    if not all(each.dtype.is_numeric() or each.dtype in (pl.Boolean, pl.Null) for each in operands):
        return pl.Null()
    empty = pl.LazyFrame(schema={host.column_name(at): each.dtype for at, each in enumerate(operands)})
    return empty.select(pl.sum_horizontal(pl.all())).collect_schema().dtypes()[0]


def _cast(literal: Literal, dtype: pl.DataType) -> Any:
    return (
        literal.value if literal.dtype == dtype else host.evaluate(Node("cast", dtype, option="strict"), [literal])[0]
    )


def binned(bindings: Bindings, node: Node, operand: Operand) -> Term:
    """`cut` and `bin_intervals`: the number of breaks that a value has passed."""
    options, valid = options_of(node), validity(operand)
    if node.dtype.is_nested() or isinstance(operand.dtype, TEXT):
        raise unsupported(node.op, operand.dtype)
    if node.op == "cut":
        operand = casts.lenient(bindings, operand, pl.Float64())
        breaks, passes = Literal(pl.Float64(), options["breaks"]), "ge" if options["left_closed"] else "gt"
        valid &= ~is_nan(operand)
    else:
        breaks, passes = options["breaks"], "gt" if options["right_closed"] else "ge"
    passed = (compared(bindings, passes, operand, Literal(breaks.dtype, each)).code for each in breaks.value)
    code = sum((each.cast(U32) for each in passed), constant(0))
    if isinstance(node.dtype, pl.Enum):
        return dictionaries.coded(code, valid, node.dtype.categories.cast(node.dtype))
    return Term(code, valid, Encoding(node.dtype), 0, len(breaks.value))


def _pairwise[T](combine: Callable[[T, T], T], terms: Sequence[T]) -> T:
    """By halves, the order in which Polars adds floats."""
    half = len(terms) // 2
    return combine(_pairwise(combine, terms[:half]), _pairwise(combine, terms[half:])) if half else terms[0]


def _alike(bindings: Bindings, node: Node, *operands: Operand) -> list[Term]:
    """The operands under one encoding."""
    if any(operand.dtype != node.dtype for operand in operands):
        raise unsupported(node.op, *(operand.dtype for operand in operands))
    if isinstance(node.dtype, TEXT):
        return dictionaries.unified(bindings, operands)
    if not any(map(is_wide, operands)):
        return [bindings.plain(operand) for operand in operands]
    numbers = [(Exact.of(bindings, operand), validity(operand)) for operand in operands]
    return [number.term(node.dtype, valid)._replace(upper=number.upper()) for number, valid in numbers]


def _select(condition: Value, a: Term, b: Term) -> Term:
    seen = [term for term in (a, b) if term.valid is not FALSE] or [a]
    low, high = min(term.low for term in seen), max(term.high for term in seen)
    code, valid = condition.select(a.code, b.code), condition.select(a.valid, b.valid)
    upper = None if a.upper is None or b.upper is None else condition.select(a.upper, b.upper)
    return Term(code, valid, a.encoding, low, high, a.has_nan or b.has_nan, upper=upper)
