"""Ops on the bits of lanes narrower than 32, done in 32-bit lanes."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends.supplied.moves import Array, cast, positions, reinterpret, widen
from safepallas.backends.supplied.reductions import reduce
from safepallas.ir.numerics import is_float
from safepallas.ir.program import BOOL


def bits(dtype: np.dtype) -> int:
    """The width of a lane in memory, where a bool is an int32."""
    return 32 if dtype == BOOL else (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).bits


def on_narrow_bits(name: str, x: Array, *others: Array) -> Array:
    """The ops that see the zeros or signs that widening puts in front."""
    spare = 32 - bits(x.dtype)
    raised = widen(x) << spare
    low = lax.shift_right_logical(raised, spare)
    if name == "clz":
        return lax.clz(low) - spare
    if name == "population_count":
        return lax.population_count(low)
    return getattr(lax, name)(low if name == "shift_right_logical" else raised >> spare, widen(others[0]))


def regroup_bits(x: Array, dtype: np.dtype) -> Array:
    """`bitcast_convert_type` between widths, which splits each lane along a new last dimension, or joins the last."""
    before, after = bits(x.dtype), bits(dtype)
    value = widen(reinterpret(x, jnp.dtype(f"int{before}")))
    if before > after:
        value = lax.broadcast_in_dim(value, (*x.shape, before // after), tuple(range(x.ndim)))
        value >>= positions(value.shape, x.ndim) * after
    else:
        value = reduce("sum", (value & (2**before - 1)) << positions(x.shape, x.ndim - 1) * before, [x.ndim - 1])
    return reinterpret(cast(value, jnp.dtype(f"int{after}")), dtype)
