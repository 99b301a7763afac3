"""Reductions and running reductions of 32-bit lanes, from elementwise ops and a target's own sum, max and min."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends.supplied.moves import Array, cast, pad, part, positions, power_of_two, reinterpret, resized
from safepallas.ir.numerics import identity, is_float

SIGN = np.int32(-(2**31))
_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "logsumexp": lambda x, y: lax.max(x, y) + lax.log1p(lax.exp(jnp.where(x == y, 0, -lax.abs(x - y)))),
}


def as_signed(function: Callable[..., Array], kind: str, *operands: Array) -> Array:
    """Applies a function of int32 to uint32 lanes. Inverting the top bit carries one order over to the other."""
    if operands[0].dtype != np.uint32:
        return function(*operands)
    reorder = (lambda x: x ^ SIGN) if kind in ("max", "min") else (lambda x: x)
    return reinterpret(reorder(function(*(reorder(reinterpret(x, np.int32)) for x in operands))), np.uint32)


def _halving(kind: str, x: Array, axis: int) -> Array:
    size = power_of_two(x.shape[axis])
    x = pad(x, axis, 0, size - x.shape[axis], identity(kind, x.dtype).value)
    while size := size // 2:
        x = _COMBINE[kind](part(x, axis, 0, size), part(x, axis, size, size))
    return x


def reduce(kind: str, x: Array, axes: Sequence[int]) -> Array:
    shape = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
    if kind not in ("sum", "max", "min"):
        for axis in axes:
            x = _halving(kind, x, axis)
        return lax.reshape(x, shape)
    if not shape:  # Mosaic's own way to a scalar goes through `jnp.sum`, which gives int64 in x64 mode
        return lax.reshape(reduce(kind, lax.expand_dims(x, [0]), [axis + 1 for axis in axes]), ())
    return as_signed(lambda x: getattr(lax, "reduce_" + kind)(x, tuple(axes)), kind, x)


def reduce_keeping(kind: str, x: Array, axis: int) -> Array:
    """Reduces the axis to size 1."""
    if x.ndim == 1:
        return reduce(kind, lax.expand_dims(x, [0]), [1])
    return lax.reshape(reduce(kind, x, [axis]), resized(x.shape, axis, 1))


def cumulate(kind: str, x: Array, axis: int, reverse: bool) -> Array:
    """After the step at distance `d`, each lane has combined the `2 * d` lanes that end with it."""

    def doubling(x: Array) -> Array:
        for bit in range((x.shape[axis] - 1).bit_length()):
            shift = -(1 << bit) if reverse else 1 << bit
            x = _COMBINE[kind](x, pad(x, axis, shift, -shift, identity(kind, x.dtype).value))
        return x

    return as_signed(doubling, kind, x)


def first_true(hit: Array, axis: int) -> Array:
    """The position of the first true lane, with the axis kept at size 1."""
    return reduce_keeping("min", positions(hit.shape, axis) + cast(~hit, np.int32) * hit.shape[axis], axis)


def arg_reduce(kind: str, x: Array, axis: int) -> Array:
    """The first extreme lane, or the first NaN. Masking relies on ties going to the first."""
    hit = x == reduce_keeping(kind, x, axis)
    if is_float(x.dtype):  # the extreme is then NaN, and equals nothing
        hit |= ~(x == x)
    return lax.reshape(first_true(hit, axis), resized(x.shape, axis))
