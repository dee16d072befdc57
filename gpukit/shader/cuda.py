"""Prints CUDA C. The source needs no header file, so NVRTC alone compiles it."""

from collections.abc import Iterator

from gpukit.shader.ir import Statement
from gpukit.shader.render import Renderer
from gpukit.shader.types import F32, F64, I32, I64, U32, U64
from gpukit.shader.values import Value

# Floats round once per operation, as on the CPU. Subnormals are kept by default.
OPTIONS = ("--fmad=false",)

_PRELUDE = """\
typedef int i32; typedef unsigned int u32; typedef long long i64; typedef unsigned long long u64;
typedef float f32; typedef double f64; typedef uint2 u32x2; typedef uint4 u32x4;
template <class To, class From> __device__ To bitcast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
"""


class CudaRenderer(Renderer):
    expressions = Renderer.expressions | {
        "select": "{0} ? {1} : {2}",
        "bitcast": "bitcast<{type}>({0})",
        "popcount": "__popc({0})",
        "leading_zeros": "__clz({0})",
    }
    statements = Renderer.statements | {
        "declare": "{type} {result} = {0};",
        "atomic_load": "*(volatile {type}*)&{cell}",
        "atomic_add": "atomicAdd(&{cell}, {1})",
        "atomic_min": "atomicMin(&{cell}, {1})",
        "atomic_max": "atomicMax(&{cell}, {1})",
        "atomic_or": "atomicOr(&{cell}, {1})",
        "atomic_claim": "atomicCAS(&{cell}, {type}(0), {1})",
        # Kernels unroll what is worth it themselves, and more of it only slows the compiler.
        "loop": '_Pragma("unroll 1") for (u32 {result} = {0}; {result} < {1}; {result} += {2}) {{',
        "barrier": "__syncthreads();",
    }
    definition = "const {type} {result} = {0};"
    function = "__device__ __noinline__ {type} {name}({parameters}) {{\n{body}\n  return {{{results}}};\n}}"
    function_parameter = "const {type} {0}"
    suffixes = {I32: "", U32: "u", I64: "ll", U64: "ull", F32: "f", F64: ""}

    def header(self) -> Iterator[str]:
        kernel = self.kernel
        arguments = [f"const u32* __restrict__ {name}" for name in kernel.inputs]
        arguments += [f"{memory.type}* __restrict__ {memory.name}" for memory in kernel.outputs]
        arguments += [f"const {value.type} {value.attribute}" for value in kernel.parameters]
        yield _PRELUDE
        yield from self.functions.values()
        yield f'extern "C" __global__ void __launch_bounds__({kernel.group_size}) {kernel.name}('
        yield f"    {', '.join(arguments)}) {{"
        yield "  const u32 local_id = threadIdx.x, group_id = blockIdx.x, group_count = gridDim.x;"
        # Only dynamic shared memory can pass 48 KiB. Wide cells go first, to stay aligned.
        yield "  extern __shared__ u64 workgroup[];"
        offset = 0
        for memory in sorted(kernel.shared, key=lambda memory: -memory.type.bits):
            yield f"  {memory.type}* const {memory.name} = ({memory.type}*)((char*)workgroup + {offset});"
            offset += (memory.length or 0) * memory.type.bits // 8

    def read(self, value: Value, index: str) -> str:
        cell = f"((const {value.type}*){value.attribute})[{index}]"
        return f"__ldcs(&{cell})" if value.attribute in self.kernel.streamed else cell

    def expression(self, value: Value, args: list[str]) -> str:
        if value.type.kind == "i" and value.op in ("add", "sub", "mul", "shl"):  # signed overflow is undefined in C
            args = [f"u{value.type.bits}({arg})" for arg in args]
        return super().expression(value, args)

    def template(self, step: Statement) -> str:
        if step.op in ("atomic_add", "atomic_or") and step.args[1].type is I64:  # CUDA has these for u64 alone
            return super().template(step).replace("&{cell}", "(u64*)&{cell}")
        return super().template(step)
