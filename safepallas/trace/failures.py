"""Turns the errors that JAX raises while a body is traced into `SafetyError`s at the user's line."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
from jaxtyping import TypeCheckError

from safepallas import _jax
from safepallas.errors import Line, OutOfBoundsError, RefTypeError, SafetyError, ShapeError
from safepallas.ir.source import is_user_file, raising_line

_JAX = os.path.dirname(jax.__file__) + os.sep
_CALLERS = os.path.join("safepallas", "call.py")
_LOAD_FIRST = "Load the ref first, with `[...]`."
_BLOCK_SHAPED = "A ref has its block's shape, not its array's."
_KINDS: list[tuple[str, type[SafetyError], str]] = [
    (r"Out of bound|out of bounds", OutOfBoundsError, "Keep the index inside the ref's shape."),
    (r"Invalid dtype for", RefTypeError, "Cast the value with `.astype(ref.dtype)`."),
    (r"Invalid shape for", ShapeError, _BLOCK_SHAPED),
    (r"Cannot store a Ref|Ref(<.*?>)?\{|AbstractRef|TransformedRef|safepallas\.refs", RefTypeError, _LOAD_FIRST),
    (r"requires ndarray or scalar arguments, got .*Tracer", RefTypeError, _LOAD_FIRST),
    (r"\b(In|Out|InOut|Scratch|SmemIn|Gmem\w+)\(\w+: ", RefTypeError, _LOAD_FIRST),
    (r"indices.* must not be longer|[Tt]oo many indices", ShapeError, "A block dimension that is None is dropped."),
    (r"Block shape for|Index map function", ShapeError, "Give one entry for each dimension of the array."),
    (r"[Pp]ytree for `(in|out)_specs`", ShapeError, "Give one spec for each operand."),
    (r"input_output_aliases", ShapeError, "Alias an input to an output of the same shape and dtype."),
    (r"[Ii]ncompatible shapes|requires .*(shape|dimensions)|same shape", ShapeError, _BLOCK_SHAPED),
    (r"[Cc]annot (reshape|broadcast|concatenate)", ShapeError, _BLOCK_SHAPED),
    (r"requires arguments to have the same dtypes", RefTypeError, "Cast one operand with `.astype`."),
    (r"slice must have a step", RefTypeError, "Load it forwards and `jnp.flip` the value."),
    (r"must be Refs", RefTypeError, "Pass the ref, or a view of it made with `.at[]`, and not a loaded value."),
    (r"should return None", RefTypeError, "Store the result to an output ref."),
    (r"captures constants", RefTypeError, "Pass each array as an operand."),
    (r"Pred must be a scalar", ShapeError, "Reduce the condition with `.any()`, or choose lanes with `jnp.where`."),
]


def _frames(error: BaseException) -> list[FrameType]:
    """Innermost first. JAX hides its own frames from a traceback, and keeps them on a cause."""
    chain = [error, *([error.__cause__] if error.__cause__ else [])]
    return [frame for link in chain for frame, _ in traceback.walk_tb(link.__traceback__)][::-1]


def _name_of(value: Any, frames: list[FrameType]) -> str | None:
    user_frames = (frame for frame in frames if is_user_file(frame.f_code.co_filename))
    return next((name for frame in user_frames for name, local in frame.f_locals.items() if local is value), None)


def _loaded_from(value: Any, frames: list[FrameType]) -> str | None:
    """The ref whose load is the nearest ancestor of a traced value."""
    todo = [value]
    for value in todo:
        if (eqn := _jax.origin_of(value)) is None:
            continue
        if eqn.params.get("buffer"):
            return eqn.params["buffer"].name
        if eqn.in_tracers and isinstance(jax.typeof(eqn.in_tracers[0]), jax.ref.AbstractRef):
            return _name_of(eqn.in_tracers[0], frames)
        todo += [x for x in eqn.in_tracers if not any(x is seen for seen in todo)]
    return None


def store_to_value(value: Any, frames: list[FrameType], line: Line | None) -> RefTypeError:
    name, ref = _name_of(value, frames), _loaded_from(value, frames)
    subject = f"`{name}`" if name else "this"
    origin = f", loaded from `{ref}`" if ref else ""
    remedy = (
        f"Store to the ref itself, as in `{ref or 'ref'}[index] = ...`, or take a view with `{ref or 'ref'}.at[index]`."
    )
    return RefTypeError(f"only a ref can be stored to, and {subject} is a value{origin}.", line, remedy)


def _stored_to(error: BaseException, frames: list[FrameType]) -> Any:
    if isinstance(error, AttributeError) and re.search(r"attribute '?(store|swap|load|atomic_\w+)\b", str(error)):
        return next((frame.f_locals["self"] for frame in frames if frame.f_code.co_name == "__getattr__"), error.obj)
    for frame in frames:
        if frame.f_code.co_name in ("__setitem__", "_unimplemented_setitem") and "immutable" in str(error):
            return frame.f_locals.get("self")
        if frame.f_code.co_name == "get_ref_and_transforms" and "Can only call" in str(error):
            return frame.f_locals["ref"]
    return None


def _clipped_store(frames: list[FrameType], line: Line | None) -> SafetyError | None:
    """JAX clips a static slice, and then complains of the value's shape."""
    for frame in frames:
        if frame.f_code.co_name == "ref_swap":
            ref, index = frame.f_locals["ref"], frame.f_locals["idx"]
            for dim, (item, size) in enumerate(zip(index if isinstance(index, tuple) else (index,), ref.shape)):
                if isinstance(item, slice) and item.stop is not None and item.stop > size:
                    name = _name_of(ref, frames) or "the ref"
                    detail = (
                        f"Along dimension {dim} the window is {item.start or 0}:{item.stop}, and `{name}` has {size}."
                    )
                    return OutOfBoundsError(
                        f"this write runs past the end of `{name}`.",
                        line,
                        detail,
                        f"Make `{name}` larger, or store less.",
                    )
    return None


