"""Long multiplication, division and square roots of unsigned words, 32 or 64 bits wide.

A digit is half a word or so, which leaves a few steps where a bit at a time would need a loop.
These run once a row, and lavapipe ends a thread whose loops turn 65,535 times.
"""

from gpukit.shader.types import SIGNED, U32, U64
from gpukit.shader.values import Value, constant


def top_word(x: Value) -> Value:
    return (x >> x.type.bits - 32).cast(U32)


def normalised(x: Value) -> tuple[Value, Value]:
    """`x` shifted until its top bit is set, and by how much. Zero is taken for one, so any result can divide."""
    top = top_word(x)
    shift = (x.cast(U32) | 1).leading_zeros()
    if x.type is U64:
        shift = top.eq(0).select(shift + 32, top.leading_zeros())
    return x << shift | 1 << x.type.bits - 1, shift


def _digits(x: Value) -> tuple[Value, Value]:
    half = x.type.bits // 2
    return x >> half, x & (1 << half) - 1


def high_product(a: Value, b: Value) -> Value:
    """The word that `a * b` loses."""
    (a1, a0), (b1, b0) = _digits(a), _digits(b)
    carry, middle = _digits(a1 * b0 + _digits(a0 * b0)[0])
    return a1 * b1 + carry + _digits(a0 * b1 + middle)[0]


def long_divide(high: Value, low: Value, divisor: Value) -> tuple[Value, Value]:
    """Quotient and remainder of two words by one that is normalised and above `high`: Knuth's algorithm D."""
    half, (d1, d0) = divisor.type.bits // 2, _digits(divisor)
    quotient, remainder = constant(0, divisor.type), high
    for brought_down in _digits(low):
        guess = remainder / d1  # at most two too large
        have, need = (remainder - guess * d1) << half | brought_down, guess * d0
        once = need > have
        twice = once & (need - have > divisor)
        quotient = quotient << half | guess - (once.cast(U32) + twice.cast(U32)).cast(guess.type)
        remainder = have - need + once.select(divisor, 0) + twice.select(divisor, 0)
    return quotient, remainder


def divide_64(a: Value, b: Value) -> Value:
    """`a / b` for U64, by 32-bit divisions."""
    divisor, shift = normalised(b)
    is_short, short = top_word(b).eq(0), b.cast(U32).max(1)
    upper = top_word(a) / short
    rest = a - ((upper * short).cast(U64) << 32)
    # Scale the dividend as the divisor's top word was scaled.
    dividend = is_short.select(rest << (shift & 31), a >> (constant(32) - shift & 63))
    lower, _ = long_divide(top_word(dividend), dividend.cast(U32), top_word(divisor))
    # A long divisor lost its last bits, so the quotient may be one too large.
    under = (lower.max(1) - 1).cast(U64)
    return is_short.select(upper.cast(U64) << 32 | lower.cast(U64), under + (a - under * b >= b).cast(U64))


def square_root(x: Value, bits: int) -> tuple[Value, Value]:
    """Root and remainder of the first `2 * bits` bits of `x`, taking zeros past its end.

    One of the top two bits of `x` is set. Each step doubles the bits known, as in Zimmermann's algorithm.
    """
    width, word = x.type.bits, U32 if bits <= 30 else U64
    if bits == 1:
        return constant(1), (top_word(x) >> 30) - 1
    step = bits // 2
    root, remainder = (each.cast(word) for each in square_root(x, bits - step))
    brought_down = (x << 2 * (bits - step) >> width - 2 * step).cast(word)
    guess = (remainder << step | brought_down >> step) / (root << 1)  # at most one too large
    remainder = (remainder << 2 * step | brought_down) - guess * ((root << step + 1) + guess)
    root = (root << step) + guess
    over = remainder.bitcast(SIGNED[word.bits]) < 0
    return root - over.cast(word), remainder + over.select((root << 1) - 1, 0)
