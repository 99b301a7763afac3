"""The interpretable twin of each function in `inline`. An access that would fault on a GPU raises here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from safepallas.backends.gpu.machine import THREADS, VECTOR_BYTES
from safepallas.backends.gpu.primitives import Address, Array, Operand
from safepallas.ir.program import Shape


def thread() -> Array:
    return lax.broadcasted_iota(np.int32, (1, THREADS), 1)


def numbers(table: np.ndarray) -> Array:
    # A Pallas kernel may not capture an array, so the table is built from its steps along each axis and its exceptions.
    shape, first = (*table.shape, THREADS), table.flat[0]
    result, grid, expected = lax.full(shape, first), np.indices(table.shape), np.full_like(table, first)
    for axis in np.flatnonzero(np.array(table.shape) > 1):
        step = table.take(1, axis).flat[0] - first
        result = lax.add(result, lax.mul(lax.broadcasted_iota(np.int32, shape, int(axis)), step))
        expected += grid[axis].astype(np.int32) * step
    for flat in np.flatnonzero(table != expected):
        register = lax.broadcasted_iota(np.int32, (table.size, THREADS), 0).reshape(shape)
        result = jnp.where(register == np.int32(flat), table.flat[flat], result)
    return result


def spread(x: Array, registers: Shape) -> Array:
    return jnp.broadcast_to(x, (*registers, THREADS))


def shuffle(x: Array, distance: int) -> Array:
    pairs = x.reshape(*x.shape[:-1], -1, 2, distance)
    return lax.rev(pairs, (pairs.ndim - 2,)).reshape(x.shape)


def library(name: str, meaning: Callable[..., Array], *inputs: Array) -> Array:
    return meaning(*inputs)


def _locate(address: Address, shape: Shape) -> tuple[Array, Array]:
    """The ref's contents, flat, and where each lane of `shape` is in them. Lanes to be left alone are past the end."""
    ref, width = address.ref, address.width
    size, itemsize = int(np.prod(ref.shape)), np.dtype(ref.dtype).itemsize
    offsets = address.offsets.astype(np.int32)
    starts = numbers(offsets) if offsets.ndim else offsets
    for term, stride in zip(address.terms, address.strides):
        starts = starts + term * np.int32(stride)
    vectors = (*shape[:-2], shape[-2] // width, THREADS) if shape else ()
    starts, guard = jnp.broadcast_to(starts, vectors), jnp.broadcast_to(address.guard, vectors)
    faulty = jnp.any(guard & ((starts < 0) | (starts > size - width) | (lax.rem(starts, np.int32(width)) != 0)))
    contents = ref[pl.ds(faulty.astype(np.int32), ref.shape[0])]  # a fault moves the window out of bounds
    for transform in address.transforms:  # the interpreter keeps shared memory unswizzled
        units = (starts * itemsize >> 7) & (transform.swizzle // VECTOR_BYTES - 1)
        starts ^= units * (VECTOR_BYTES // itemsize)
    starts = jnp.where(guard, starts, size)
    if width > 1:
        starts = starts[..., None, :] + lax.broadcasted_iota(np.int32, (*vectors[:-1], width, THREADS), len(shape) - 1)
    return contents.reshape(size), starts.reshape(shape)


def fetch(address: Address, registers: Shape, constant: bool) -> Array:
    contents, where = _locate(address, (*registers, THREADS) if registers else ())
    return contents.at[where].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(address: Address, value: Array) -> None:
    contents, where = _locate(address, value.shape)
    address.ref[...] = (
        contents.at[where].set(value, mode="drop", wrap_negative_indices=False).reshape(address.ref.shape)
    )


def update(address: Address, value: Array, kind: str) -> None:
    contents, where = _locate(address, value.shape)
    if kind in ("and", "or", "xor"):  # XLA scatters by sum, so count each bit
        bits = lax.broadcasted_iota(value.dtype, (8 * value.dtype.itemsize,), 0)
        lanes = (((~value if kind == "and" else value)[..., None] >> bits) & 1).astype(np.int32)
        counts = jnp.zeros((contents.size, bits.size), np.int32).at[where].add(lanes, mode="drop")
        hit = jnp.sum((counts & 1 if kind == "xor" else counts > 0).astype(value.dtype) << bits, 1, value.dtype)
        contents = {"and": contents & ~hit, "or": contents | hit, "xor": contents ^ hit}[kind]
    else:
        contents = getattr(contents.at[where], "add" if kind == "sum" else kind)(value, mode="drop")
    address.ref[...] = contents.reshape(address.ref.shape)


def barrier(fence: bool) -> None:
    """The interpreter runs the threads in lockstep, so only the fence has a meaning."""
    if fence:
        plgpu.commit_smem()


def _matrix(operand: Operand, dtype: Any) -> Array:
    strips = operand.ref[...]
    if strips.dtype == np.float32:  # tensor cores ignore the last 13 bits
        strips = lax.bitcast_convert_type(lax.bitcast_convert_type(strips, np.int32) & np.int32(-(2**13)), np.float32)
    matrix = strips.astype(dtype).transpose(1, 0, 2).reshape(strips.shape[1], -1)
    return matrix.T if operand.transposed else matrix


def wgmma(total: Array, *pairs: tuple[Operand, Operand]) -> Array:
    bands, groups = total.shape[:2]
    for a, b in pairs:
        product = lax.dot(_matrix(a, total.dtype), _matrix(b, total.dtype), precision=lax.Precision.HIGHEST)
        # Rows are (band, warp, half, quad) and columns are (group, thread of the quad, pair).
        total += product.reshape(bands, 4, 2, 8, groups, 4, 2).transpose(0, 4, 2, 6, 1, 3, 5).reshape(total.shape)
    return total
