"""Surrounds arrays with hostile values, so that every block can be sliced out whole."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.analysis.scalars import Scalars
from safepallas.backends.cpu.body import hostile
from safepallas.backends.emitter import Array
from safepallas.ir.numerics import is_float
from safepallas.ir.program import BlockDim, Operand

Margins = list[tuple[int, int]]
"""The padding before and after each dimension."""


def margins_of(operand: Operand, scalars: Scalars) -> Margins:
    def margin(block: BlockDim, size: int) -> tuple[int, int]:
        if block.aligned:
            return 0, (-size % block.size if size else block.size) if block.size else 0
        first, last = (index * block.unit + block.offset for index in scalars.range(block.index))
        return min(max(-first, 0), block.size - 1), min(max(last + block.size - size, 0), block.size - 1)

    return list(map(margin, operand.block, operand.shape))


def padded_shape(shape: Sequence[int], margins: Margins) -> tuple[int, ...]:
    return tuple(size + sum(margin) for size, margin in zip(shape, margins))


def padded(x: Array, margins: Margins) -> Array:
    if not np.any(margins):
        return x
    config = [(*margin, 0) for margin in margins]
    if is_float(x.dtype):
        return lax.pad(x, hostile((), x.dtype), config)
    inside = lax.pad(jnp.ones(x.shape, bool), np.False_, config)
    return lax.select(inside, lax.pad(x, np.zeros((), x.dtype), config), hostile(inside.shape, x.dtype))
