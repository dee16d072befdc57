"""Arithmetic on `gpukit.Array`, enough for an iteration to stay on the device. Dtypes are NumPy's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukit.backends.array import Array, on_cpu
from gpukit.backends.device import Device
from gpukit.kernels import floats, vector_ops
from gpukit.kernels import vector_numbers as numbers
from gpukit.kernels.vector_numbers import DType, Number
from gpukit.run import Recorder
from gpukit.shader.values import constant
from gpukit.sparse.compressed import MAX_COUNT

type Scalar = complex | np.generic


class Operation(NamedTuple):
    """What happens to each item, in a kernel and in NumPy."""

    formula: vector_ops.Formula
    on_cpu: Callable[..., Any]


def _add_scaled(x: Number, y: Number, factor: Number, dtype: DType) -> Number:
    return numbers.add(x, numbers.multiply(factor, y, dtype), dtype)


def _conjugate_times(x: Number, y: Number, dtype: DType) -> Number:
    return numbers.multiply((x[0], *(-part for part in x[1:])), y, dtype)


def _magnitude(x: Number, dtype: DType) -> Number:
    if dtype.kind == "c":
        return numbers.promote((_conjugate_times(x, x, dtype)[0].sqrt(),), dtype)
    return (floats.magnitude(x[0]).bitcast(x[0].type),)


def _reciprocal(x: Number, _dtype: DType) -> Number:
    return (floats.magnitude(x[0]).ne(0).select(constant(1, x[0].type) / x[0], 0),)


_ADD = Operation(numbers.add, np.add)
_ADD_SCALED = Operation(_add_scaled, lambda x, y, factor: x + factor * y)
_MULTIPLY = Operation(numbers.multiply, np.multiply)
_CONJUGATE_TIMES = Operation(_conjugate_times, lambda x, y: (x.conj() if x.dtype.kind == "c" else x) * y)
_ITSELF = Operation(vector_ops.itself, np.asarray)
_MAGNITUDE = Operation(_magnitude, np.abs)
_RECIPROCAL = Operation(_reciprocal, lambda x: np.where(x == 0, 0, 1 / x))


def resident_dtype(array: Array, device: Device | None, other: str) -> DType:
    """The dtype of an array that kernels on this device can compute with."""
    if array.owner is not device:
        where = device.backend if device else "cpu"
        raise ValueError(f"an array is on the {array.backend} backend, and {other} is on {where}")
    if array.dtype.char in "egG":
        raise TypeError(f"there is no arithmetic on resident arrays of dtype {array.dtype}")
    return array.dtype


def _common_dtype(x: Array, *others: Array | Scalar) -> DType:
    """Checks that the operands go together."""
    if not isinstance(x, Array):
        raise TypeError(f"x must be a gpukit.Array, not {type(x).__name__}; use gpukit.to_device")
    if x.size > MAX_COUNT:
        raise ValueError(f"an array can have at most {MAX_COUNT:,} values, and this has {x.size:,}")
    kinds: list[Any] = []
    for operand in (x, *others):
        if isinstance(operand, Array):
            if operand.shape != x.shape:
                raise ValueError(f"the shapes {x.shape} and {operand.shape} differ")
            kinds.append(resident_dtype(operand, x.owner, "x"))
        elif isinstance(operand, int | float | complex | np.bool_ | np.number):
            kinds.append(operand)
        else:
            raise TypeError(f"expected a gpukit.Array or a number, not {type(operand).__name__}")
    dtype = np.result_type(*kinds)
    if dtype.char in "egG":
        raise TypeError(f"there is no arithmetic on resident arrays in dtype {dtype}")
    return dtype


def _on_host(operation: Operation, operands: tuple[Array | Scalar, ...], dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        hosts = (np.asarray(each.buffers[0].handle if isinstance(each, Array) else each, dtype) for each in operands)
        return np.asarray(operation.on_cpu(*hosts))


def _apply(operation: Operation, x: Array, *others: Array | Scalar) -> Array:
    dtype = _common_dtype(x, *others)
    if x.owner is None:
        return on_cpu(_on_host(operation, (x, *others), dtype))
    queue = x.owner.queue(Recorder())
    operands = [each if isinstance(each, Array) else dtype.type(each) for each in (x, *others)]
    result = vector_ops.apply(queue, operation.formula, operands, x.shape, dtype)
    queue.submit()
    return result


def _total(operation: Operation, dtype: DType, *arrays: Array) -> Any:
    if not all(isinstance(each, Array) for each in arrays):
        raise TypeError("both operands must be a gpukit.Array")
    if (device := arrays[0].owner) is None:
        return _on_host(operation, arrays, dtype).sum(dtype=dtype)
    return vector_ops.total(device.queue(Recorder()), operation.formula, arrays, dtype)


def add(x: Array, y: Array | Scalar, *, scale: Scalar | None = None) -> Array:
    """`x + y`, or `x + scale * y` in one pass. `y` may be a number."""
    return _apply(_ADD, x, y) if scale is None else _apply(_ADD_SCALED, x, y, scale)


def multiply(x: Array, y: Array | Scalar) -> Array:
    """`x * y`, item by item."""
    return _apply(_MULTIPLY, x, y)


def scale(x: Array, factor: Scalar) -> Array:
    """`x * factor`."""
    return multiply(x, factor)


def reciprocal(x: Array) -> Array:
    """`1 / x` for real floats, and 0 where x is 0."""
    return _apply(_RECIPROCAL, x)


def dot(x: Array, y: Array) -> Any:
    """The sum of `x * y`, as a NumPy scalar. Like all sums here, it is allowed inside `gpukit.no_downloads()`."""
    return _total(_MULTIPLY, _common_dtype(x, y), x, y)


def vdot(x: Array, y: Array) -> Any:
    """`dot` with the complex conjugate of `x`."""
    return _total(_CONJUGATE_TIMES, _common_dtype(x, y), x, y)


def sum(x: Array) -> Any:
    """The sum of all items, as a NumPy scalar. Integers and Booleans are summed in 64 bits."""
    return _total(_ITSELF, np.zeros(0, _common_dtype(x)).sum().dtype, x)


def norm(x: Array, ord: int = 2) -> Any:
    """The Euclidean norm of all items or, if `ord` is 1, the sum of their magnitudes, as a NumPy scalar."""
    if ord not in (1, 2):
        raise ValueError(f"ord must be 1 or 2, not {ord!r}")
    dtype = _common_dtype(x, 1.0)
    return _total(_MAGNITUDE, dtype, x).real if ord == 1 else np.sqrt(_total(_CONJUGATE_TIMES, dtype, x, x).real)
