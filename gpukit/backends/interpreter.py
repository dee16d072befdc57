"""Runs a kernel on NumPy, each statement for every thread of the dispatch at once."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukit.backends.device import Arguments
from gpukit.backends.shadow import CheckedMemory
from gpukit.errors import KernelError
from gpukit.shader.functions import Function, body_of
from gpukit.shader.ir import GROUP_COUNT, GROUP_ID, LOCAL_ID, Kernel, Memory, Statement
from gpukit.shader.types import U32, evaluate
from gpukit.shader.values import Value, scalar

type Threads = NDArray[np.int32]

_ATOMICS = {"atomic_add": np.add, "atomic_min": np.minimum, "atomic_max": np.maximum, "atomic_or": np.bitwise_or}


def interpret(kernel: Kernel, groups: int, arguments: Arguments) -> None:
    """A buffer's handle is a pair of arrays: its words, and whether each has been written."""
    try:
        with np.errstate(all="ignore"):
            dispatch = _Dispatch(kernel, groups, arguments)
            dispatch.run(kernel.body, dispatch.everyone)
    except KernelError as error:
        raise KernelError(f"in kernel {kernel.label or kernel.name!r}, {error}") from None


class _Dispatch:
    """A register is an array with an element per thread, or one scalar for them all."""

    def __init__(self, kernel: Kernel, groups: int, arguments: Arguments) -> None:
        self.group_size = kernel.group_size
        self.everyone = np.arange(groups * kernel.group_size, dtype=np.int32)
        group_id, local_id = np.divmod(self.everyone.astype(np.uint32), kernel.group_size)
        self.registers: dict[Value, Any] = {GROUP_ID: group_id, LOCAL_ID: local_id, GROUP_COUNT: np.uint32(groups)}
        self.registers |= {value: value.type.numpy.type(arguments[value.attribute]) for value in kernel.parameters}
        self.memories: dict[str, CheckedMemory] = {}
        for memory in (*(Memory(name, U32, atomic=False) for name in kernel.inputs), *kernel.outputs):
            words, written = arguments[memory.name].handle
            self.memories[memory.name] = CheckedMemory(memory, words.view(memory.type.numpy), written)
        self.shared = []
        for memory in kernel.shared:
            cells = np.zeros(groups * (memory.length or 0), memory.type.numpy)
            self.memories[memory.name] = CheckedMemory(memory, cells, np.zeros(len(cells), bool), groups)
            self.shared.append(self.memories[memory.name])

    def run(self, body: Iterable[Statement], threads: Threads) -> None:
        for step in body:
            args = _fetch(self.registers, step.args)
            if step.memory is not None:
                self._access(step, step.memory, threads, *(self._of(threads, arg) for arg in args))
            elif step.op == "barrier":
                for memory in self.shared:
                    memory.synchronise(threads[:: self.group_size] // self.group_size)
            elif step.op == "while":
                going = threads
                while len(going := going[args[0][going]]):
                    self.run(step.body, going)
            elif step.result is None:
                if len(chosen := threads[self._of(threads, args[0])]):
                    self.run(step.body, chosen)
            elif step.op == "let":
                self.registers[step.result] = self._evaluate(step.result, args, threads)
            elif step.op == "loop":
                self._loop(step, step.result, threads, *args)
            elif step.op == "assign":
                self.registers[step.result][threads] = self._of(threads, args[0])
            else:  # a variable is declared or copied
                self.registers[step.result] = np.full(len(self.everyone), args[0])

    def _of(self, threads: Threads, register: Any) -> Any:
        if not register.ndim:
            return np.full(len(threads), register)
        return register if len(threads) == len(register) else register[threads]

    def _spread(self, threads: Threads, values: NDArray[Any]) -> NDArray[Any]:
        if len(threads) == len(self.everyone):
            return values
        register = np.zeros(len(self.everyone), values.dtype)
        register[threads] = values
        return register

    def _evaluate(self, value: Value, args: list[Any], threads: Threads) -> Any:
        if value.op == "lane":
            return args[0][value.attribute]
        if value.op == "call":
            return self._call(value.attribute, args, threads)
        if value.op != "read":
            return evaluate(value.op, value.type, *args)
        memory, count = self.memories[value.attribute], value.type.bits // 32
        first = self._of(threads, args[0]).astype(np.intp) * count
        words = []
        for lane in range(count):
            cells = memory.locate(first + lane, threads)
            memory.require_written(cells, threads)
            words.append(self._spread(threads, memory.cells[cells]))
        return words if count > 1 else words[0]

    def _call(self, function: Function, args: list[Any], threads: Threads) -> Any:
        frame = dict(zip(function.parameters, args, strict=True))
        for value in body_of(function):
            frame[value] = self._evaluate(value, _fetch(frame, value.args), threads)
        results = _fetch(frame, function.results)
        return results if len(results) > 1 else results[0]

    def _loop(self, step: Statement, counter: Value, threads: Threads, start: Any, stop: Any, stride: Any) -> None:
        while len(threads := threads[self._of(threads, start < stop)]):
            self.registers[counter] = start
            self.run(step.body, threads)
            start = start + stride

    def _access(self, step: Statement, declared: Memory, threads: Threads, index: Any, value: Any = None) -> None:
        memory = self.memories[declared.name]
        cells = memory.locate(index, threads, 0 if declared.length is None else threads // self.group_size)
        memory.access({"load": "read", "store": "write"}.get(step.op, "atomic"), cells, threads, step.origin)
        if step.op == "atomic_claim" and step.result is not None:
            free = np.flatnonzero((memory.cells[cells] == 0) & (value != 0))
            winners = free[np.unique(cells[free], return_index=True)[1]]
            memory.cells[cells[winners]] = value[winners]
            old = memory.cells[cells]
            old[winners] = 0
            self.registers[step.result] = self._spread(threads, old)
            return
        if step.result is not None:
            old = memory.cells[cells] if value is None else memory.cells[cells] + _added_earlier(cells, value)
            self.registers[step.result] = self._spread(threads, old)
        if step.op == "store":
            memory.cells[cells] = value
        elif value is not None:
            _ATOMICS[step.op].at(memory.cells, cells, value)


def _fetch(registers: dict[Value, Any], values: Iterable[Value]) -> list[Any]:
    return [scalar(value) if value.op == "constant" else registers[value] for value in values]


def _added_earlier(cells: NDArray[Any], addends: NDArray[Any]) -> NDArray[Any]:
    """For each addend, the sum of those before it that go to the same cell."""
    order = np.argsort(cells, kind="stable")
    totals = np.cumsum(addends[order], dtype=addends.dtype) - addends[order]
    earlier = np.empty_like(addends)
    earlier[order] = totals - totals[np.searchsorted(cells[order], cells[order])]
    return earlier
