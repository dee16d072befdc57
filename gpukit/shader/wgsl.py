"""Prints WGSL, with wgpu's extensions for 64-bit types."""

from collections.abc import Iterator

from gpukit.shader.ir import Memory, Statement
from gpukit.shader.render import Renderer
from gpukit.shader.types import F32, F64, I32, I64, U32, U32X2, U32X4, U64, Type
from gpukit.shader.values import Value

_ON_FLOATS = frozenset({"add", "sub", "mul", "div", "cast", "floor", "trunc", "sqrt", "lt", "le"})
# WGSL lets Float32 division be 2.5 ulp off, and NVIDIA's driver flushes Float32 subnormals, even to compare
# them. So each Float32 operation is done in Float64, whose result rounds back to the very bits of the exact one.
_WIDEN = """\
fn widen(x: f32) -> f64 {
  let bits = bitcast<u32>(x);
  let subnormal = f64(bits & 0x7FFFFFu) * 1.401298464324817e-45lf;
  let with_sign = bitcast<f64>(bitcast<u64>(subnormal) | (u64(bits >> 31u) << 63u));
  return select(f64(x), with_sign, (bits & 0x7F800000u) == 0u);
}"""

_FUNCTION = """\
fn {name}({parameters}) -> {type} {{
  let zero = parameters.zero;
{body}
  return {type}({results});
}}"""


class WgslRenderer(Renderer):
    """Binding 0 holds a zero and then the parameters, 8 bytes each. The buffers follow."""

    expressions = Renderer.expressions | {
        "select": "select({2}, {1}, {0})",
        # On some CPUs, Mesa 22's own keeps the fraction of a large value, and drops the sign of a zero.
        "trunc": "bitcast<f64>(bitcast<u64>(floor(abs({0}))) | (bitcast<u64>({0}) & 0x8000000000000000lu))",
        "bitcast": "bitcast<{type}>({0})",
        "popcount": "countOneBits({0})",
        "leading_zeros": "countLeadingZeros({0})",
    }
    statements = Renderer.statements | {
        "declare": "var {result}: {type} = {0};",
        "atomic_load": "atomicLoad(&{cell})",
        "atomic_store": "atomicStore(&{cell}, {1})",
        "atomic_add": "atomicAdd(&{cell}, {1})",
        "atomic_min": "atomicMin(&{cell}, {1})",
        "atomic_max": "atomicMax(&{cell}, {1})",
        "atomic_or": "atomicOr(&{cell}, {1})",
        # WGSL's exchange may fail for no reason.
        "atomic_claim": "var {result}: {type}; loop {{ let turn = atomicCompareExchangeWeak(&{cell}, {type}(), {1}); "
        "{result} = turn.old_value; if (turn.exchanged || {result} != {type}()) {{ break; }} }};",
        "loop": "for (var {result}: u32 = {0}; {result} < {1}; {result} += {2}) {{",
        "barrier": "workgroupBarrier();",
    }
    definition = "let {result}: {type} = {0};"
    function = _FUNCTION
    function_parameter = "{0}: {type}"
    suffixes = {I32: "i", U32: "u", I64: "li", U64: "lu", F32: "f", F64: "lf"}

    def header(self) -> Iterator[str]:
        kernel = self.kernel
        fields = "".join(f" @size(8) {value.attribute}: {value.type}," for value in kernel.parameters)
        yield f"struct Parameters {{ @size(8) zero: u32,{fields} }}"
        yield "@group(0) @binding(0) var<uniform> parameters: Parameters;"
        buffers = [f"var<storage, read> {name}: array<vec4<u32>>" for name in kernel.inputs]
        buffers += [f"var<storage, read_write> {memory.name}: array<{_cell(memory)}>" for memory in kernel.outputs]
        for binding, buffer in enumerate(buffers, 1):
            yield f"@group(0) @binding({binding}) {buffer};"
        for memory in kernel.shared:
            yield f"var<workgroup> {memory.name}: array<{_cell(memory)}, {memory.length}>;"
        if "float32" in kernel.features:
            yield _WIDEN
        yield from self.functions.values()
        yield f"\n@compute @workgroup_size({kernel.group_size})"
        yield f"fn {kernel.name}(@builtin(local_invocation_index) local_id: u32,"
        yield "    @builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {"
        yield "  let group_id = group.x; let group_count = groups.x; let zero = parameters.zero;"
        for value in kernel.parameters:
            yield f"  let {value.attribute} = parameters.{value.attribute};"

    def type(self, of: Type) -> str:
        return f"vec{of.bits // 32}<u32>" if of.kind == "v" else of.name

    def read(self, value: Value, index: str) -> str:
        buffer = value.attribute
        if value.type is U32X4:
            return f"{buffer}[{index}]"
        if value.type is U32X2:
            quad, lane = f"{buffer}[{index} >> 1u]", f"({index} & 1u) * 2u"
            return f"vec2({quad}[{lane}], {quad}[{lane} + 1u])"
        return f"{buffer}[{index} >> 2u][{index} & 3u]"

    def expression(self, value: Value, args: list[str]) -> str:
        if value.op == "cast" and {value.type.kind, (source := value.args[0].type).kind} == {"i", "u"}:
            # wgpu would extend by the sign of the target, and C does by that of the source.
            return f"bitcast<{value.type}>({source.kind}{value.type.bits}({args[0]}))"
        if value.op in ("lt", "le") and value.args[0].type is I64:  # Mesa 22 narrows these wrongly beside a constant
            return super().expression(value, _hidden(value, args))
        if value.op not in _ON_FLOATS or (value.type.kind != "f" and value.args[0].type is not F32):
            return super().expression(value, args)
        # A driver may fuse, reorder or fold float operations. It cannot see through a xor with a
        # zero that arrives at launch, so each one rounds on its own, as on the CPU.
        hidden = zip(value.args, _hidden(value, args), strict=True)
        operands = [f"widen({name})" if arg.type is F32 else name for arg, name in hidden]
        text = super().expression(value, operands)
        if value.type is F32 and value.op != "cast":
            text = f"f32({_opaque(text, F64)})"
        return _opaque(text, value.type) if value.type.kind == "f" else text

    def template(self, step: Statement) -> str:
        if step.memory and step.memory.atomic and step.op in ("load", "store"):
            return self.statements[f"atomic_{step.op}"]
        return super().template(step)


def _hidden(value: Value, names: list[str]) -> list[str]:
    """The operands, with those hidden that invite folding: constants, and the second x of `x - x`."""
    return [
        _opaque(name, arg.type) if arg.op == "constant" or arg in value.args[:at] else name
        for at, (arg, name) in enumerate(zip(value.args, names, strict=True))
    ]


def _opaque(text: str, of: Type) -> str:
    return f"bitcast<{of}>(bitcast<u{of.bits}>({text}) ^ u{of.bits}(zero))"


def _cell(memory: Memory) -> str:
    return f"atomic<{memory.type}>" if memory.atomic else memory.type.name
