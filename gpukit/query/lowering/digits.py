"""Numbers the values that a term can take, so that keys can be packed, hashed and sorted."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpukit.kernels import floats
from gpukit.kernels.fields import Field
from gpukit.query.lowering import dictionaries
from gpukit.query.lowering.terms import Bindings, Literal, Operand, Term
from gpukit.shader.types import U32, U64, Type
from gpukit.shader.values import TRUE, Value, constant


class Digit(NamedTuple):
    """Equal values have one number below `radix`. It is one field, or two if null is its 65th bit."""

    fields: tuple[Field, ...]
    radix: int
    decode: Callable[[Sequence[Value]], Term]  # from the values of such fields


class Order(NamedTuple):
    descending: bool = False
    nulls_last: bool = True


def as_term(bindings: Bindings, operand: Operand) -> Term:
    if not isinstance(operand, Literal):
        return operand
    return bindings.plain(operand) if operand.dtype.is_float() else bindings.coded(operand)


def rising(bindings: Bindings, term: Term) -> Term:
    """The same values, with a float as the code or else an unsigned code that rises with them."""
    if term.encoding.dictionary is not None:
        return dictionaries.unified(bindings, [term])[0]
    return distinct(bindings, term)


def distinct(bindings: Bindings, term: Term) -> Term:
    """The same values, with a float as the code or else an unsigned code of each value's own."""
    # Scaled numbers this large may round to the same float.
    is_plain = term.encoding.offset is None or (term.encoding.digits and max(-term.low, term.high) >= 2**51)
    return bindings.plain(term) if term.dtype.is_float() and is_plain else bindings.coded(term)


def digit(bindings: Bindings, operand: Operand, order: Order | None = None, *, signed_zeros: bool = False) -> Digit:
    """Given an order, the numbers follow it. All NaNs are one value, above infinity."""
    term = (distinct if order is None else rising)(bindings, as_term(bindings, operand))
    (descending, nulls_last), code, is_float = order or Order(), term.code, term.code.type.kind == "f"
    if is_float:
        first, last = floats.rank_of(-math.inf, code.type), floats.rank_of(math.nan, code.type)
        code = code if signed_zeros else floats.magnitude(code).ne(0).select(code, 0)
        code = floats.is_nan(code).select(bindings.literal(last, code.bits().type), floats.rank(code))
    else:
        first, last = (end - (term.encoding.offset or 0) for end in (term.low, term.high))
    values, is_nullable = last - first + 1, term.valid is not TRUE
    radix, of = values + is_nullable, U32 if values + is_nullable <= 2**32 else U64
    has_flag = radix > 2**64
    shift = is_nullable and not (nulls_last or has_flag)
    origin = last + shift if descending else first - shift

    def literal(number: int, of: Type) -> Value | int:
        return bindings.literal(number, of) if number else 0

    number = -code.cast(of) + literal(origin, of) if descending else code.cast(of) - literal(origin, of)
    null = literal(values if is_nullable and nulls_last and not has_flag else 0, of)
    fields = [Field(term.valid.select(number, null), min(64, (radix - 1).bit_length()))]
    if has_flag:
        fields.append(Field((~term.valid if nulls_last else term.valid).cast(U32), 1))

    def decode(parts: Sequence[Value]) -> Term:
        valid = parts[1].eq(int(not nulls_last)) if has_flag else parts[0].cast(of).ne(null) if is_nullable else TRUE
        found = parts[0].cast(code.type)
        found = valid.select((-found if descending else found) + literal(origin, code.type), 0)
        return term._replace(code=floats.from_rank(found, term.code.type) if is_float else found, valid=valid, bits=0)

    return Digit(tuple(fields), radix, decode)


def joined(digits: Sequence[Digit]) -> list[Field]:
    """One key, in which the first digit weighs most."""
    return [field for each in reversed(digits) for field in each.fields]


def mixed_radix(radices: Sequence[Value], digits: Sequence[Digit]) -> Value:
    """The digits as one number, which must fit a word."""
    number = constant(0)
    for each, radix in zip(digits, radices, strict=True):
        number = number * radix + each.fields[0].value
    return number
