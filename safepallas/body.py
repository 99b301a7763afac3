"""The functions that a kernel's body calls."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from safepallas.errors import RefTypeError, ShapeError, listing
from safepallas.grid import Grid
from safepallas.ir.numerics import is_int
from safepallas.ir.source import calling_line
from safepallas.refs import Ref
from safepallas.trace.access import access, index_layer
from safepallas.trace.failures import store_to_value
from safepallas.trace.primitives import absent_unless_p


@dataclass(frozen=True, eq=False)
class Standing:
    """Where the program being traced stands."""

    grid: Grid
    steps: Mapping[str, Any] | None
    """None in a `window` or `steps` function."""
    spelled: Callable[[str], str]
    unnamed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """In a `window` function, the ids of axes such as `N-2`, which no parameter can be named for."""


_STANDING: ContextVar[Standing | None] = ContextVar("standing", default=None)
_TRACE_KEY = jax.make_user_context(None)
"""Part of the key of JAX's caches, so that a jitted helper is not reused with another kernel's ids and sizes."""


@contextlib.contextmanager
def standing_in(standing: Standing) -> Iterator[None]:
    token = _STANDING.set(standing)
    try:
        with _TRACE_KEY(None if jax.config.jax_disable_jit else object()):  # an eager run traces nothing
            yield
    finally:
        _STANDING.reset(token)


def _find(axis: str) -> tuple[Standing, str]:
    if (standing := _STANDING.get()) is None:
        raise ShapeError(
            f"axis {axis!r} is named outside the body of a typed kernel.",
            calling_line(),
            "In a `pallas_call`, grid axes go by number.",
        )
    if isinstance(axis, int) and 0 <= axis < len(standing.grid.axes):
        axis = standing.grid.axes[axis]
    if (spelled := standing.spelled(axis)) not in standing.grid.sizes:
        raise ShapeError(
            f"this kernel has no axis {axis!r}.", calling_line(), f"Its axes are {listing(standing.grid.sizes)}."
        )
    return standing, spelled


def _step(axis: str, field: int, untiled: Any) -> jax.Array:
    standing, axis = _find(axis)
    if standing.steps is None and field == 0 and axis in standing.unnamed:
        return standing.unnamed[axis]
    if standing.steps is None:
        raise ShapeError(
            f"a `window` or `steps` function asks where the body stands along `{axis}`.",
            calling_line(),
            f"Take the program id as a parameter: `lambda {axis.lstrip('*')}: ...`.",
        )
    return standing.steps[axis][field] if axis in standing.steps else jnp.asarray(untiled)


def program_id(axis: Any) -> jax.Array:
    """This program's block number along an axis: by name in a typed kernel, and by number in a `pallas_call`."""
    return pl.program_id(axis) if _STANDING.get() is None and not isinstance(axis, str) else _step(axis, 0, np.int32(0))


def num_programs(axis: Any) -> Any:
    """The number of blocks along an axis."""
    if _STANDING.get() is None and not isinstance(axis, str):
        return pl.num_programs(axis)
    standing, axis = _find(axis)
    return dict(zip(standing.grid.axes, standing.grid.shape)).get(axis, 1)


def is_first(axis: str) -> jax.Array:
    """Whether this is the first step that runs along the axis."""
    return _step(axis, 1, True)


def is_last(axis: str) -> jax.Array:
    """Whether this is the last step that runs along the axis."""
    return _step(axis, 2, True)


def size(axis: str) -> int:
    """The array's size along an axis."""
    standing, axis = _find(axis)
    return standing.grid.sizes[axis]


def index(axis: str) -> jax.Array:
    """This block's positions in the array: 1-D int32, absent past the end. A scalar where the block is None."""
    standing, axis = _find(axis)
    block = standing.grid.block.get(axis, size(axis))
    if block is None:
        return program_id(axis)
    positions = lax.iota(np.int32, block) + program_id(axis) * block
    return absent_unless_p.bind(positions, positions < size(axis)) if standing.grid.is_ragged(axis) else positions


def _mix(x: jax.Array) -> jax.Array:
    """A bijection on uint32 in which each bit of the input flips each bit of the output half the time."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 15)


def random_bits(seed: Any, *positions: Any) -> jax.Array:
    """Random uint32s that depend on the arguments alone, which are integers and broadcast. Not for cryptography."""
    state = jnp.uint32(0x9E3779B9)
    for x in (seed, *positions):
        x = np.uint32(x % 2**32) if isinstance(x, int) else x
        if not is_int(jnp.result_type(x)):
            raise RefTypeError(
                f"`random_bits` takes integers, and one of these is {jnp.result_type(x)}.",
                calling_line(),
                "Pass a seed, and positions such as `sp.index(axis)`.",
            )
        state = _mix(_mix(jnp.asarray(x).astype(np.uint32) + state) ^ state)
    return state


def _access(kind: str, ref: Any, index: Any, value: Any = None, mask: Any = None, other: Any = None) -> Any:
    if isinstance(ref, Ref):
        return ref._view(... if index is None else index, getattr(value, "shape", None))._access(
            kind, value, mask, other
        )
    if not hasattr(ref, "transforms") and not isinstance(ref, jax.Ref):
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        raise store_to_value(ref, frames, calling_line())
    raw, layers = (ref.ref, ref.transforms) if hasattr(ref, "transforms") else (ref, ())
    # JAX's own `.at[]` refuses a static window that hangs over the end, whatever the mask.
    last = index_layer("the ref", ref.shape, ... if index is None else index, getattr(value, "shape", None))
    return access(kind, None, raw, [*layers, last] if last else layers, (last or ref).shape, value, mask, other)


def load(ref: Any, index: Any = None, *, mask: Any = None, other: Any = None) -> jax.Array:
    """`ref.at[index].load(...)`, for typed and raw refs alike."""
    return _access("load", ref, index, None, mask, other)


def _writer(kind: str, name: str) -> Callable[..., Any]:
    def write(ref: Any, *index_and_value: Any, mask: Any = None) -> Any:
        if len(index_and_value) not in (1, 2):
            raise RefTypeError(
                f"`{name}` takes a ref, an optional index and a value.",
                calling_line(),
                f"Write `{name}(ref, value)` or `{name}(ref, index, value)`.",
            )
        *index, value = index_and_value
        return _access(kind, ref, index[0] if index else None, value, mask)

    write.__name__ = write.__qualname__ = name
    write.__doc__ = (
        f"`{name}(ref, value)` or `{name}(ref, index, value)`: the method of that name, for typed and raw refs alike."
    )
    return write


store, swap = _writer("store", "store"), _writer("swap", "swap")
atomic_add, atomic_max, atomic_min = (
    _writer("sum", "atomic_add"),
    _writer("max", "atomic_max"),
    _writer("min", "atomic_min"),
)
atomic_and, atomic_or, atomic_xor = (
    _writer("and", "atomic_and"),
    _writer("or", "atomic_or"),
    _writer("xor", "atomic_xor"),
)
