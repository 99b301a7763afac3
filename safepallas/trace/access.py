"""Traces an access that the body makes through safepallas: checks its index and value, and binds the primitive."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from safepallas.errors import OutOfBoundsError, RefTypeError, ShapeError
from safepallas.ir.numerics import is_float, is_int
from safepallas.ir.program import BOOL, Buffer, Shape
from safepallas.ir.source import calling_line
from safepallas.trace.primitives import access_p


class Layer(NamedTuple):
    """One `[...]` applied to a ref: an int, int array or `pl.Slice` for each dimension."""

    indices: tuple[Any, ...]
    shape: Shape
    """The shape that the user sees."""
    plain_shape: Shape
    """The same without the dimensions that `None` added."""
    flips: tuple[int, ...] = ()
    """The dimensions of `plain_shape` that a negative step reverses. Their windows run forwards."""


def _window(name: str, index: slice, size: int, wanted: int | None) -> pl.Slice:
    """A slice is clipped, as in NumPy, unless the value stored to it is as long as the unclipped window."""
    if isinstance(index.step, int) and not index.step:
        raise RefTypeError(f"a slice of `{name}` has a step of 0.", calling_line(), "Give another step.")
    try:
        start, stop, step = index.indices(size)
    except TypeError:
        raise RefTypeError(
            f"a slice of `{name}` has traced bounds.", calling_line(), "Write `sp.ds(start, size)`, with a static size."
        ) from None
    if step < 0:
        positions = range(start, stop, step)[::-1]
        return pl.Slice(positions[0] if positions else 0, len(positions), -step)
    if index.stop is not None and index.stop > size:
        start = index.start if index.start is not None and index.start > size else start
        stop = index.stop if len(range(start, index.stop, step)) == wanted or start >= size > 0 else stop
    return pl.Slice(start, len(range(start, stop, step)), step)


def _one_index(name: str, index: Any, size: int) -> Any:
    if isinstance(index, pl.Slice):
        sized = index.is_dynamic_size or index.size >= 0
        if jnp.ndim(index.start) or not is_int(jnp.result_type(index.start)) or not sized or index.stride < 1:
            raise RefTypeError(
                f"this window of `{name}` starts at {jax.typeof(index.start).str_short()}, "
                f"and has size {index.size} and stride {index.stride}.",
                calling_line(),
                "`sp.ds` takes one integer, a size that is not negative, and a positive stride.",
            )
        return index
    index = list(index) if isinstance(index, range) else index
    if not isinstance(index, jax.Array | np.ndarray | np.generic | int | list) or not is_int(
        jnp.result_type(np.asarray(index) if isinstance(index, list) else index)
    ):
        raise RefTypeError(
            f"`{name}` cannot be indexed by {getattr(index, 'dtype', type(index).__name__)}.",
            calling_line(),
            "An index is an int, a slice, `sp.ds` or an int array. To choose lanes by a condition, pass mask=.",
        )
    # Only an eager run has `jit` disabled here. Its arrays stand for traced values.
    if isinstance(index, jax.Array if jax.config.jax_disable_jit else jax.core.Tracer):
        return index
    index = np.asarray(index)
    if (abs(index.astype(float)) >= 2**31).any():
        raise OutOfBoundsError(
            f"this index is outside `{name}`.", calling_line(), f"It is {index.max()}, and `{name}` has {size}."
        )
    index = np.where((-size <= index) & (index < 0), index + size, index).astype(np.int32)
    return index if index.shape else int(index)


def index_layer(name: str, shape: Shape, index: Any, value_shape: Shape | None = None) -> Layer | None:
    """Reads an index as NumPy would. None if it takes everything as it is."""
    given = list(index) if isinstance(index, tuple) else [index]
    used = sum(item is not None and item is not ... for item in given)
    dots = [place for place, item in enumerate(given) if item is ...] or [len(given)]
    if used > len(shape) or len(dots) > 1:
        raise ShapeError(
            f"`{name}` is given {used} indices, and has {len(shape)} dimensions.",
            calling_line(),
            f"Its shape is {shape}: an axis whose block is None is dropped.",
        )
    given[dots[0] : dots[0] + 1] = [slice(None)] * (len(shape) - used)
    if all(isinstance(item, slice) and item == slice(None) for item in given):
        return None
    real = [item for item in given if item is not None]
    windows = [dim for dim, item in enumerate(real) if isinstance(item, slice | pl.Slice)]
    wanted = dict(zip(windows[::-1], (value_shape or ())[::-1]))
    indices = [
        _window(name, item, size, wanted.get(dim)) if isinstance(item, slice) else _one_index(name, item, size)
        for dim, (item, size) in enumerate(zip(real, shape))
    ]
    if any(isinstance(item, pl.Slice) and item.is_dynamic_size for item in indices):
        raise RefTypeError(
            f"a window of `{name}` has a traced size.",
            calling_line(),
            "Use the largest size, and pass mask= to say which lanes count.",
        )

    def result_shape(items: Sequence[Any]) -> Shape:
        sizes = [operator.index(item.size) if isinstance(item, pl.Slice) else 1 for item in indices]
        stand_ins = (
            None if i is None else slice(None) if isinstance(i, pl.Slice) else np.broadcast_to(0, jnp.shape(i))
            for i in items
        )
        try:
            return np.empty(sizes, [])[tuple(stand_ins)].shape
        except IndexError:
            raise ShapeError(
                f"the index arrays for `{name}` do not broadcast together.",
                calling_line(),
                "Give them shapes that do, as in `rows[:, None], columns`.",
            ) from None

    remaining, plain = iter(indices), result_shape(indices)
    first, gathered = arrays_at(indices), len(plain) - len(windows)
    backwards = (n for n, dim in enumerate(windows) if isinstance(real[dim], slice) and (real[dim].step or 1) < 0)
    return Layer(
        tuple(indices),
        result_shape([None if item is None else next(remaining) for item in given]),
        plain,
        tuple(n + gathered * (n >= first) for n in backwards),
    )


def arrays_at(indices: Sequence[Any]) -> int:
    """How many windows NumPy puts before the dimensions of the index arrays."""
    arrays = [place for place, index in enumerate(indices) if not isinstance(index, pl.Slice)]
    return arrays[0] if arrays and arrays[-1] - arrays[0] == len(arrays) - 1 else 0


def _new_dims(layer: Layer) -> list[int]:
    """The dimensions that the user sees, less those that `None` added."""
    dims, wanted = [], list(layer.plain_shape)
    for dim, size in enumerate(layer.shape):
        if wanted and size == wanted[0]:
            dims.append(dim)
            wanted.pop(0)
    return dims


def positions_of(layers: Sequence[Layer], rank: int) -> list[tuple[Any, tuple[int, ...]]]:
    """For each dimension of the buffer, the positions that a view takes, and its dimensions that they run along."""
    windows: dict[int, tuple[Any, int]] = dict.fromkeys(range(rank), (0, 1))
    picks: dict[int, Any] = {}
    for layer in layers:
        for (dim, (start, stride)), index in zip(list(windows.items()), layer.indices):
            if isinstance(index, pl.Slice):
                windows[dim] = start + index.start * stride, stride * index.stride
            else:
                picks[dim] = jnp.asarray(start + index * stride)
                del windows[dim]
    last, seen = layers[-1], _new_dims(layers[-1])
    first = arrays_at(last.indices)
    gathered = seen[first : first + len(seen) - len(windows)]
    found = {dim: (x, tuple(gathered[len(gathered) - x.ndim :])) for dim, x in picks.items()}
    for (dim, (start, stride)), along in zip(windows.items(), (d for d in seen if d not in gathered)):
        steps = jnp.arange(last.shape[along], dtype=np.int32)
        steps = last.shape[along] - 1 - steps if seen.index(along) in last.flips else steps
        found[dim] = start + steps * stride, (along,)
    return [found[dim] for dim in range(rank)]


def storable(name: str, value: Any, dtype: np.dtype) -> Any:
    """The value as the ref's dtype. Floats are cast to floats, and Python numbers to whatever holds them."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex) or isinstance(value, jax.Ref):
        remedy = "Load it first, with `[...]`." if hasattr(value, "at") else "Store an array or a number."
        raise RefTypeError(f"only a value can be stored to `{name}`, and this is {value!r}.", calling_line(), remedy)
    own = jax.typeof(value) if not isinstance(value, int) or isinstance(value, bool) else jax.typeof(0)
    number = isinstance(value, int | float)
    exact = (
        isinstance(value, int | float)
        and not is_float(dtype)
        and np.isfinite(float(value))
        and float(np.array(value).astype(dtype)) == value
    )
    weak = own.weak_type and not number and is_int(own.dtype) and dtype != BOOL
    same_kind = is_float(dtype) and (number or (is_float(own.dtype) and (own.dtype.kind != "c" or dtype.kind == "c")))
    if not (exact or weak or same_kind or (own.dtype == dtype and not number)):
        remedy = f"Stores cast between floats only. Write `.astype({name}.dtype)`, or change the ref's dtype."
        raise RefTypeError(
            f"`{name}` holds {dtype}, and this value is {value if number else own.dtype}.", calling_line(), remedy
        )
    return jnp.asarray(np.array(value).astype(dtype) if number else value).astype(dtype)


