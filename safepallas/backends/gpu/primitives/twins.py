"""The interpretable twin of each function in `inline`. An access that would fault on a GPU raises here."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from safepallas.backends.gpu.machine import THREADS, VECTOR_BYTES
from safepallas.backends.gpu.primitives import Address, Array, Operand
from safepallas.ir.numerics import COMBINERS, ELEMENTWISE
from safepallas.ir.program import Shape


def thread() -> Array:
    return lax.broadcasted_iota(np.int32, (1, THREADS), 1)


def _on_host(function: Callable[..., Array], shape: Shape, dtype: Any, *arrays: Array) -> Array:
    """NumPy does the indexing: it is much quicker to trace and compile, and a kernel may not capture an array."""
    return jax.pure_callback(lambda *x: function(*map(np.asarray, x)), jax.ShapeDtypeStruct(shape, dtype), *arrays)


def numbers(table: np.ndarray) -> Array:
    shape = (*table.shape, THREADS)
    return _on_host(lambda: np.broadcast_to(table[..., None], shape), shape, table.dtype)


def spread(x: Array, registers: Shape) -> Array:
    return jnp.broadcast_to(x, (*registers, THREADS) if registers else ())


def shuffle(x: Array, distance: int) -> Array:
    pairs = x.reshape(*x.shape[:-1], -1, 2, distance)
    return lax.rev(pairs, (pairs.ndim - 2,)).reshape(x.shape)


def library(name: str, meaning: Callable[..., Array], *inputs: Array) -> Array:
    return meaning(*inputs)


def _locate(address: Address, shape: Shape, contents: Array, guard: Array, *terms: Array) -> tuple[Array, Array]:
    """Which lanes of `shape` touch memory, and where each of those is in the flat contents."""
    width, itemsize = address.width, contents.dtype.itemsize
    starts = address.offsets[..., None] if address.offsets.ndim else address.offsets
    starts = sum((term.astype(np.int64) * stride for term, stride in zip(terms, address.strides)), starts)
    vectors = (*shape[:-2], shape[-2] // width, THREADS) if shape else ()
    starts, guard = np.broadcast_to(starts, vectors), np.broadcast_to(guard, vectors)
    if (faulty := starts[guard & ((starts < 0) | (starts > contents.size - width) | (starts % width != 0))]).size:
        raise IndexError(f"a vector of {width} at {faulty[0]} is misaligned, or outside {contents.size} elements")
    for transform in address.transforms:  # the interpreter keeps shared memory unswizzled
        units = (starts * itemsize >> 7) & (transform.swizzle // VECTOR_BYTES - 1)
        starts = starts ^ units * (VECTOR_BYTES // itemsize)
    if width > 1:
        starts, guard = (starts[..., None, :] + np.arange(width)[:, None]).reshape(shape), guard.repeat(width, -2)
    return guard, starts[guard]


def fetch(address: Address, registers: Shape, constant: bool) -> Array:
    shape = (*registers, THREADS) if registers else ()

    def gather(contents: Array, *where: Array) -> Array:
        (touched, places), lanes = _locate(address, shape, contents, *where), np.zeros(shape, contents.dtype)
        lanes[touched] = contents.reshape(-1)[places]
        return lanes

    return _on_host(gather, shape, address.ref.dtype, address.ref[...], address.guard, *address.terms)


def _write(address: Address, value: Array, write: Callable[[Array, Array, Array], object]) -> None:
    def scatter(lanes: Array, contents: Array, *where: Array) -> Array:
        (touched, places), changed = _locate(address, lanes.shape, contents, *where), contents.flatten()
        with np.errstate(all="ignore"):
            write(changed, places, lanes[touched])
        return changed.reshape(contents.shape)

    ref = address.ref
    ref[...] = _on_host(scatter, ref.shape, ref.dtype, value, ref[...], address.guard, *address.terms)


def put(address: Address, value: Array) -> None:
    _write(address, value, np.put)


def update(address: Address, value: Array, kind: str) -> None:
    _write(address, value, ELEMENTWISE[COMBINERS[kind]].at)  # type: ignore[attr-defined]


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