def _translate(error: Exception, fallback: Line | None) -> SafetyError | None:
    frames, line, text = _frames(error), raising_line(error) or fallback, str(error).strip()
    if (value := _stored_to(error, frames)) is not None:
        return store_to_value(value, frames, line)
    if "positional argument" in text and any(frame.f_code.co_name == "to_block_mapping" for frame in frames):
        return ShapeError(
            f"an index map does not fit the grid: {text}.", line, "It takes one id for each axis, then each table."
        )
    if "positional argument" in text and frames[0].f_code.co_filename.endswith(_CALLERS):
        return ShapeError(
            f"the body does not fit the call: {text}.", line, "It takes one ref for each input, output and scratch."
        )
    if "Invalid shape for" in text and (clipped := _clipped_store(frames, line)):
        return clipped
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        return SafetyError(
            "Python needs a value here that only the running kernel has.",
            line,
            "Use `when` for `if`, `loop` for `for`, and `ds` for a slice.",
        )
    refs = (frame.f_locals.get(key) for frame in frames for key in ("ref", "ref_or_view", "tracer"))
    name = next((name for ref in refs if ref is not None and (name := _name_of(ref, frames))), None)
    summary = (f"with `{name}`: " if name else "") + text.split("\n")[0]
    if isinstance(error, TypeError | AttributeError) and re.search(
        r"'AbstractRef' object has no attribute|unsupported operand.*Tracer", text
    ):
        return RefTypeError("a ref is used as a value.", line, _LOAD_FIRST)
    known = (kind(summary, line, remedy) for pattern, kind, remedy in _KINDS if re.search(pattern, text))
    from_jax = frames[0].f_code.co_filename.startswith(_JAX) and not is_user_file(frames[0].f_code.co_filename)
    return next(known, SafetyError(summary, line, *text.split("\n")[1:]) if from_jax else None)


@contextlib.contextmanager
def translated(fallback: Line | None) -> Iterator[None]:
    """An error that the user's own code raises passes through, unless it is about shapes, indices or refs."""
    try:
        with _jax.unfiltered_tracebacks():
            yield
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        if isinstance(error, TypeCheckError) or (better := _translate(error, fallback)) is None:
            raise
        raise better from None
