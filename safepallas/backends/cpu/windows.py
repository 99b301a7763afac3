"""Reads and writes windows of arrays, including those that hang over an end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas import _jax
from safepallas.backends.emitter import Array
from safepallas.ir import numerics
from safepallas.ir.program import INT, Shape

Margin = tuple[int, int]
"""A number of lanes before a dimension, and a number after it."""
FLUSH = (0, 0)


class Extent(NamedTuple):
    """A window along one dimension. Without a `size` it is one position, or for an array of starts a gather."""

    start: Any
    size: int | None
    stride: int = 1
    margin: Margin = FLUSH
    """How far it may hang over."""

    @property
    def width(self) -> int:
        return 1 if self.size is None else self.size


def hostile(shape: Shape, dtype: Any) -> Array:
    """What padding and unwritten memory hold: values that no reduction or comparison can absorb by luck."""
    if _jax.is_key(dtype):
        return jnp.zeros(shape, dtype)
    if numerics.is_float(dtype):
        return jnp.full(shape, jnp.nan, dtype)
    odd = sum((lax.broadcasted_iota(INT, shape, dim) for dim in range(len(shape))), jnp.zeros(shape, INT)) & 1 == 1
    return jnp.where(odd, *(numerics.identity(kind, dtype).value for kind in ("max", "min")))


def padded(x: Array, margins: Sequence[Margin]) -> Array:
    if not np.any(margins):
        return x
    config = [(*margin, 0) for margin in margins]
    if numerics.is_float(x.dtype):
        return lax.pad(x, hostile((), x.dtype), config)
    inside = lax.pad(jnp.ones(x.shape, bool), np.False_, config)
    return lax.select(inside, lax.pad(x, np.zeros((), x.dtype), config), hostile(inside.shape, x.dtype))


def window(x: Array, starts: Sequence[Any], sizes: Sequence[int]) -> Array:
    if tuple(sizes) == x.shape:
        return x
    return lax.dynamic_slice(x, [jnp.asarray(start, INT) for start in starts], sizes, allow_negative_indices=False)


def with_window(x: Array, starts: Sequence[Any], value: Array) -> Array:
    if value.shape == x.shape:
        return value
    return lax.dynamic_update_slice(
        x, value, [jnp.asarray(start, INT) for start in starts], allow_negative_indices=False
    )


class _Window:
    """Lanes that tracing knows to be outside are cropped. The rest is pulled inside, and its lanes are shifted back.

    The shift has a branch of its own, so a window that turns out to be inside is only a slice.
    """

    def __init__(self, shape: Shape, extents: Sequence[Extent]) -> None:
        cropped = list(map(self._cropped, shape, extents))
        self.crops, extents = [crop for crop, _ in cropped], [extent for _, extent in cropped]
        self.sizes = [extent.width for extent in extents]
        self.taken = [min(size, n) for size, n in zip(self.sizes, shape)]
        self.margins = [extent.margin for extent in extents]
        self.starts = [extent.start for extent in extents]
        self.shifts: list[Any] = [0] * len(shape)
        """Where the window starts in what is taken, once that has its margins."""
        self.inside: Any = True
        for dim, (start, _, _, margin) in enumerate(extents):
            if any(margin):
                self.starts[dim] = lax.clamp(np.int32(0), start, np.int32(shape[dim] - self.taken[dim]))
                self.shifts[dim] = start - self.starts[dim] + margin[0]
                self.inside &= start == self.starts[dim]

    @staticmethod
    def _cropped(n: int, extent: Extent) -> tuple[Margin, Extent]:
        if isinstance(extent.start, jax.Array) or not any(extent.margin):
            return FLUSH, extent
        start, size = int(extent.start), extent.width
        before = min(max(-start, 0), size)
        after = min(max(start + size - n, 0), size - before)
        return (before, after), Extent(start + before, size - before - after)

    def _either(self, plain: Any, shifted: Any) -> Array:
        if self.inside is True:
            return plain()
        return lax.cond(self.inside, plain, shifted) if self.taken == self.sizes else shifted()

    def read(self, x: Array) -> Array:
        plain = lambda: window(x, self.starts, self.taken)
        shifted = lambda: window(padded(plain(), self.margins), self.shifts, self.sizes)
        return padded(self._either(plain, shifted), self.crops)

    def write(self, x: Array, value: Array) -> Array:
        value = window(value, [before for before, _ in self.crops], self.sizes)

        def shifted() -> Array:
            old = padded(window(x, self.starts, self.taken), self.margins)
            return window(with_window(old, self.shifts, value), [before for before, _ in self.margins], self.taken)

        return with_window(x, self.starts, self._either(lambda: value, shifted))


def read(x: Array, extents: Sequence[Extent]) -> Array:
    """The window, with a dimension for each extent. Its lanes outside `x` may hold anything."""
    return _Window(x.shape, extents).read(x)


def write(x: Array, extents: Sequence[Extent], value: Array) -> Array:
    """`x` with `value` in the window. Lanes outside `x` are dropped."""
    return _Window(x.shape, extents).write(x, jnp.reshape(value, [extent.width for extent in extents]))
