"""Loads and stores on chip.

Where Mosaic cannot index a dimension as asked, the access takes a wider part that it can, the cover, and finds its
lanes there in registers. That serves strides, windows that spill, and traced starts that may not be on a tile's edge.
Some of those lower as they stand, and fail only when they are compiled.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from safepallas.analysis.scalars import Scalars
from safepallas.backends.supplied import moves
from safepallas.backends.supplied.bits import bits
from safepallas.backends.supplied.moves import Array, cast, reinterpret, resized, round_up, widen
from safepallas.backends.supplied.reductions import reduce_keeping
from safepallas.backends.tpu.chips import LANES
from safepallas.backends.tpu.rewriting import extent, may_spill
from safepallas.ir.program import Atom, Span, View


def rotation_size(x: Array, axis: int) -> int:
    """What the size of an axis must be a multiple of, for Mosaic to rotate it."""
    return {x.ndim - 1: LANES, x.ndim - 2: 8}.get(axis, 1)


def _rotate(x: Array, axis: int, shift: Array, room: int) -> Array:
    """Rolls by a traced shift of either sign, after growing the axis to at least `room` lanes."""
    if x.ndim == 1:
        return lax.squeeze(_rotate(lax.expand_dims(x, [0]), 1, shift, room), [0])
    size = round_up(max(room, x.shape[axis]), rotation_size(x, axis))
    shift = lax.rem(lax.rem(shift, size) + size, size)
    return pltpu.roll(moves.pad(x, axis, 0, size - x.shape[axis]), shift, axis)


def extract(x: Array, axis: int, start: Array | int, size: int, stride: int = 1) -> Array:
    """A window of 32-bit lanes. Those outside `x` hold anything."""
    if isinstance(start, int):
        return moves.strided(x, axis, start, size, stride)
    if size == 1:  # summing bits, rather than numbers, keeps the sign of a zero
        chosen = jnp.where(moves.positions(x.shape, axis) == start, reinterpret(x, np.int32), 0)
        return reinterpret(reduce_keeping("sum", chosen, axis), x.dtype)
    return moves.strided(_rotate(x, axis, -start, size * stride), axis, 0, size, stride)


def _place(x: Array, axis: int, start: Array | int, stride: int, width: int) -> Array:
    """Undoes `extract`. The lanes that the window misses hold anything."""
    if x.shape[axis] == 1:
        return moves.spread(x, resized(x.shape, axis, width))
    x = moves.dilate(x, axis, stride)
    if isinstance(start, int):
        return moves.pad(x, axis, start, width - start - x.shape[axis])
    return moves.part(_rotate(x, axis, start, width), axis, 0, width)


class Reach(NamedTuple):
    """How an access gets at one dimension."""

    index: Any
    """The ref's index: a scalar or a `pl.ds`."""
    span: Span
    shift: Array | int | None = None
    """Where the span starts in the cover, or None if the index is the span itself."""


class Access:
    """One view of a ref. A buffer that is held as a value has no `tiles`, and is its own cover."""

    def __init__(
        self, view: View, tiles: Sequence[int] | None, scalars: Scalars, read: Callable[[Atom], Array]
    ) -> None:
        self.view, self.tiles, self.scalars, self.read = view, tiles, scalars, read
        self.reaches = [self._reach(dim) for dim in range(len(view.spans))]
        if tiles is not None and not view.shape:  # a scalar travels as a vector of one lane
            self.reaches[-2:] = [reach._replace(index=_as_window(reach.index)) for reach in self.reaches[-2:]]
        self.kept = [reach for reach in self.reaches if isinstance(reach.index, pl.Slice)]
        self.index = tuple(reach.index for reach in self.reaches)
        self.is_exact = all(reach.shift is None for reach in self.reaches)

    def _strides_natively(self, span: Span, length: int) -> bool:
        buffer, last = self.view.buffer, len(self.view.spans) - 1
        simple = last > 0 and bits(buffer.dtype) == 32 and buffer.shape[-1] == LANES and self.view.spans_all(last)
        return simple and self.scalars.range(span.start)[1] + (span.size or 1) * span.stride <= length

    def _reach(self, dim: int) -> Reach:
        span, buffer = self.view.spans[dim], self.view.buffer
        size, length, (low, high) = span.size or 1, buffer.shape[dim], self.scalars.range(span.start)
        span = span._replace(stride=span.stride if size > 1 else 1)
        start: Array = low if low == high else self.read(span.start)
        if self.tiles is None:
            return Reach(pl.ds(0, length), span, None if self.view.spans_all(dim) else start)
        tile = self.tiles[dim]
        slack = 0 if low == high else tile - math.gcd(self.scalars.divisor(span.start), tile)
        loose_rows = tile < LANES and bits(buffer.dtype) == 32 and (size == 1 or buffer.shape[-1] <= LANES)
        placed = (not slack or loose_rows) and not may_spill(self.scalars, span, length)
        if placed and (span.stride == 1 or self._strides_natively(span, length)):
            start = start if slack or low == high or tile == 1 else pl.multiple_of(start, tile)
            return Reach(start if span.size is None else pl.ds(start, size, span.stride), span)
        if low == high:
            first = min(max(low, 0), length - 1)
            return Reach(pl.ds(first, max(1, min(low + extent(span), length) - first)), span, low - first)
        width = round_up(extent(span) + slack, tile)
        if width >= length or length % tile:
            return Reach(pl.ds(0, length), span, start)
        corner = pl.multiple_of(lax.clamp(0, start & -tile, length - width), tile)
        return Reach(pl.ds(corner, width), span, start - corner)

    def load(self, cover: Array) -> Array:
        if self.is_exact and cover.shape == self.view.shape:
            return cover
        x = widen(cover)
        for axis, (_, span, shift) in enumerate(self.kept):
            if shift is not None:
                x = extract(x, axis, shift, span.size or 1, span.stride)
        return cast(lax.reshape(x, self.view.shape), cover.dtype)

    def placed(self, x: Array) -> Array:
        """Lanes of the view, moved to their places in the cover."""
        shape = tuple(reach.span.size or 1 for reach in self.kept)
        if self.is_exact and x.shape == shape:
            return x
        moved = lax.reshape(widen(x), shape) if x.shape else lax.broadcast(widen(x), shape)
        for axis, (index, span, shift) in enumerate(self.kept):
            if shift is not None:
                moved = _place(moved, axis, shift, span.stride, index.size)
        return cast(moved, x.dtype)

    def chosen(self, mask: Array | None) -> Array | None:
        """The lanes of the cover that a store changes, or None for all."""
        shape, chosen = tuple(reach.index.size for reach in self.kept), None if mask is None else self.placed(mask)
        for axis, (_, span, shift) in enumerate(self.kept):
            if shift is not None:
                lane = moves.positions(shape, axis) - shift
                inside = lane == 0 if extent(span) == 1 else (lane >= 0) & (lane < extent(span))
                if span.stride > 1:
                    inside &= lax.rem(lane, span.stride) == 0
                chosen = inside if chosen is None else chosen & inside
        return chosen

    @property
    def takes_mask(self) -> bool:
        """Whether Mosaic can mask the store itself."""
        return bits(self.view.buffer.dtype) == 32 and all(reach.index.stride == 1 for reach in self.kept)


def _as_window(index: Any) -> Any:
    return index if isinstance(index, pl.Slice) else pl.ds(index, 1)
