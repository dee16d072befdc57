"""What a valid kernel is. Shader compilers accept some kernels that hang or corrupt memory."""

from collections.abc import Iterable
from functools import cache

from gpukit.errors import KernelError
from gpukit.shader.functions import Function, body_of
from gpukit.shader.ir import LEAVES, LOCAL_ID, Kernel, Statement
from gpukit.shader.types import BOOL, OPERATIONS, U32
from gpukit.shader.values import Value


def verify(kernel: Kernel) -> None:
    """Raise `KernelError` unless types agree, values are in scope and barriers are uniform."""
    try:
        _check_block(kernel.body, set(), {LOCAL_ID}, divergent=False)
    except KernelError as error:
        raise KernelError(f"kernel {kernel.label or kernel.name!r} is invalid: {error}") from None


def _check_block(body: Iterable[Statement], visible: set[Value], varying: set[Value], *, divergent: bool) -> None:
    """`varying` holds the values that may differ within a workgroup."""
    defined = []
    for step in body:
        for arg in step.args:
            if arg.op not in LEAVES and arg not in visible:
                raise KernelError(f"{step.op} uses {arg} outside the block that defines it")
        if not _well_typed(step):
            raise KernelError(
                f"{step.result.op if step.op == 'let' and step.result is not None else step.op} cannot take {step.args}"
            )
        if step.op == "barrier" and divergent:
            where = step.origin and f"\n  {step.origin}"
            raise KernelError(f"a barrier is in control flow that only some threads of a workgroup may reach{where}")
        varies = not varying.isdisjoint(step.args)
        if step.result is not None and step.op != "assign":
            if varies or step.op not in ("let", "loop"):
                varying.add(step.result)
            visible.add(step.result)
            defined.append(step.result)
        _check_block(step.body, visible, varying, divergent=divergent or varies)
        if step.op == "loop":
            visible.remove(defined.pop())
    visible.difference_update(defined)


def _well_typed(step: Statement) -> bool:
    types = [arg.type for arg in step.args]
    if step.memory is not None:
        allowed = not step.op.startswith("atomic") or (step.memory.atomic and step.memory.type.kind in "iu")
        return allowed and types in ([U32], [U32, step.memory.type])
    if step.result is None:
        return types == ([BOOL] if step.op in ("when", "while") else [])
    if step.op == "let":
        return _well_typed_value(step.result)
    return all(each is step.result.type for each in types)


@cache
def _is_sound(function: Function) -> bool:
    return all(map(_well_typed_value, body_of(function)))


def _well_typed_value(value: Value) -> bool:
    if not value.args:
        return False
    first, *rest = (arg.type for arg in value.args)
    match value.op:
        case "read":
            return first is U32
        case "call":
            return [first, *rest] == [each.type for each in value.attribute.parameters] and _is_sound(value.attribute)
        case "lane":
            return first.kind == "v" and bool(value.attribute < first.bits // 32)
        case "cast":
            return first.kind != "v" and value.type.kind in "iuf"
        case "bitcast":
            return first.bits == value.type.bits
        case "select":
            return first is BOOL and rest == [value.type] * 2
        case "shl" | "shr":
            return first.kind in "iu" and rest == [U32]
        case "popcount" | "leading_zeros":
            return first is U32
    return value.op in OPERATIONS and first.kind in OPERATIONS[value.op].kinds and all(t is first for t in rest)
