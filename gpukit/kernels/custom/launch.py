"""Turns a Python function into a kernel, and dispatches it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, update_wrapper
from time import perf_counter
from typing import Any, overload

import numpy as np

from gpukit.backends.array import Array
from gpukit.backends.device import Buffer, Device, Queue
from gpukit.backends.simulator import SimulatorDevice
from gpukit.errors import KernelError, UnsupportedError
from gpukit.kernels import trigonometry
from gpukit.kernels.custom.numbers import ZERO
from gpukit.kernels.custom.signature import MAX_COUNT, Slot, slots
from gpukit.kernels.custom.thread import GROUPS, Thread, whole_number
from gpukit.kernels.custom.trace import FAULT, FAULT_BYTES, FIRST_GROUP, Check, Trace
from gpukit.kernels.custom.ufuncs import TURNS
from gpukit.kernels.vector_numbers import GROUP_SIZE, MAX_GROUPS
from gpukit.run import Recorder
from gpukit.shader.cuda import CudaRenderer
from gpukit.shader.ir import Kernel
from gpukit.shader.wgsl import WgslRenderer

type Function = Callable[..., None]

# Combinations of argument types that one function stays compiled for.
_VARIANTS = 32


class UserKernel:
    """A function that `gpukit.kernel` has made into a kernel. Call it to run it."""

    def __init__(self, function: Function, group_size: int) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"kernel takes a Python function, not {function!r:.80}; group_size is a keyword")
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or any(each.kind > each.POSITIONAL_OR_KEYWORD for each in parameters):
            raise TypeError(f"{function.__name__} must take the thread and then its arguments, each by position")
        if reserved := {"groups", "threads"} & {each.name for each in parameters[1:]}:
            raise TypeError(f"{function.__name__} cannot name a parameter {min(reserved)!r}, which sizes the dispatch")
        update_wrapper(self, function)
        self.name, self.group_size = function.__name__, group_size
        self._function, self._signature = function, inspect.Signature(parameters[1:])
        self._traced = lru_cache(_VARIANTS)(self._trace)

    def __repr__(self) -> str:
        return f"<kernel {self.name}{self._signature}, {self.group_size} threads a workgroup>"

    def __call__(self, /, *args: Any, groups: int | None = None, threads: int | None = None, **named: Any) -> None:
        """Run on the arrays' device, and wait. Give `groups`, or `threads` to round up to whole workgroups."""
        start, recorder, given = perf_counter(), Recorder(), self._bind(args, named)
        groups, signature = self._group_count(groups, threads), slots(given)
        arrays = [each for each in given.values() if isinstance(each, Array)]
        device = self._device(arrays)
        traced, checks = self._traced(signature)
        arguments = {ZERO: 0, GROUPS.attribute: groups}
        for slot, argument in zip(signature, given.values(), strict=True):
            arguments |= slot.bind(argument)
        recorder.timings["plan"] = perf_counter() - start
        with _lent(device, arguments) if arrays[0].owner is None else nullcontext():
            fault = _dispatch(device.queue(recorder), _fitted(traced, device), groups, arguments)
        if fault[0]:
            raise KernelError(f"in kernel {self.name!r}, {checks[fault[0] - 1].describe(fault)}")
        reason = f"{self.name}, as {groups:,} workgroups of {self.group_size:,} threads"
        recorder.scanned(arrays[0].backend, device.name, "kernel", reason, groups * self.group_size)
        recorder.publish()

    def cuda(self, /, *args: Any, **named: Any) -> str:
        """The CUDA C for arguments like these, which may be on any backend."""
        return CudaRenderer(self._traced(slots(self._bind(args, named)))[0]).source()

    def wgsl(self, /, *args: Any, **named: Any) -> str:
        """The WGSL for arguments like these, which may be on any backend."""
        return WgslRenderer(self._traced(slots(self._bind(args, named)))[0]).source()

    def _bind(self, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*args, **named)
        except TypeError as error:
            raise TypeError(f"{self.name}{self._signature}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def _trace(self, signature: tuple[Slot, ...]) -> tuple[Kernel, list[Check]]:
        trace = Trace(self.name, self.group_size)
        function: Callable[..., object] = self._function
        if function(Thread(trace), *(slot.traced(trace) for slot in signature)) is not None:
            raise TypeError(f"{self.name} returned something; a kernel gives its results by writing to an array")
        return trace.finish(), trace.checks

    def _group_count(self, groups: int | None, threads: int | None) -> int:
        if (groups is None) == (threads is None):
            raise TypeError(f"say how many threads run {self.name}: give either threads= or groups=")
        if groups is None:
            groups = -(-whole_number("threads", threads, 0) // self.group_size)
        if (groups := whole_number("groups", groups, 0)) * self.group_size > MAX_COUNT:
            raise ValueError(f"a dispatch has at most {MAX_COUNT:,} threads; let each take several items in a loop")
        return groups

    def _device(self, arrays: list[Array]) -> Device:
        if not arrays:
            raise TypeError(f"{self.name} needs a gpukit.Array among its arguments, and runs where that is")
        if len({array.owner for array in arrays}) > 1:
            places = " and ".join(dict.fromkeys(array.backend for array in arrays))
            raise ValueError(f"the arrays of {self.name} must be on one device, and they are on {places}")
        return arrays[0].owner or SimulatorDevice()  # the CPU backend has no other way to run a kernel


@contextmanager
def _lent(device: Device, arguments: dict[str, Any]) -> Iterator[None]:
    """Lends the CPU backend's arrays to the simulator. They count neither as transfers nor as device memory."""
    loans = []
    for name, buffer in arguments.items():
        if isinstance(buffer, Buffer):
            host, arguments[name] = buffer.handle, Buffer(device.reserve(buffer.nbytes), buffer.nbytes)
            words, written = arguments[name].handle
            items = words.view(host.dtype)[: host.size].reshape(host.shape)
            items[...], written[:] = host, True
            loans.append((host, items))
    yield
    for host, items in loans:
        host[...] = items


def _fitted(traced: Kernel, device: Device) -> Kernel:
    limits = device.capabilities
    needs = (
        (traced.group_size, limits.max_group_size, "threads in a workgroup"),
        (traced.shared_bytes, limits.workgroup_bytes, "bytes of workgroup memory"),
    )
    for needed, most, what in needs:
        if needed > most:
            raise UnsupportedError(f"{traced.label} needs {needed:,} {what}, and {device.name} has {most:,}")
    return limits.check(traced)


def _dispatch(queue: Queue, traced: Kernel, groups: int, arguments: dict[str, Any]) -> Any:
    """Gives the words of the fault, whose first is zero if there was none."""
    fault = queue.scratch(FAULT_BYTES, zeroed=True)
    arguments = arguments | {FAULT.name: fault}
    if TURNS in traced.inputs:
        arguments[TURNS] = queue.upload(trigonometry.turns_table())
    for first in range(0, groups, MAX_GROUPS):
        queue.launch(traced, min(MAX_GROUPS, groups - first), arguments | {FIRST_GROUP.attribute: first})
    return queue.download(fault, FAULT_BYTES, metadata=True).view(np.uint32)


@overload
def kernel(function: Function, /, *, group_size: int = GROUP_SIZE) -> UserKernel: ...
@overload
def kernel(*, group_size: int = GROUP_SIZE) -> Callable[[Function], UserKernel]: ...
def kernel(
    function: Function | None = None, /, *, group_size: int = GROUP_SIZE
) -> UserKernel | Callable[[Function], UserKernel]:
    """Make a Python function into a kernel that runs on any backend.

        @gpukit.kernel
        def scale(k, x, factor):
            with k.when(k.global_id < x.size):
                x[k.global_id] *= factor

        scale(array, 2.5, threads=array.size)

    The function is traced once for each combination of argument types. Its first parameter is the
    thread, and the others are `gpukit.Array`s and numbers. A bad index touches no memory, and
    raises `KernelError`.

    Args:
        group_size: The threads of a workgroup, which share memory and barriers.
    """
    size = whole_number("group_size", group_size, 1)
    return (lambda later: UserKernel(later, size)) if function is None else UserKernel(function, size)
