"""The facts about an H100 that the lowering relies on."""

from typing import Any

import jax.numpy as jnp
import numpy as np

THREADS = 128
"""A program is one warpgroup."""
WARP = 32
SHARED_BYTES = 232_448
SHARED_ALIGNMENT = 1024
"""Mosaic GPU rounds every allocation in shared memory up to this."""
VECTOR_BYTES = 16
"""The widest access by one thread, and the unit of TMA's strides and of swizzling."""
TMA_BOX = 256
"""The most elements that one TMA copy moves along a dimension."""


def cdiv(size: int, unit: int) -> int:
    return -(-size // unit)


def stored_as(dtype: Any) -> np.dtype:
    """The dtype that stands for this one in memory, where every element needs an address of its own."""
    if dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8):
        return np.dtype(np.int8)
    return np.dtype(dtype)
