"""How both sparse layouts store their entries, and what a product makes of them.

Each lane, which is a thread's worth of work, has a run of entries. 32 lanes make a slice, and a
slice is stored in lines that hold one item of each lane, so that a warp reads a line at once. The
columns and the values each have a plane of such lines. Items narrower than a word are packed into
words: a chunk of 8 fills whole words at any multiple of 4 bits.
"""

from typing import Any, NamedTuple

from gpukit.kernels import vector_numbers as numbers
from gpukit.kernels.vector_numbers import Dense, DType, Number
from gpukit.shader.builder import Builder
from gpukit.shader.values import Operand, Value, constant, parameter, read

SLICE_LANES, CHUNK = 32, 8
# Lanes in a segment, which is as much of a matrix as one binding holds.
LANES = parameter("lanes")
# Read once in a product, so they should not push `x` out of the caches.
STREAMED = frozenset({"columns", "values", "paths"})
_VECTORS, _FIRST_VECTOR = parameter("vectors"), parameter("first_vector")


def bits_for(choices: int) -> int:
    """The narrowest packed item that tells this many choices apart."""
    return max(4, -(-(choices - 1).bit_length() // 4) * 4)


def lines(width: Any, bits: int) -> Any:
    """How many lines a slice of this width takes. It may be a number, an array or a kernel's value."""
    return width if bits >= 32 else (width * bits + 31) >> 5


class Values(NamedTuple):
    """The values are stored as they are, or as positions in "dictionary". One that has a single entry needs no bits."""

    dtype: DType
    bits: int
    are_plain: bool


class Slice(NamedTuple):
    """Where a slice is. Its `width` is the longest run that it has room for, and `slot` the sum of those before."""

    slot: Value
    width: Value
    column_line: Value
    value_line: Value

    @staticmethod
    def uniform(index: Value, width: Value, column_bits: int, value_bits: int) -> "Slice":
        return Slice(index * width, width, index * lines(width, column_bits), index * lines(width, value_bits))


class Chunk(NamedTuple):
    """The first `size` entries of a lane's `number`th chunk. If `may_overrun`, the slice may end before they do."""

    slice: Slice
    lane: Value
    number: Value
    size: int = CHUNK
    may_overrun: bool = False

    def positions(self) -> list[Value]:
        return [self.number * CHUNK + at for at in range(self.size)]

    def columns(self, bits: int) -> list[Value]:
        return [words[0] for words in self._items("columns", self.slice.column_line, bits)]

    def values(self, values: Values) -> list[Number]:
        items = (
            self._items("values", self.slice.value_line, values.bits) if values.bits else [[constant(0)]] * self.size
        )
        if not values.are_plain:
            items = [read("dictionary", code, max(1, values.dtype.itemsize // 4)) for (code,) in items]
        return [numbers.from_words(words, values.dtype) for words in items]

    def _items(self, plane: str, first_line: Value, bits: int) -> list[list[Value]]:
        loaded = []
        for at in range(lines(self.size, bits)):
            line = self.number * lines(CHUNK, bits) + at
            if self.may_overrun and at:
                line = line.min(lines(self.slice.width, bits) - 1)
            place = first_line * SLICE_LANES + self.lane % SLICE_LANES + line * SLICE_LANES
            loaded.append(read(plane, place, max(1, bits // 32)))
        if bits >= 32:
            return loaded
        items = []
        for word, shift in (divmod(at * bits, 32) for at in range(self.size)):
            rest: Operand = loaded[word + 1][0] << 32 - shift if shift + bits > 32 else 0
            items.append([(loaded[word][0] >> shift | rest) & (1 << bits) - 1])
        return items


class Product(NamedTuple):
    """`y = A @ x` for `batch` of the `vectors` columns of `x`, from `first_vector` on. Their sums lie end to end."""

    x: Dense
    y: Dense
    batch: int
    has_one_vector: bool

    @property
    def zero(self) -> Number:
        return numbers.zero(self.y.dtype) * self.batch

    def add(self, a: Number, b: Number) -> Number:
        return numbers.add(a, b, self.y.dtype)

    def term(self, value: Number, column: Value) -> Number:
        dtype = self.y.dtype
        factors = (numbers.promote(self.x.load(index), dtype) for index in self._indices(column))
        return sum((numbers.multiply(numbers.promote(value, dtype), factor, dtype) for factor in factors), ())

    def load(self, array: Dense, row: Value) -> Number:
        return sum((array.load(index) for index in self._indices(row)), ())

    def store(self, k: Builder, array: Dense, row: Value, sums: Number) -> None:
        size = len(sums) // self.batch
        for at, index in enumerate(self._indices(row)):
            array.store(k, index, sums[at * size : (at + 1) * size])

    def _indices(self, row: Value) -> list[Value]:
        return [row] if self.has_one_vector else [row * _VECTORS + _FIRST_VECTOR + at for at in range(self.batch)]
