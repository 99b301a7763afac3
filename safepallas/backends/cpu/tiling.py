"""Lays an operand's blocks over its array, for a grid whose programs run in batches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from safepallas.analysis.scalars import Scalars
from safepallas.backends.cpu import budgets
from safepallas.backends.cpu.batches import Batches, dim_along, is_tiled_by, placing_ids
from safepallas.backends.cpu.windows import FLUSH, Extent, Margin, hostile, padded, read, window, write
from safepallas.backends.emitter import Array
from safepallas.ir.program import Atom, Buffer, Operand, Program
from safepallas.ir.prune import computing


class Tiling:
    def __init__(self, program: Program, operand: Operand, batches: Batches, scalars: Scalars, plain: bool) -> None:
        self.operand, buffer = operand, operand.buffer
        self.key = Buffer(buffer.name, operand.shape, buffer.dtype, buffer.space)
        """What the array is held under."""
        self.index_map = computing(program, [block.index for block in operand.block])
        ids = placing_ids(program, operand)
        self.depth = max((level + 1 for level, axis in enumerate(program.axes) if axis.id in ids), default=0)
        """How many axes must be fixed before the block is."""
        if operand.result is None and buffer in program.mutable:  # each core has its own tables
            self.depth = max(self.depth, sum(axis.parallel for axis in program.axes))
        self.gathered = not is_tiled_by(program, operand, list(batches))
        """Whether each program of a batch has to find its own block."""
        self.dims = {
            axis: dim for axis in batches if not self.gathered and (dim := dim_along(operand, axis)) is not None
        }
        self.counts = {dim: batches[axis] for axis, dim in self.dims.items()}
        """The dimensions along which a batch's blocks lie side by side, and how many do."""
        outer = (axis for axis in program.axes[: self.depth] if axis.size != 1)
        self.revisited = operand.result is not None and any(dim_along(operand, axis) is None for axis in outer)
        margins = [self._margin(dim, scalars) for dim in range(len(operand.shape))]
        # A revisited block may keep values in its overhang. Other large arrays are not copied to be padded.
        pads = plain or self.gathered or self.revisited or not math.prod(operand.shape) > budgets.IN_CACHE * 2
        self.padding = margins if pads else [FLUSH] * len(margins)
        self.margins = [FLUSH] * len(margins) if pads else margins

    def _margin(self, dim: int, scalars: Scalars) -> Margin:
        block, size = self.operand.block[dim], self.operand.shape[dim]
        if block.aligned:
            width = block.size * self.counts.get(dim, 1)
            return 0, (-size % width if size else width) if width else 0
        first, last = (index * block.unit + block.offset for index in scalars.range(block.index))
        return min(max(-first, 0), block.size - 1), min(max(last + block.size - size, 0), block.size - 1)

    def initial(self, arguments: Sequence[Array]) -> Array:
        if self.operand.argument is not None:
            return padded(arguments[self.operand.argument], self.padding)
        return hostile(tuple(n + sum(margin) for n, margin in zip(self.operand.shape, self.padding)), self.key.dtype)

    def result(self, array: Array) -> Array:
        return window(array, [before for before, _ in self.padding], self.operand.shape)

    def extents(self, value_of: Callable[[Atom], Any]) -> list[Extent]:
        """Where the blocks of a batch lie, given the indices of its first program."""
        return [
            Extent(
                value_of(block.index) * block.unit + (block.offset + before),
                None if block.squeezed and dim not in self.counts else block.size * self.counts.get(dim, 1),
                margin=margin,
            )
            for dim, (block, (before, _), margin) in enumerate(zip(self.operand.block, self.padding, self.margins))
        ]

    def _split(self) -> tuple[list[int], list[int]]:
        """The window's shape with each batched dimension cut into blocks, and where the cuts then stand."""
        shape: list[int] = []
        places = {}
        for dim, block in enumerate(self.operand.block):
            places[dim] = len(shape)
            shape += [self.counts.get(dim, 1)] * (dim in self.counts) + [block.size] * (not block.squeezed)
        return shape, [places[dim] for dim in self.counts]

    def blocks(self, array: Array, extents: Sequence[Extent]) -> Array:
        """A batch's blocks, with a leading dimension for each axis in `dims`."""
        shape, cuts = self._split()
        fresh = self.operand.argument is None and not self.revisited
        found = hostile(tuple(shape), array.dtype) if fresh else read(array, extents).reshape(shape)
        return jnp.moveaxis(found, cuts, range(len(cuts)))

    def with_blocks(self, array: Array, extents: Sequence[Extent], blocks: Array) -> Array:
        _, cuts = self._split()
        return write(array, extents, jnp.moveaxis(blocks, range(len(cuts)), cuts))
