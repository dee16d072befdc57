"""Fits a kernel to a device that lacks some of its types."""

from functools import lru_cache

from gpukit.shader.ir import Kernel, statements
from gpukit.shader.pairs import WordPairs
from gpukit.shader.softfloat import SoftFloats

# No pair of 32-bit atomics is one atomic, so "atomic64" is not among them.
EMULATED = frozenset({"int64", "float32", "float64"})


@lru_cache(maxsize=256)
def emulate(kernel: Kernel, features: frozenset[str]) -> Kernel:
    """The kernel in integers that the device has. Launch it with `split_arguments`.

    Floats of both widths go first, since they become 64-bit integers and are cast to and from them.
    """
    if any(arg.type.kind == "f" for step in statements(kernel.body) for arg in step.args):
        kernel = SoftFloats(kernel).rewritten()
    return kernel if "int64" in features else WordPairs(kernel).rewritten()
