"""Evaluates row expressions with NumPy, where the rows are too few to be worth a kernel."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.kernels.rows import ROW
from gpukit.shader.types import evaluate
from gpukit.shader.values import Value, scalar, walk

# On one row, Python's operators take a tenth of the time of NumPy's functions.
_OPERATORS: dict[str, Callable[..., Any]] = {
    name.rstrip("_"): getattr(operator, name) for name in "add sub mul and_ or_ xor lt le eq".split()
}


def _function(value: Value) -> Callable[..., Any]:
    if value.op == "read":
        count = value.type.bits // 32
        return operator.getitem if count == 1 else lambda words, index: words.reshape(-1, count)[index]
    if value.op == "lane":
        return operator.itemgetter((..., value.attribute))
    if value.op in ("shl", "shr") and value.args[1].op == "constant":
        shift, by = operator.lshift if value.op == "shl" else operator.rshift, value.args[1].attribute
        return lambda x, _: shift(x, by)
    return _OPERATORS.get(value.op) or partial(evaluate, value.op, value.type)


class HostProgram:
    """Some values for rows 0 to `length`. Whatever reads no buffer is worked out once, here."""

    def __init__(self, values: Sequence[Value], length: int, parameters: Mapping[str, Any]) -> None:
        self._values, self._length = values, length
        self._known: dict[Value | str, Any] = {ROW: np.arange(length, dtype=np.uint32) if length > 1 else np.uint32(0)}
        self._steps: list[tuple[Value, Callable[..., Any], tuple[Value | str, ...]]] = []
        parameters = {**parameters, "row_count": length}
        for value in walk(values, {ROW}):
            args = (value.attribute, *value.args) if value.op == "read" else value.args
            if value.op == "constant":
                self._known[value] = scalar(value)
            elif value.op == "parameter":
                self._known[value] = value.type.numpy.type(parameters[value.attribute])
            elif all(arg in self._known for arg in args):
                with np.errstate(all="ignore"):
                    self._known[value] = _function(value)(*(self._known[arg] for arg in args))
            else:
                self._steps.append((value, _function(value), args))
        needed = {*values, *(arg for _, _, args in self._steps for arg in args)}
        self._known = {key: known for key, known in self._known.items() if key in needed}
        self.buffers = list(dict.fromkeys(value.attribute for value, _, _ in self._steps if value.op == "read"))

    @property
    def work(self) -> int:
        return len(self._steps) * self._length

    def run(self, buffers: Mapping[str, NDArray[np.uint32]]) -> dict[Value, NDArray[Any]]:
        found = self._known.copy()
        found.update(buffers.items())
        get = found.__getitem__
        with np.errstate(all="ignore"):
            for value, function, args in self._steps:
                found[value] = function(*map(get, args))
        length = self._length
        return {value: each if (each := found[value]).ndim else each.repeat(length) for value in self._values}
