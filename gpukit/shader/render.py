"""What the C-like shader languages have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from gpukit.shader.functions import Function, body_of
from gpukit.shader.ir import Kernel, Statement
from gpukit.shader.types import BOOL, Type
from gpukit.shader.values import Value, scalar

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="}


class Renderer(ABC):
    """Prints a kernel. A language supplies its templates and the text around the body.

    In a template, {0}, {1} and {2} are the operands and {type} is the result's type. A statement
    also has its {result}, and the {cell} of memory that it addresses.
    """

    expressions: ClassVar[dict[str, str]] = {op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()} | {
        "not": "~{0}",
        "min": "min({0}, {1})",
        "max": "max({0}, {1})",
        "floor": "floor({0})",
        "trunc": "trunc({0})",
        "sqrt": "sqrt({0})",
        "cast": "{type}({0})",
    }
    statements: ClassVar[dict[str, str]] = {
        "assign": "{result} = {0};",
        "get": "{0}",
        "load": "{cell}",
        "store": "{cell} = {1};",
        "when": "if ({0}) {{",
        "while": "while ({0}) {{",
    }
    definition: ClassVar[str]
    function: ClassVar[str]
    function_parameter: ClassVar[str]
    suffixes: ClassVar[dict[Type, str]]

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._names: dict[Value, str] = {}
        self.functions: dict[Function, str] = {}  # those that the body calls, each after those that it calls

    def source(self) -> str:
        body = list(self._block(self.kernel.body, "  "))
        return "\n".join([*self.header(), *body, "}", ""])

    @abstractmethod
    def header(self) -> Iterator[str]:
        """The lines up to the first statement, `functions` among them."""

    @abstractmethod
    def read(self, value: Value, index: str) -> str:
        """A load of 1, 2 or 4 words from a read-only buffer."""

    def type(self, of: Type) -> str:
        return of.name

    def name(self, value: Value) -> str:
        if value.op == "constant":
            return self.constant(value)
        if value.op in ("builtin", "parameter"):
            return str(value.attribute)
        return self._names.setdefault(value, f"v{len(self._names)}")

    def constant(self, value: Value) -> str:
        number = scalar(value).item()
        if value.type is BOOL:
            return str(number).lower()
        suffix = self.suffixes[value.type]
        if value.type.kind == "i" and number < 0:  # the lowest integer has no literal
            return f"(-{-number - 1}{suffix} - 1{suffix})"
        return f"({number!r}{suffix})" if number < 0 else f"{number!r}{suffix}"

    def expression(self, value: Value, args: list[str]) -> str:
        if value.op == "read":
            return self.read(value, args[0])
        if value.op == "call":
            if value.attribute not in self.functions:
                self.functions[value.attribute] = self._function(value.attribute)
            return f"{value.attribute.name}({', '.join(args)})"
        if value.op == "lane":
            return f"{args[0]}.{'xyzw'[value.attribute]}"
        if value.type is BOOL and value.op in ("not", "xor"):
            return ("!{0}" if value.op == "not" else "{0} != {1}").format(*args)
        return self.expressions[value.op].format(*args, type=self.type(value.type))

    def template(self, step: Statement) -> str:
        return self.statements[step.op]

    def _function(self, function: Function) -> str:
        parameters = (self.function_parameter.format(each.attribute, type=each.type) for each in function.parameters)
        return self.function.format(
            name=function.name,
            type=self.type(function.type),
            parameters=", ".join(parameters),
            body="\n".join(self._block((Statement("let", each, each.args) for each in body_of(function)), "  ")),
            results=", ".join(map(self.name, function.results)),
        )

    def _block(self, body: Iterable[Statement], indent: str) -> Iterator[str]:
        for step in body:
            args = [self.name(arg) for arg in step.args]
            fields = {"cell": f"{step.memory.name}[{args[0]}]"} if step.memory else {}
            if step.result is not None:
                fields |= {"result": self.name(step.result), "type": self.type(step.result.type)}
            if step.op == "let" and step.result is not None:
                text = self.expression(step.result, args)
            else:
                text = self.template(step).format(*args, **fields)
            if not text.endswith((";", "{")):  # an expression, to be named or discarded
                text = f"{text};" if step.result is None else self.definition.format(text, **fields)
            yield indent + text
            if step.op in ("when", "while", "loop"):
                yield from self._block(step.body, indent + "  ")
                yield indent + "}"
