"""Sparse matrices that live on the device, and the vector operations to iterate with them.

A = gpukit.sparse.upload(matrix)
y = A @ gpukit.to_device(x)
gpukit.sparse.norm(y)
"""

from gpukit.sparse.graphs import from_edges, pagerank
from gpukit.sparse.matrix import Matrix
from gpukit.sparse.placement import upload
from gpukit.sparse.vectors import add, dot, multiply, norm, scale, sum, vdot

__all__ = ["Matrix", "add", "dot", "from_edges", "multiply", "norm", "pagerank", "scale", "sum", "upload", "vdot"]
