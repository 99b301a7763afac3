"""Finds the user's line behind a traced operation, an exception or the current call."""

import ast
import inspect
import os
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any

import beartype
import jax
import jaxtyping

from safepallas import errors
from safepallas.errors import Line

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (jax, jaxtyping, beartype, errors))
_SHIPPED_KERNELS = os.path.join(_LIBRARIES[0], "experimental", "pallas", "ops")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@cache
def is_user_file(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file:
        return False
    return file.startswith(_SHIPPED_KERNELS) or not file.startswith((*_LIBRARIES, "<@beartype", "<frozen"))


def _first_user_line(frames: Iterable[tuple[str, int, str]]) -> Line | None:
    written = (frame for frame in frames if frame[0] != "<string>" or "__init__" not in frame[2])  # not a dataclass's
    return next((Line(file, number) for file, number, _ in written if is_user_file(file)), None)


class Source:
    """Where an operation came from. Decoding a traceback is slow, so it waits until a message needs it."""

    def __init__(self, origin: Any = None, enclosing: Source | None = None) -> None:
        self.enclosing = enclosing
        self.origin = origin
        """A `Line`, a JAX traceback or None."""

    @cached_property
    def line(self) -> Line | None:
        if self.origin is None or isinstance(self.origin, Line):
            return self.origin
        own = _first_user_line((frame.file_name, frame.line_num, frame.function_name) for frame in self.origin.frames)
        return own or (self.enclosing.line if self.enclosing else None)  # JAX cuts some tracebacks short

    def callers(self) -> list[str]:
        """The functions of JAX that lie between the operation and the user's code."""
        codes = () if self.origin is None or isinstance(self.origin, Line) else self.origin.raw_frames()[0]
        return [code.co_name for code in takewhile(lambda code: not is_user_file(code.co_filename), codes)]

    def inside(self, *functions: str) -> bool:
        """Whether one of these functions of JAX made the operation."""
        return any(name in functions for name in self.callers())


NOWHERE = Source()


def calling_line() -> Line | None:
    frames = traceback.walk_stack(inspect.currentframe())
    return _first_user_line((frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames)


def raising_line(error: BaseException) -> Line | None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return _first_user_line((frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames)


def defining_line(function: Callable[..., Any]) -> Line | None:
    while isinstance(function, partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else calling_line()


def parameter_lines(function: Callable[..., Any]) -> dict[str, Line]:
    """The line of each of a function's parameters, if its source can be read."""
    try:
        lines, first = inspect.getsourcelines(function)
        definition = ast.parse(textwrap.dedent("".join(lines)))
    except OSError, TypeError, SyntaxError:
        return {}
    arguments = next((node for node in ast.walk(definition) if isinstance(node, ast.arguments)), definition)
    file = inspect.unwrap(function).__code__.co_filename
    return {node.arg: Line(file, first + node.lineno - 1) for node in ast.walk(arguments) if isinstance(node, ast.arg)}
