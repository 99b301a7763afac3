"""A stable bitonic sort of 32-bit lanes, and `top_k`."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends.supplied.moves import Array, exchange, pad, part, positions, power_of_two, reinterpret
from safepallas.backends.supplied.reductions import SIGN, first_true, reduce_keeping
from safepallas.ir.numerics import is_float

_LAST = np.int32(2**31 - 1)
_FEW = 8
"""Up to this `k`, taking the maximum `k` times is less work than sorting."""


def total_order(x: Array) -> Array:
    """An int32 key that orders lanes as IEEE 754's total order does: -NaN, -inf, -0, 0, inf, NaN."""
    bits = reinterpret(x, np.int32)
    if is_float(x.dtype):
        return bits ^ ((bits >> 31) & _LAST)
    return bits ^ SIGN if x.dtype == np.uint32 else bits


def _sort_key(x: Array) -> Array:
    """`lax.sort` takes the two zeros to be equal, and puts every NaN last."""
    return jnp.where(x == x, jnp.where(x == 0, 0, total_order(x)), _LAST) if is_float(x.dtype) else total_order(x)


def _network(keys: Sequence[Array], carried: Sequence[Array], axis: int) -> list[Array]:
    """Sorts by the keys. Returns each lane's old position, followed by the carried arrays."""
    size = keys[0].shape[axis]
    width = power_of_two(size)
    arrays = [pad(key, axis, 0, width - size, _LAST) for key in keys]
    lanes = positions(arrays[0].shape, axis)
    arrays += [lanes, *(pad(x, axis, 0, width - size) for x in carried)]  # position breaks ties, so filler stays last

    def compare(level: Array, bit: int, arrays: list[Array]) -> list[Array]:
        others = [exchange(x, axis, 1 << bit) for x in arrays]
        less = others[len(keys)] < arrays[len(keys)]
        for number in reversed(range(len(keys))):
            less = (others[number] < arrays[number]) | ((others[number] == arrays[number]) & less)
        wants_greater = (((lanes >> level) ^ (lanes >> bit)) & 1) != 0
        return [lax.select(less ^ wants_greater, other, x) for other, x in zip(others, arrays)]

    def merge(level: Array, arrays: list[Array]) -> list[Array]:
        for bit in reversed(range(width.bit_length() - 1)):
            arrays = lax.cond(bit < level, partial(compare, level, bit), lambda arrays: arrays, arrays)
        return arrays

    # With the levels in a loop, the code has one step for each distance. Unrolled, it is far slower to compile.
    arrays = lax.fori_loop(np.int32(1), np.int32(width.bit_length()), merge, arrays)
    return [part(x, axis, 0, size) for x in arrays[len(keys) :]]


def sort(operands: Sequence[Array], axis: int, keys: int) -> list[Array]:
    return _network([_sort_key(x) for x in operands[:keys]], operands, axis)[1:]


def top_k(x: Array, k: int, axis: int) -> list[Array]:
    key = total_order(x)
    if k > _FEW:
        indices, values = _network([~key], [x], axis)
        return [part(values, axis, 0, k), part(indices, axis, 0, k)]
    lanes, free = positions(x.shape, axis), lax.full(x.shape, True)
    found = []
    for _ in range(k):
        index = first_true(free & (key == reduce_keeping("max", jnp.where(free, key, SIGN), axis)), axis)
        bits = reduce_keeping("sum", jnp.where(lanes == index, reinterpret(x, np.int32), 0), axis)
        found.append((reinterpret(bits, x.dtype), index))
        free &= lanes != index
    return [lax.concatenate(parts, axis) for parts in zip(*found)]
