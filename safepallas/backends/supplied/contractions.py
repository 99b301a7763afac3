"""Any `dot_general` as a matrix product, and integer products on hardware that multiplies only floats."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends.supplied.moves import Array, cast, part, reinterpret, widen

Product = Callable[[Array, Array, Any], Array]
"""Takes two operands and dimension numbers."""

_EXACT_TERMS = 256
"""This many products of two bytes sum to less than 2**24, which float32 holds exactly."""


def as_matrices(product: Product, x: Array, y: Array, numbers: Any) -> Array:
    """Calls `product` on operands with one contracted and one free dimension, after at most one batch dimension."""
    contracted, batch = numbers
    operands, summed, kept = [], [], []
    for side, z in enumerate((x, y)):
        free = [dim for dim in range(z.ndim) if dim not in (*contracted[side], *batch[side])]
        size = lambda dims, z=z: math.prod(z.shape[dim] for dim in dims)
        lead, groups = [batch[side]] if batch[side] else [], [free, contracted[side]]
        if contracted[side] and free and contracted[side][0] < free[0]:  # a product can read either order
            groups.reverse()
        summed.append((len(lead) + (groups[0] is free),))
        kept += [z.shape[dim] for dim in free]
        moved = lax.transpose(z, [dim for group in (*lead, *groups) for dim in group])
        operands.append(lax.reshape(moved, [size(group) for group in (*lead, *groups)]))
    result = product(*operands, (tuple(summed), ((0,), (0,)) if batch[0] else ((), ())))  # type: ignore[call-arg]
    return lax.reshape(result, [*(x.shape[dim] for dim in batch[0]), *kept])


def _bytes(x: Array) -> list[Array]:
    """The digits of `x` in base 256, lowest first, as floats. The highest has the sign."""
    count, value = x.dtype.itemsize, reinterpret(widen(x), np.int32)
    digits = [(value >> 8 * place) & 255 for place in range(count - 1)] + [value >> 8 * (count - 1)]
    return [cast(digit, np.float32) for digit in digits]


def integer_product(x: Array, y: Array, numbers: Any) -> Array:
    """The product modulo 2**32, as int32. A byte is exact even where the multiplier rounds its inputs to bfloat16."""
    (left,), (right,) = numbers[0]
    xs, ys, terms = _bytes(x), _bytes(y), []
    for start in range(0, x.shape[left], _EXACT_TERMS):
        size = min(_EXACT_TERMS, x.shape[left] - start)
        for i, a in enumerate(xs):
            for j, b in enumerate(ys[: 4 - i]):
                partial = lax.dot_general(part(a, left, start, size), part(b, right, start, size), numbers)
                terms.append(cast(partial, jnp.int32) << 8 * (i + j))
    return sum(terms[1:], terms[0])
