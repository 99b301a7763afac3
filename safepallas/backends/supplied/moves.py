"""Moves lanes with nothing but unit-stride slices, concatenation, reshapes and selects."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.ir.numerics import is_float

Array = Any


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def wide(dtype: Any) -> np.dtype:
    """The dtype of at least 32 bits that holds every value of this one, in the same order."""
    if np.dtype(dtype).itemsize >= 4:
        return np.dtype(dtype)
    return np.dtype(np.float32 if is_float(dtype) else np.int32)


def cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def widen(x: Array) -> Array:
    return cast(x, wide(x.dtype))


def widened(function: Callable[..., Array], x: Array, *args: Any) -> Array:
    """Applies a function that keeps the dtype to 32-bit lanes, the only ones that every target can shuffle."""
    return cast(function(widen(x), *args), x.dtype)


def reinterpret(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def resized(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def positions(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, shape, axis)


def part(x: Array, axis: int, start: int, size: int) -> Array:
    return x if size == x.shape[axis] else lax.slice_in_dim(x, start, start + size, axis=axis)


def spread(x: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts the dimensions of size 1."""
    return lax.broadcast_in_dim(x, shape, tuple(range(x.ndim)))


def pad(x: Array, axis: int, low: int, high: int, fill: Any = 0) -> Array:
    """Adds lanes at each end, or removes them where the count is negative."""
    filler = lambda size: [lax.full(resized(x.shape, axis, size), fill, x.dtype)] if size > 0 else []
    kept = x.shape[axis] + min(low, 0) + min(high, 0)
    if kept <= 0:
        return filler(x.shape[axis] + low + high)[0]
    return lax.concatenate([*filler(low), part(x, axis, max(-low, 0), kept), *filler(high)], axis)


def roll(x: Array, axis: int, shift: int) -> Array:
    size = x.shape[axis]
    shift %= size
    return lax.concatenate([part(x, axis, size - shift, shift), part(x, axis, 0, size - shift)], axis) if shift else x


def _along_rows(function: Callable[[Array, int], Array], x: Array, axis: int) -> Array:
    """Applies a function that splits an axis, first turning the last one into rows: those are cheaper to split."""
    if axis < x.ndim - 1 or x.ndim == 1:
        return function(x, axis)
    return jnp.swapaxes(function(jnp.swapaxes(x, -1, -2), axis - 1), -1, -2)


def strided(x: Array, axis: int, start: int, size: int, stride: int) -> Array:
    """`size` lanes from `start`, `stride` apart. Those outside `x` are zero."""
    stride = stride if size > 1 else 1
    x = pad(x, axis, -start, start + size * stride - x.shape[axis])

    def first_of_each(x: Array, axis: int) -> Array:
        groups = lax.reshape(x, resized(x.shape, axis, size, stride))
        return lax.reshape(part(groups, axis + 1, 0, 1), resized(x.shape, axis, size))

    return x if stride == 1 else _along_rows(first_of_each, x, axis)


def dilate(x: Array, axis: int, stride: int, fill: Any = 0) -> Array:
    """Sets the lanes `stride` apart, with `fill` between them."""
    size = x.shape[axis]
    if stride == 1 or size == 1:
        return x

    def spaced(x: Array, axis: int) -> Array:
        groups = pad(lax.reshape(x, resized(x.shape, axis, size, 1)), axis + 1, 0, stride - 1, fill)
        return lax.reshape(groups, resized(x.shape, axis, size * stride))

    return part(_along_rows(spaced, x, axis), axis, 0, (size - 1) * stride + 1)


def exchange(x: Array, axis: int, distance: int) -> Array:
    """Gives lane `i` the value of lane `i ^ distance`. The distance and the axis's size are powers of two."""
    if 2 * distance == x.shape[axis]:
        return roll(x, axis, distance)
    upper = (positions(x.shape, axis) & distance) != 0
    return lax.select(upper, roll(x, axis, distance), roll(x, axis, -distance))


def flip(x: Array, axis: int) -> Array:
    size = x.shape[axis]
    if size <= 8:
        return lax.concatenate([part(x, axis, lane, 1) for lane in reversed(range(size))], axis)
    x = pad(x, axis, power_of_two(size) - size, 0)
    for bit in range((size - 1).bit_length()):  # reversing inverts every bit of a lane's position
        x = exchange(x, axis, 1 << bit)
    return part(x, axis, 0, size)
