"""Reads a kernel's annotations."""

import inspect
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jaxtyping

from safepallas.errors import Line, RefTypeError, ShapeError
from safepallas.ir.source import defining_line, parameter_lines
from safepallas.refs import Ref

ANONYMOUS = ("_", "...")


class Dim(NamedTuple):
    """One entry of a shape annotation."""

    axis: str
    """As `block` spells it: a name, an expression, a number, `*name`, or one of `ANONYMOUS`."""
    broadcast: bool
    label: str | None
    """The `name` of `name=expression`."""

    @staticmethod
    def parse(text: str) -> Dim:
        flags, label, rest = re.fullmatch(r"([#*_?]*)(?:(\w+)=(?!=))?(.*)", text).groups()  # type: ignore[union-attr]
        more, axis = re.fullmatch(r"([#*_?]*)(.*)", rest).groups()  # type: ignore[union-attr]
        flags += more
        if "_" in flags:
            return Dim("..." if "*" in flags else "_", False, None)
        return Dim("*" * ("*" in flags) + axis, "#" in flags, label)

    @property
    def is_variadic(self) -> bool:
        return self.axis == "..." or self.axis.startswith("*")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: type[Ref]
    annotation: Any
    dims: tuple[Dim, ...]
    optional: bool
    line: Line | None

    @property
    def axes(self) -> list[str]:
        return [dim.axis for dim in self.dims]

    def __str__(self) -> str:
        return f'`{self.name}: {self.annotation.dtype.__name__}[{self.kind.__name__}, "{self.annotation.dim_str}"]`'


def _ref_parameter(name: str, hint: Any, line: Line | None) -> Parameter:
    options = list(typing.get_args(hint)) if isinstance(hint, types.UnionType) else [hint]
    optional = type(None) in options
    [hint, *others] = [option for option in options if option is not type(None)]
    is_array = isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
    if others or not (is_array and isinstance(hint.array_type, type) and issubclass(hint.array_type, Ref)):
        shown = re.sub(r"\b(?:\w+\.)+(?=\w)", "", str(getattr(hint, "__name__", hint)))
        found = "has no annotation" if hint is inspect.Parameter.empty else f"is annotated `{shown}`"
        remedy = (
            f'Write a ref type with its shape, such as `{name}: Float[In, "M N"]`, or put a static parameter after `*`.'
        )
        raise RefTypeError(f"parameter `{name}` {found}.", line, remedy)
    parameter = Parameter(name, hint.array_type, hint, tuple(map(Dim.parse, hint.dim_str.split())), optional, line)
    if not parameter.kind.passed and any(axis in ANONYMOUS for axis in parameter.axes):
        raise ShapeError(
            f"{parameter} is not passed, so each of its axes needs a name or a size.",
            line,
            "Name them as an input does.",
        )
    return parameter


class Signature:
    def __init__(self, function: Callable[..., None]) -> None:
        self.line, lines = defining_line(function), parameter_lines(function)
        self.name = getattr(function, "__name__", "kernel")
        try:
            parameters = inspect.signature(function, eval_str=True, locals=_visible_from(function)).parameters.values()
        except NameError as error:
            raise RefTypeError(
                f"an annotation of `{self.name}` cannot be read: {error}.",
                self.line,
                "Import that name at the top of the module.",
            ) from None
        self.refs: dict[str, Parameter] = {}
        self.statics = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        public = []
        for p in parameters:
            if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                raise RefTypeError(
                    f"`{self.name}` takes `*{p.name}`.", self.line, "Name each ref and static parameter."
                )
            if p.name not in self.statics:
                self.refs[p.name] = _ref_parameter(p.name, p.annotation, lines.get(p.name, self.line))
        self.inputs = [ref for ref in self.refs.values() if ref.kind.passed]
        self.outputs = [ref for ref in self.refs.values() if ref.kind.returned]
        if not self.outputs:
            raise RefTypeError(
                f"`{self.name}` has no output.", self.line, "Annotate a parameter as `Out` or `InOut`, and store to it."
            )
        for number, ref in enumerate(self.inputs):
            may_omit = all(later.optional for later in self.inputs[number:])
            public.append(
                inspect.Parameter(
                    ref.name,
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=None if may_omit else inspect.Parameter.empty,
                )
            )
        self.public = inspect.Signature([*public, *self.statics.values()])
        """What a caller passes."""

    @property
    def axes(self) -> list[str]:
        named = (
            axis for ref in self.refs.values() for axis in ref.axes if axis not in ANONYMOUS and not axis.isdigit()
        )
        return list(dict.fromkeys(named))

    def spelled(self, axis: str) -> str:
        """The axis that a name stands for: itself, the expression that it labels, or its `*name`."""
        dims = [dim for ref in self.refs.values() for dim in ref.dims]
        return (
            axis
            if axis in self.axes
            else next((dim.axis for dim in dims if axis in (dim.label, dim.axis.lstrip("*"))), axis)
        )


def _visible_from(function: Callable[..., None]) -> dict[str, Any]:
    """The locals of the code that is defining the function, which postponed annotations may name."""
    frame, file = inspect.currentframe(), getattr(getattr(function, "__code__", None), "co_filename", None)
    while frame and frame.f_code.co_filename != file:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
