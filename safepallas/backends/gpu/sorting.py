"""A stable bitonic sort, as two loops over buffers, so that its code does not grow with the length."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from safepallas.backends.supplied.indexing import register
from safepallas.backends.supplied.moves import wide
from safepallas.ir.builder import Builder
from safepallas.ir.numerics import identity, is_float
from safepallas.ir.program import Atom, Shape, View, const


def reinterpret(b: Builder, x: Atom, dtype: Any) -> Atom:
    return x if x.dtype == dtype else b.emit("bitcast_convert_type", [x], x.shape, np.dtype(dtype))


def total_order(b: Builder, x: Atom) -> Atom:
    """An integer key that orders floats as IEEE 754's total order does: -NaN, -inf, -0, 0, inf, NaN."""
    x = b.convert(x, wide(x.dtype))
    if not is_float(x.dtype):
        return x
    bits = reinterpret(b, x, f"i{x.dtype.itemsize}")
    return b.select(b.less(bits, 0), b.apply("xor", bits, jnp.iinfo(bits.dtype).max), bits)


def sort_key(b: Builder, x: Atom) -> Atom:
    """`lax.sort` takes the two zeros to be equal, and puts every NaN last."""
    key = total_order(b, x)
    if not is_float(x.dtype):
        return key
    return b.select(b.equal(x, x), b.select(b.equal(x, 0), 0, key), jnp.iinfo(key.dtype).max)


def order(b: Builder, keys: Sequence[Atom], axis: int, shape: Shape) -> list[Atom]:
    """Where the first `shape` lanes of the sorted keys came from: a position along each dimension."""
    size = keys[0].shape[axis]
    levels = (size - 1).bit_length()
    padded = (*shape[:axis], 1 << levels, *shape[axis + 1 :])
    config = tuple((0, (1 << levels) - size if dim == axis else 0, 0) for dim in range(len(shape)))
    lane = b.iota(padded, axis)  # the last key: it makes the sort stable, and keeps the filler behind real lanes
    filled = [b.emit("pad", [key, identity("min", key.dtype)], padded, key.dtype, config=config) for key in keys]
    views = [View.of(register(b, padded, key.dtype, key)) for key in (*filled, lane)]

    def positions(along: Atom) -> list[Atom]:
        return [along if dim == axis else b.iota(along.shape, dim) for dim in range(len(shape))]

    def exchange(level: Atom, step: Atom) -> None:
        bit = b.sub(level, step)
        partner = positions(b.apply("xor", lane, b.apply("shift_left", const(1), bit)))
        pairs = [(x, b.emit("take", [x, *partner], padded, x.dtype)) for x in map(b.load, views)]
        smaller = b.less(pairs[-1][1], pairs[-1][0])
        for own, other in reversed(pairs[:-1]):
            smaller = b.select(b.equal(own, other), smaller, b.less(other, own))
        direction = b.apply("xor", *(b.apply("shift_right_logical", lane, by) for by in (b.add(level, 1), bit)))
        swap = b.equal(smaller, b.equal(b.apply("and", direction, 1), 0))
        for view, (own, other) in zip(views, pairs):
            b.store(view, b.select(swap, other, own))

    b.loop(const(levels), lambda level: b.loop(b.add(level, 1), lambda step: exchange(level, step)))
    return positions(b.slice(b.load(views[-1]), axis, 0, shape[axis]))
