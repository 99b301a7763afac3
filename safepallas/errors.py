"""The error classes, and the layout of their messages."""

import linecache
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps


@dataclass(frozen=True)
class Line:
    """A line of the user's code."""

    file: str
    number: int

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    def __str__(self) -> str:
        return f"{self.place}   {linecache.getline(self.file, self.number).strip()}".rstrip()


class SafetyError(Exception):
    """A kernel was refused. The message gives the fault, the user's line, the numbers and a remedy."""

    def __init__(self, summary: str, line: Line | None = None, *details: str) -> None:
        super().__init__(summary, line, *details)
        self.summary, self.line, self.details = summary, line, details

    def __str__(self) -> str:
        return "\n  ".join(str(part) for part in (self.summary, self.line, *self.details) if part)


class ShapeError(SafetyError):
    """Sizes disagree with the annotations or with each other."""


class OutOfBoundsError(SafetyError):
    """A block, index or window lies outside its array or ref."""


class RaceError(SafetyError):
    """The result would depend on the order of programs or copies."""


class RefTypeError(SafetyError):
    """A ref is used as a value, a value as a ref, or a dtype is wrong."""


class CoverageError(SafetyError):
    """Part of an output is never written, or the ragged tail of an input is never read."""


class UninitializedError(SafetyError):
    """A value computed from unwritten memory reaches an output, a branch or an index."""


class PaddingError(SafetyError):
    """The result would depend on padding, or real data would be dropped."""


class TargetError(SafetyError):
    """The target cannot run this kernel."""


PRECEDENCE = (
    ShapeError,
    OutOfBoundsError,
    RaceError,
    RefTypeError,
    CoverageError,
    UninitializedError,
    PaddingError,
    TargetError,
    SafetyError,
)
"""Where two faults apply, the one that comes first here is raised."""

for _error in PRECEDENCE:
    _error.__module__ = "safepallas"


def user_facing[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Keeps the library's frames out of the traceback of a `SafetyError`."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except SafetyError as error:
            error.__traceback__ = error.__cause__ = None
            error.__suppress_context__ = True
            raise  # a bare raise adds no entry for this frame

    return call


def listing(names: Iterable[object]) -> str:
    """Names in backticks, for a message."""
    return ", ".join(f"`{name}`" for name in names) or "none"
