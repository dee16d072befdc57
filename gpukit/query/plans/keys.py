"""The ways to give each combination of group keys a bin."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod

from gpukit.backends.device import Capabilities
from gpukit.kernels import runs
from gpukit.kernels.fields import Field, recut, total_bits, word_widths
from gpukit.kernels.hashing import SLOT, HashTable
from gpukit.kernels.ordering import ROW_NUMBER, collect, key_words
from gpukit.kernels.rows import INDEX, Rows
from gpukit.query.lowering.digits import Digit, joined, mixed_radix
from gpukit.query.lowering.terms import Bindings, Term
from gpukit.shader.types import U32
from gpukit.shader.values import TRUE, Value, read

# A table that overflows was sized by a poor estimate, so it grows by more than usual.
_GROWTH = 4


def combinations(digits: Sequence[Digit]) -> int:
    return prod(digit.radix for digit in digits)


class Keys(ABC):
    bin: Value  # of a row
    terms: list[Term]  # the keys of the bin `INDEX`
    is_used: Value | None = None  # whether a row fell in that bin, if the keys alone tell

    @abstractmethod
    def bins(self, rows: int, groups: int) -> int:
        """How many to expect, for a table with so many rows and about so many groups."""

    def assign(self, rows: Rows, groups: int) -> tuple[Rows, int]:
        """The rows, ready for `bin` and `terms` to be evaluated, and the number of bins."""
        return rows, self.bins(rows.length, groups)


class DenseKeys(Keys):
    """A bin for every possible combination: the digits, read as one mixed-radix number."""

    def __init__(self, bindings: Bindings, digits: Sequence[Digit], _keep: Value, _device: Capabilities) -> None:
        radices = [bindings.literal(digit.radix, U32) for digit in digits]
        self._count, self.bin = combinations(digits), mixed_radix(radices, digits)
        self.terms, rest = [], INDEX
        for digit, radix in zip(digits[:0:-1], radices[:0:-1], strict=True):
            self.terms.insert(0, digit.decode([rest % radix]))
            rest /= radix
        self.terms[:0] = [digit.decode([rest]) for digit in digits[:1]]

    def bins(self, rows: int, groups: int) -> int:
        return self._count


class HashedKeys(Keys):
    """A bin for each slot of a hash table that is about half full."""

    def __init__(self, _bindings: Bindings, digits: Sequence[Digit], keep: Value, device: Capabilities) -> None:
        self._table, self._least = HashTable(keep, joined(digits), device), 16
        self.bin, self.terms, self.is_used = SLOT, _decoded(digits, self._table.key), self._table.is_used

    def bins(self, rows: int, groups: int) -> int:
        return max(self._least, 2 * groups)

    def assign(self, rows: Rows, groups: int) -> tuple[Rows, int]:
        while (filled := self._table.fill(rows, slots := self.bins(rows.length, groups))) is None:
            self._least = _GROWTH * slots
        return filled, slots


class SortedKeys(Keys):
    """A group's bin is the number of its first row, so rows with keys of their own stay in order."""

    def __init__(self, _bindings: Bindings, digits: Sequence[Digit], _keep: Value, _device: Capabilities) -> None:
        self._key = joined(digits)
        stored = [Field(read(f"key{at}", INDEX)[0], bits) for at, bits in enumerate(word_widths(total_bits(self._key)))]
        self.bin, self.terms = read("first_rows", ROW_NUMBER)[0], _decoded(digits, stored)

    def bins(self, rows: int, groups: int) -> int:
        return max(rows, 1)

    def assign(self, rows: Rows, groups: int) -> tuple[Rows, int]:
        arguments = {"first_rows": runs.first_rows(rows, self._key)}
        words, _ = collect(rows, TRUE, [word.value for word in key_words(self._key)])
        arguments |= {f"key{at}": buffer for at, buffer in enumerate(words)}
        return rows.given(arguments), self.bins(rows.length, groups)


def _decoded(digits: Sequence[Digit], key: Sequence[Field]) -> list[Term]:
    parts = iter(recut(key, [field.bits for field in joined(digits)]))
    return [digit.decode([next(parts).value for _ in digit.fields]) for digit in reversed(digits)][::-1]


NUMBERINGS: dict[str, Callable[[Bindings, Sequence[Digit], Value, Capabilities], Keys]] = {
    "dense": DenseKeys,
    "hash": HashedKeys,
    "sort": SortedKeys,
}
