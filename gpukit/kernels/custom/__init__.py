"""Users' own kernels: the builder with NumPy's arithmetic and a check on every index."""

from gpukit.kernels.custom.launch import kernel

__all__ = ["kernel"]