def _fitted(name: str, what: str, x: Any, shape: Shape) -> Any:
    extra = jnp.ndim(x) - len(shape)
    x = x.reshape(x.shape[extra:]) if extra > 0 and set(x.shape[:extra]) == {1} else x
    if jnp.ndim(x) > len(shape) or any(own not in (1, size) for own, size in zip(jnp.shape(x)[::-1], shape[::-1])):
        raise ShapeError(
            f"this {what} has shape {jnp.shape(x)}, and its place in `{name}` has {shape}.",
            calling_line(),
            "Make the shapes equal, or such that it broadcasts.",
        )
    return jnp.broadcast_to(x, shape)


def access(
    kind: str, buffer: Buffer | None, raw: Any, layers: Sequence[Any], shape: Shape, value: Any, mask: Any, other: Any
) -> Any:
    """Accesses a typed kernel's `buffer`, or else a `raw` ref. `kind` is "load", "store", "swap" or an atomic's."""
    name, dtype = (buffer.name, buffer.dtype) if buffer else ("the ref", raw.dtype)
    if mask is not None and jnp.result_type(mask) != BOOL:
        raise RefTypeError(
            f"a mask for `{name}` must be bool, and this one is {jnp.result_type(mask)}.",
            calling_line(),
            "Compare it: `mask != 0`.",
        )
    if (kind in ("and", "or", "xor") and is_float(dtype)) or (kind == "sum" and dtype == BOOL):
        raise RefTypeError(
            f"this atomic is not defined for `{name}`, which holds {dtype}.", calling_line(), "Use an integer ref."
        )
    value, other = (
        None if x is None and (which or kind == "load") else storable(name, x, dtype)
        for which, x in enumerate((value, other))
    )
    last = layers[-1] if layers and isinstance(layers[-1], Layer) else Layer((), shape, shape)
    plain, turned = last.plain_shape, lambda x: lax.rev(x, last.flips) if last.flips else x
    operands = (
        None if x is None else turned(_fitted(name, what, x, shape).reshape(plain))
        for what, x in (("value", value), ("mask", mask), ("`other`", other))
    )
    leaves, tree = jax.tree.flatten(
        (raw, [layer.indices if isinstance(layer, Layer) else layer for layer in layers], *operands)
    )
    result = (plain, dtype) if kind in ("load", "swap") else None
    outputs = access_p.bind(*leaves, kind=kind, buffer=buffer, tree=tree, result=result)
    return turned(outputs[0]).reshape(shape) if outputs else None
