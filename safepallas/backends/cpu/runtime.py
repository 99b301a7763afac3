"""Runs the grid: a loop for each axis, whose steps are batches of programs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.analysis.scalars import Scalars
from safepallas.backends import NO_FAULT, record_length
from safepallas.backends.cpu.batches import choose_batches
from safepallas.backends.cpu.body import PRINTED, RANDOM_STATE, RECORD
from safepallas.backends.cpu.lockstep import Lockstep
from safepallas.backends.cpu.phases import Phases, split
from safepallas.backends.cpu.tiling import Tiling
from safepallas.backends.cpu.windows import Extent, hostile
from safepallas.backends.emitter import Array
from safepallas.ir.program import INT, Axis, Op, Program, walk


class Runtime(Lockstep):
    """Outside the body, a batched axis's id is that of the batch's first program, and buffers have its dimension."""

    def __init__(self, program: Program, plain: bool) -> None:
        self.program, self.batches = program, {} if plain else choose_batches(program)
        super().__init__(Scalars(program.definitions, program.axes), [axis.id for axis in self.batches])
        operands = sorted(program.operands, key=lambda operand: not operand.table)  # index maps read the tables
        self.tilings = {o.buffer: Tiling(program, o, self.batches, self.scalars, plain) for o in operands}
        self.first_sequential = next((i for i, axis in enumerate(program.axes) if not axis.parallel), len(program.axes))
        self.phases = Phases(None, (), program.body, ()) if plain else split(program, self.tilings)

    def launch(self, arguments: Sequence[Array]) -> tuple[list[Array], Array | None]:
        program, names = self.program, {op.name for op in walk(self.program.body)}
        self.sizes = [
            arguments[a.size_argument] if a.size is None and a.size_argument is not None else a.size
            for a in program.axes
        ]
        self.held |= {tiling.key: tiling.initial(arguments) for tiling in self.tilings.values()}
        self.held |= {ledger: jnp.zeros(ledger.shape, ledger.dtype) for ledger in program.ledgers}
        if length := record_length(program):
            self.held[RECORD] = self._for_each(jnp.full(length, NO_FAULT, INT))
        if names & {"prng_bits", "prng_seed"}:
            self.held[RANDOM_STATE] = jnp.zeros(2, np.uint32)
        if names & {"print", "effect"}:
            self.held[PRINTED] = jnp.zeros((), INT)
        self.env |= {axis.id: np.int32(0) for axis in program.axes}
        self._level(0)
        if length and self.batches:
            self.held[RECORD] = _first_fault(self.held[RECORD].reshape(-1, length), len(program.axes))
        self.batched = ()
        self.run(program.epilogue)
        outputs = [self.tilings[o.buffer].result(self.held[self.tilings[o.buffer].key]) for o in program.outputs]
        if PRINTED in self.held:  # the prints happen only if the outputs depend on them
            outputs = [jnp.where(self.held[PRINTED] >= 0, x, jnp.zeros_like(x)) for x in outputs]
        return outputs, self.held.get(RECORD)

    def _for_each(self, x: Array) -> Array:
        return lax.broadcast(x, tuple(self.batches.values()))

    def _extents(self, tiling: Tiling) -> list[Extent]:
        outer = self.batched
        self.batched = outer if tiling.gathered else ()
        self.run(tiling.index_map)
        self.batched = outer
        return tiling.extents(self.read)

    def _level(self, level: int) -> None:
        """Runs every batch that has the ids of the outer `level` axes."""
        program, taken = self.program, {}
        for buffer, tiling in self.tilings.items():
            if tiling.depth == level and not tiling.gathered:
                array, extents = self.held[tiling.key], self._extents(tiling)
                if buffer in program.mutable or tiling.dims:
                    self.held[buffer], taken[buffer] = tiling.blocks(array, extents), extents
                else:
                    self.placed[buffer] = array, extents
        if level == self.first_sequential:
            self.held |= {buffer: self._for_each(hostile(buffer.shape, buffer.dtype)) for buffer in program.scratch}
        if level == len(program.axes):
            self._batch(self.phases.steady, list(self.batches))
        elif (axis := program.axes[level]) is self.phases.axis:
            self._step(self.phases.opening, axis, 0)
            self._axis(level, axis)
            self._step(self.phases.closing, axis, (axis.size or 0) - 1)
        else:
            self._axis(level, axis)
        for buffer, extents in taken.items():
            blocks, tiling = self.held.pop(buffer), self.tilings[buffer]
            if tiling.operand.result is not None:
                self.held[tiling.key] = tiling.with_blocks(self.held[tiling.key], extents, blocks)

    def _axis(self, level: int, axis: Axis) -> None:
        width = self.batches.get(axis, 1)
        count: Any = self.sizes[level] if axis.size is None else math.ceil(axis.size / width)

        def run(index: Array) -> None:
            self.env[axis.id] = index if width == 1 else index * np.int32(width)
            self._level(level + 1)

        tilings = (self.tilings[operand.buffer] for operand in self.program.outputs)
        later = [tiling.key for tiling in tilings if tiling.depth > level]
        ops = self.phases.steady if axis is self.phases.axis else self.program.body
        if axis.size is None or count > 1:
            self.repeat(count, [*self.changed_by(ops), *later], run)
        elif count:
            run(np.int32(0))

    def _step(self, ops: Sequence[Op], axis: Axis, index: int) -> None:
        if ops:
            self.env[axis.id] = np.int32(index)
            self._batch(ops, list(self.batches))

    def _batch(self, ops: Sequence[Op], axes: list[Axis]) -> None:
        """Maps the ops over each of these axes."""
        if not axes:
            for buffer, tiling in self.tilings.items():
                if tiling.gathered:
                    self.placed[buffer] = self.held[tiling.key], self._extents(tiling)
            return self.run(ops)
        axis, changed = axes[0], self.changed_by(ops)
        size, width = axis.size or 0, self.batches[axis]
        blocks = (buffer for buffer, tiling in self.tilings.items() if axis in tiling.dims and buffer in self.held)
        mapped = list(dict.fromkeys((*changed, *self.program.scratch, *blocks)))
        first, exists = self.env[axis.id], self.exists

        def one(index: Array, values: list[Array]) -> list[Array]:
            if size % width:
                self.exists, index = exists & (index < size), jnp.minimum(index, size - 1)
            self.env[axis.id] = index
            return self.threaded(mapped, lambda: self._batch(ops, axes[1:]), values)[: len(changed)]

        ids = first + jnp.arange(width, dtype=INT)
        self.held.update(zip(changed, jax.vmap(one, axis_name=axis.id)(ids, [self.held[b] for b in mapped])))
        self.env[axis.id], self.exists = first, exists


def _first_fault(records: Array, rank: int) -> Array:
    """The record with the lowest code, and of those the one from the first program."""

    def earlier(one: Sequence[Array], other: Sequence[Array]) -> list[Array]:
        before: Array = False
        for x, y in zip(one[rank::-1], other[rank::-1]):
            before = (x < y) | ((x == y) & before)
        return [lax.select(before, x, y) for x, y in zip(one, other)]

    return jnp.stack(lax.reduce(list(records.T), [np.int32(NO_FAULT)] * records.shape[1], earlier, [0]))
