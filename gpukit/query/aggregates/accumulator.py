"""What aggregates are made of. Each piece is asked for in terms of rows, and given for the bin `INDEX`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import polars as pl

from gpukit.backends.device import Arguments, Capabilities
from gpukit.kernels.ordering import ROW_NUMBER
from gpukit.kernels.project import Output, Piece, project, project_one
from gpukit.kernels.records import Records
from gpukit.kernels.rows import INDEX, Rows, unpack
from gpukit.kernels.states import State, count
from gpukit.kernels.words import join_words, split_words
from gpukit.query.lowering.terms import Bindings, Term, machine_type
from gpukit.shader.types import BOOL, U64
from gpukit.shader.values import FALSE, TRUE, Value, constant, substitute, walk
from gpukit.table.encoding import Encoding

# Work that follows the filling of the records. It takes the rows and the number of bins.
type Step = Callable[[Rows, int], Arguments]


class Planes:
    """Values that a step writes for each bin."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._names: dict[Output, str] = {}

    def add(self, value: Value) -> Value:
        if value.op == "constant":
            return value
        name = self._names.setdefault(Output(value, value.type.bits), f"{self._name}_{len(self._names)}")
        (entry,) = unpack(name, value.type.bits, INDEX)
        return entry.ne(0) if value.type is BOOL else entry.bitcast(value.type)

    def write(self, piece: Piece, leaves: Mapping[Value, Value] | None = None) -> Arguments:
        """`leaves` replace parts of the values that only the data could settle."""
        names = self._names
        if leaves:
            values = substitute(walk(output.value for output in names), leaves)
            names = {output._replace(value=values[output.value]): name for output, name in names.items()}
        return {names[output]: plane for output, plane in project(tuple(names), piece, zeroed=True)}


class Accumulator:
    """Collects the states and the further steps of a query's aggregates. Equal ones are kept once."""

    def __init__(
        self, bindings: Bindings, keep: Value, bin_: Value | None, rows: int, records: Records, device: Capabilities
    ) -> None:
        self.bindings, self.keep, self.rows, self.records, self.device = bindings, keep, rows, records, device
        self.is_grouped, self.bin = bin_ is not None, constant(0) if bin_ is None else bin_
        self.steps: list[Step] = []
        self.remarks: list[str] = []  # for the run's reason
        self.never_zero: Value | None = None  # a state that spares counting each group's rows
        self.own_windows, self.window_missed = False, FALSE  # see `sums`
        self.tallies: int | None = None  # the sums taken by counting values, if that is asked for
        self._shared: dict[Hashable, Any] = {}

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def name(self) -> str:
        """For what the next step gives."""
        return f"step{len(self.steps)}"

    def count(self, when: Value) -> Value:
        return constant(0) if when is FALSE else self.records.add(count(when))[0]

    def counted(self, dtype: pl.DataType, rows: Value) -> Term:
        """A number of rows, as a result."""
        return Term(rows.cast(machine_type(dtype)), TRUE, Encoding(dtype), 0, self.rows)

    def any(self, when: Value) -> Value:
        """Whether a row of the group meets the condition."""
        return TRUE if when is TRUE and self.is_grouped else self.count(when).ne(0)

    def has_rows(self) -> Value:
        if self.never_zero is None or count(TRUE) in self.records:
            return self.count(TRUE).ne(0)
        return self.never_zero.ne(0)

    def highest(self, when: Value, key: Value) -> Value:
        """The largest of an unsigned key, or zero. Without 64-bit atomics, a word at a time."""
        if key.type is not U64 or "atomic64" in self.device.features:
            return self.records.add(State("max", when, (key,)))[0]
        return join_words(*self.highest_words(when, split_words(key)))

    def highest_words(self, when: Value, key: Sequence[Value]) -> list[Value]:
        """`highest` of a key of several words, the lowest first. Each takes a pass."""
        *lower, top = key
        rest = self.highest_words(when & top.eq(self.highest_so_far(when, top)), lower) if lower else []
        return [*rest, self.highest(when, top)]

    def highest_so_far(self, when: Value, key: Value) -> Value:
        """`highest` of a U32, for the group of a row. What uses it takes a second pass."""
        return self.records.add(State("max", when, (key,)), self.bin)[0]

    def row(self, when: Value, *, last: bool) -> tuple[Value, Value]:
        """The number of the group's first or last row that meets a condition, else 0, and whether any does."""
        mark = self.highest(when, ROW_NUMBER + 1 if last else ~ROW_NUMBER)
        found = TRUE if when is TRUE and self.is_grouped else mark.ne(0)
        return mark.ne(0).select(mark - 1 if last else ~mark, 0), found

    def at_row(self, row: Value, term: Term) -> Term:
        """The term's value in one row for each group."""

        def gathering() -> Planes:
            planes = Planes(self.name())
            self.steps.append(
                lambda rows, bins: planes.write(Piece(rows, project_one(row, 32, rows.numbered(bins)), 0, bins))
            )
            return planes

        planes = self.once(row, gathering)
        upper = None if term.upper is None else planes.add(term.upper)
        return term._replace(code=planes.add(term.code), valid=planes.add(term.valid), upper=upper, bits=0)
