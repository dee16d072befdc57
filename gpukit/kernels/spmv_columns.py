"""Kernels that renumber columns by how many entries they have. Both are bound by atomics."""

from functools import cache

from gpukit.kernels.spmv_pack import ENTRIES
from gpukit.kernels.vector_numbers import GROUP_SIZE
from gpukit.shader.builder import Builder
from gpukit.shader.ir import Kernel, Memory
from gpukit.shader.types import U32
from gpukit.shader.values import constant, parameter, read

# A column's class is the bit length of its degree.
CLASSES = 32


@cache
def count_degrees() -> Kernel:
    k = Builder("count_degrees", GROUP_SIZE)
    with k.loop(k.global_id, ENTRIES, k.thread_count) as entry:
        k.atomic("add", Memory("degrees", U32, atomic=True), read("indices", entry)[0], constant(1))
    return k.finish()


@cache
def rank_columns(*, places: bool) -> Kernel:
    """Each column in use takes a number from its class's counter. If `places`, that is its place in "order".

    Which column gets which number varies between runs, but no sum changes its order with it.
    """
    k = Builder("rank_columns", GROUP_SIZE)
    with k.loop(k.global_id, parameter("column_count"), k.thread_count) as column:
        (smeared,) = read("degrees", column)
        for shift in (1, 2, 4, 8, 16):
            smeared |= smeared >> shift
        with k.when(smeared.ne(0)):
            rank = k.fetch_add(Memory("counters", U32, atomic=True), smeared.popcount(), constant(1))
            if places:
                k.store(Memory("ranks", U32, atomic=False), column, rank)
                k.store(Memory("order", U32, atomic=False), rank, column)
    return k.finish()
