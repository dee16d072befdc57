"""Replays the steps of lowering that a query has in common with the last few on its table.

When a slider moves, only what depends on its literal is lowered again. A step is the same if it has
the same node, on the same steps, at the same point in the naming of parameters.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from gpukit.query.lowering.terms import Bindings
from gpukit.shader.values import Value
from gpukit.table.table import Table

_REMEMBERED = 4


@dataclass(frozen=True, eq=False)
class Step:
    result: Any
    needs: list[tuple[Hashable, Any]]  # what it found among the things that are made once
    entries: list[dict[Any, Any]]  # what it added to each of the bindings' dictionaries
    failures: list[Value]


_recent: WeakKeyDictionary[Table, list[dict[Hashable, Step]]] = WeakKeyDictionary()


class Recall:
    def __init__(self, table: Table, bindings: Bindings) -> None:
        self._bindings, self._earlier = bindings, _recent.get(table, [])
        self._dictionaries: tuple[dict[Any, Any], ...] = (
            bindings.literals,
            bindings.tables,
            bindings.planes,
            bindings.shared,
        )
        self._steps: dict[Hashable, Step] = {}
        self._taken: dict[Hashable, Step] = {}
        _recent[table] = [self._steps, *self._earlier][:_REMEMBERED]

    def step(self, what: Hashable, make: Callable[[], Any]) -> Step:
        """`what` has all that the result depends on, but for the table and the bindings."""
        if what in self._taken:
            return self._taken[what]
        bindings, sizes = self._bindings, tuple(map(len, self._dictionaries))
        key = what, sizes[:3]
        for steps in self._earlier:
            if (step := steps.get(key)) and all(bindings.shared.get(name) is made for name, made in step.needs):
                for dictionary, entries in zip(self._dictionaries, step.entries, strict=True):
                    dictionary.update(entries)
                break
        else:
            bindings.found, bindings.failures = [], []
            result = make()
            added = [
                dict(islice(each.items(), size, None)) for each, size in zip(self._dictionaries, sizes, strict=True)
            ]
            needs = [(name, bindings.shared[name]) for name in bindings.found if name not in added[-1]]
            step = Step(result, needs, added, bindings.failures)
        self._steps[key] = self._taken[what] = step
        return step
