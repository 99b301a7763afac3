"""The copies of `sp.gpu`, between a window of global memory and a block of shared memory."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from safepallas import _jax_gpu
from safepallas.backends.gpu.index import strides_of
from safepallas.backends.gpu.machine import THREADS, TMA_BOX, VECTOR_BYTES, cdiv, stored_as
from safepallas.backends.gpu.primitives import Address, Array, inline, twins
from safepallas.errors import RefTypeError, ShapeError, TargetError
from safepallas.ir.source import calling_line

_IN_FLIGHT = 8
"""The lanes that a thread loads before it stores any."""


class _Span(NamedTuple):
    """Along one dimension of the array: the window, and the positions from `low` up to `high` that its views allow."""

    start: Any
    size: Any
    """An int, or None where the dimension is dropped."""
    stride: int
    low: Any
    high: Any

    @property
    def last(self) -> Any:
        return self.start + ((self.size or 1) - 1) * self.stride

    def narrowed(self, index: Any) -> _Span:
        low, high = jnp.maximum(self.low, self.start), jnp.minimum(self.high, self.last + 1)
        if isinstance(index, pl.Slice):
            return _Span(self.start + index.start * self.stride, index.size, self.stride * index.stride, low, high)
        return _Span(self.start + index * self.stride, None, 1, low, high)


def _window(view: Any) -> tuple[Any, list[_Span]]:
    array, steps = _jax_gpu.views_of(view)
    traced = lambda number: jnp.full((), number, np.int32) + 0  # Mosaic fails on an index that is a constant array
    spans = [_Span(traced(0), size, 1, 0, size) for size in array.shape]
    for step in steps:
        if isinstance(step, str):
            raise RefTypeError(
                f"a ref in global memory can only be indexed, and this one has a `{step}`.",
                calling_line(),
                "Copy the window as it lies, then transpose, reshape or bitcast the block in shared memory.",
            )
        if any(x.is_dynamic_size if isinstance(x, pl.Slice) else np.shape(x) for x in step.indices):
            remedy = "Use ints, and slices or `pl.ds` of a fixed size; copy gathered rows one at a time."
            raise TargetError("a copy cannot have an array or a traced size in its index.", calling_line(), remedy)
        indices = iter(step.indices)
        spans = [span if span.size is None else span.narrowed(next(indices)) for span in spans]
    return array, spans


def _require_whole(block: Any) -> None:
    steps, rank = _jax_gpu.views_of(block)[1], len(block.shape)
    whole = lambda step: (
        step.shape[-rank:] == block.shape and all(isinstance(x, pl.Slice) for x in step.indices[-rank:])
    )
    if not all(not isinstance(step, str) and whole(step) for step in steps):
        remedy = "Pass a whole allocation, or one slot of it, such as `smem.at[slot]`."
        raise RefTypeError("the block in shared memory is a slice or a transform of its ref.", calling_line(), remedy)


class Copy:
    def __init__(self, window: Any, block: Any, transforms: tuple[Any, ...], interpret: bool) -> None:
        self.array, self.spans = _window(window)
        _require_whole(block)
        if (window.shape, window.dtype) != (block.shape, block.dtype):
            sides = f"{window.dtype}{list(window.shape)} in global memory, {block.dtype}{list(block.shape)} in shared."
            raise ShapeError("the two sides of this copy differ.", calling_line(), sides, "Make them equal.")
        if stored_as(block.dtype) != block.dtype:
            raise TargetError(f"a copy cannot move {block.dtype}.", calling_line(), "Convert the array to int8.")
        self.block, self.transforms, self.interpret = block, transforms, interpret
        self.primitives, self.itemsize = twins if interpret else inline, np.dtype(block.dtype).itemsize
        self.tile = next((t.tiling for t in transforms if isinstance(t, plgpu.TilingTransform)), ())

    def load(self, barrier: Any) -> None:
        def by_threads() -> None:
            self._by_threads(
                lambda far, near: self.primitives.put(near, self.primitives.fetch(far, (_IN_FLIGHT,), False))
            )
            plgpu.barrier_arrive(barrier)

        self._either(lambda window: plgpu.copy_gmem_to_smem(window, self.block, barrier), by_threads)

    def store(self) -> None:
        def by_threads() -> None:
            self._by_threads(
                lambda far, near: self.primitives.put(far, self.primitives.fetch(near, (_IN_FLIGHT,), False))
            )

        self._either(lambda window: plgpu.copy_smem_to_gmem(self.block, window, commit_group=False), by_threads)
        plgpu.commit_smem_to_gmem_group()

    def _alignments(self) -> list[int] | None:
        """What TMA needs each start to be a multiple of, or None if it cannot make this copy wherever it starts."""
        shape, spans, units = self.array.shape, self.spans, [1] * len(self.spans)
        kept = [dim for dim, span in enumerate(spans) if span.size is not None]
        if not kept or kept[-1] != len(spans) - 1 or any(span.stride != 1 for span in spans):
            return None
        for dim, unit in zip(reversed(kept), reversed(self.tile)):
            units[dim] = unit
        box = [*(size // units[dim] for dim, size in zip(kept, self.block.shape)), *self.tile]
        units[-1] = math.lcm(units[-1], VECTOR_BYTES // self.itemsize)
        sizes = zip(shape, units) if len(shape) > 1 or self.tile else ()
        legal = (
            len(shape) + len(self.tile) <= 5 and max(box) <= TMA_BOX and all(size % unit == 0 for size, unit in sizes)
        )
        whole = self.block.shape[-1] % units[-1] == 0 and math.prod(self.block.shape) * self.itemsize % THREADS == 0
        return units if legal and whole and all((span.size or 1) <= size for span, size in zip(spans, shape)) else None

    def _either(self, by_tma: Callable[[Any], None], by_threads: Callable[[], None]) -> None:
        units = self._alignments()
        if units is None:
            by_threads()
            return
        fits = (
            (s.start >= s.low) & (s.last < s.high) & (lax.rem(s.start, np.int32(unit)) == 0)
            for s, unit in zip(self.spans, units)
        )

        def aligned() -> None:
            starts = (pl.multiple_of(span.start, unit) for span, unit in zip(self.spans, units))
            by_tma(self.array.at[tuple(x if s.size is None else pl.ds(x, s.size) for x, s in zip(starts, self.spans))])

        lax.cond(reduce(lax.bitwise_and, fits), aligned, by_threads)

    def _physical(self, lane: Array, position: list[Array]) -> Array:
        """Where a lane is in the block's memory."""
        if self.tile:
            rank, shape = len(position) - len(self.tile), self.block.shape
            pairs = list(zip(position[rank:], map(np.int32, self.tile)))
            digits = [*position[:rank], *(lax.div(*pair) for pair in pairs), *(lax.rem(*pair) for pair in pairs)]
            tiled = (*shape[:rank], *(size // unit for size, unit in zip(shape[rank:], self.tile)), *self.tile)
            lane = reduce(lax.add, (digit * np.int32(stride) for digit, stride in zip(digits, strides_of(tiled))))
        for swizzle in (t.swizzle for t in self.transforms if isinstance(t, plgpu.SwizzleTransform)):
            lane ^= ((lane * self.itemsize >> 7) & (swizzle // VECTOR_BYTES - 1)) * (VECTOR_BYTES // self.itemsize)
        return lane

    def _by_threads(self, move: Callable[[Address, Address], None]) -> None:
        """Calls `move` with addresses in the array and in the block, a few lanes for each thread at a time."""
        primitives, shape, size, zero = (
            self.primitives,
            self.block.shape,
            math.prod(self.block.shape),
            np.zeros((), int),
        )
        spread = lambda x: primitives.spread(jnp.asarray(x, np.int32), (_IN_FLIGHT,))

        def some(turn: Array) -> None:
            lane = spread(primitives.thread() & THREADS - 1) + spread(turn * (_IN_FLIGHT * THREADS))
            lane += primitives.numbers(np.arange(_IN_FLIGHT, dtype=np.int32) * THREADS)
            position = [lax.rem(lax.div(lane, np.int32(s)), np.int32(n)) for s, n in zip(strides_of(shape), shape)]
            along, real, places = iter(position), lane < size, []
            for span in self.spans:
                places.append(spread(span.start) + (0 if span.size is None else next(along) * span.stride))
                real &= (places[-1] >= spread(span.low)) & (places[-1] < spread(span.high))
            far = Address(self.array, (), real, tuple(places), strides_of(self.array.shape), zero, 1)
            # The interpreter keeps shared memory untransformed.
            transforms, offset = ((), lane) if self.interpret else (self.transforms, self._physical(lane, position))
            move(far, Address(self.block, transforms, lane < size, (offset,), (1,), zero, 1))

        primitives.barrier(False)
        pl.loop(np.int32(0), np.int32(cdiv(size, _IN_FLIGHT * THREADS)))(some)
        primitives.barrier(True)
