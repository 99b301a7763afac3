"""Runs the grid: a loop for each axis, or a `vmap` where its programs are small and alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safepallas.analysis.scalars import Scalars
from safepallas.backends import NO_FAULT, record_length
from safepallas.backends.cpu.body import PRINTED, RANDOM_STATE, RECORD, Body, hostile, window, with_window
from safepallas.backends.cpu.padding import Margins, margins_of, padded, padded_shape
from safepallas.backends.cpu.widening import largest_value, memory_budget
from safepallas.backends.emitter import Array
from safepallas.ir.program import INT, Axis, Buffer, Operand, Program, walk
from safepallas.ir.prune import computing, needed

SMALL_STEP = 2**13
"""A program whose largest value has fewer lanes than this spends more time being started than working."""


class Runtime(Body):
    def __init__(self, program: Program, vectorize: bool) -> None:
        super().__init__()
        self.program, self.vectorize = program, vectorize
        self.arrays = {
            o.buffer: Buffer(o.buffer.name, o.shape, o.buffer.dtype, o.buffer.space) for o in program.operands
        }
        """The keys under which the operands' padded arrays are held."""
        self.split: set[tuple[Buffer, int]] = set()
        """The dimensions of arrays that an enclosing `vmap` or strip has cut down to one block."""
        self.lanes_in_use = largest_value(program)
        self.index_maps = {o.buffer: computing(program, [block.index for block in o.block]) for o in program.operands}
        self.first_sequential = next((i for i, axis in enumerate(program.axes) if not axis.parallel), len(program.axes))
        self.depths = {operand.buffer: self._depth(operand) for operand in program.operands}
        self.scalars = Scalars(program.definitions, program.axes)
        self.margins = {operand.buffer: margins_of(operand, self.scalars) for operand in program.operands}
        self.strips = {o: dims for o in program.operands if vectorize and (dims := self._swept_dims(o))}

    def _swept_dims(self, operand: Operand) -> set[int]:
        """For an operand that is best padded one strip at a time, in cache: the dimensions that a strip spans."""
        ids = [self.scalars.ids(block.index) for block in operand.block]
        parallel = {axis.id for axis in self.program.axes if axis.parallel and axis.size != 1}
        if None in ids or not parallel or not parallel <= set().union(*filter(None, ids)):
            return set()
        swept = {dim for dim, own in enumerate(ids) if own and own.isdisjoint(parallel)}
        ragged = {dim for dim, margin in enumerate(self.margins[operand.buffer]) if any(margin)}
        others_fixed = all(dim in swept or (own is not None and own <= parallel) for dim, own in enumerate(ids))
        return (
            swept
            if ragged and ragged <= swept and others_fixed and self.depths[operand.buffer] > self.first_sequential
            else set()
        )

    def _depth(self, operand: Operand) -> int:
        """How many axes must be fixed before the operand's block is."""
        used = {
            *(x for op in walk(self.index_maps[operand.buffer]) for x in op.uses()),
            *(b.index for b in operand.block),
        }
        depth = max((level + 1 for level, axis in enumerate(self.program.axes) if axis.id in used), default=0)
        own_copy = operand.result is None and operand.buffer in self.program.mutable  # each core has its own tables
        return max(depth, self.first_sequential) if own_copy else depth

    def launch(self, arguments: Sequence[Array]) -> tuple[list[Array], Array | None]:
        program, names = self.program, {op.name for op in walk(self.program.body)}
        self.sizes = [
            arguments[a.size_argument] if a.size is None and a.size_argument is not None else a.size
            for a in program.axes
        ]
        for operand in program.operands:
            margins = self._whole_margins(operand)
            self.held[self.arrays[operand.buffer]] = (
                hostile(padded_shape(operand.shape, margins), operand.buffer.dtype)
                if operand.argument is None
                else padded(arguments[operand.argument], margins)
            )
        self.held |= {ledger: jnp.zeros(ledger.shape, ledger.dtype) for ledger in program.ledgers}
        if length := record_length(program):
            self.held[RECORD] = jnp.full(length, NO_FAULT, INT)
        if names & {"prng_bits", "prng_seed"}:
            self.held[RANDOM_STATE] = jnp.zeros(2, np.uint32)
        if names & {"print", "effect"}:
            self.held[PRINTED] = jnp.zeros((), INT)
        self.env |= {axis.id: np.int32(0) for axis in program.axes}
        self._level(0)
        self.run(program.epilogue)
        outputs = [
            window(self.held[self.arrays[o.buffer]], [before for before, _ in self._whole_margins(o)], o.shape)
            for o in program.outputs
        ]
        if PRINTED in self.held:  # the prints happen only if the outputs depend on them
            outputs = [jnp.where(self.held[PRINTED] >= 0, x, jnp.zeros_like(x)) for x in outputs]
        return outputs, self.held.get(RECORD)

    def _whole_margins(self, operand: Operand) -> Margins:
        return [(0, 0)] * len(operand.shape) if operand in self.strips else self.margins[operand.buffer]

    def _start(self, operand: Operand) -> list[Any]:
        self.run(self.index_maps[operand.buffer])
        return [
            0 if (operand.buffer, dim) in self.split else self.read(block.index) * block.unit + (block.offset + before)
            for dim, (block, (before, _)) in enumerate(zip(operand.block, self.margins[operand.buffer]))
        ]

    def _level(self, level: int) -> None:
        """Runs every program that has the ids of the outer `level` axes."""
        if level != self.first_sequential or not self.strips:
            return self._blocks(level)
        cut, split = {}, set(self.split)
        self.env |= {axis.id: np.int32(0) for axis in self.program.axes[level:]}
        for operand, swept in self.strips.items():
            key, dims = self.arrays[operand.buffer], range(len(operand.shape))
            start = [0 if dim in swept else place for dim, place in zip(dims, self._start(operand))]
            sizes = [operand.shape[dim] if dim in swept else operand.block[dim].size for dim in dims]
            cut[operand] = self.held[key], start, sizes
            self.held[key] = padded(window(*cut[operand]), self.margins[operand.buffer])
            self.split |= {(operand.buffer, dim) for dim in dims if dim not in swept}
        self._blocks(level)
        self.split = split
        for operand, (array, start, sizes) in cut.items():
            key, before = self.arrays[operand.buffer], [before for before, _ in self.margins[operand.buffer]]
            self.held[key] = (
                array if operand.result is None else with_window(array, start, window(self.held[key], before, sizes))
            )

    def _blocks(self, level: int) -> None:
        program, starts = self.program, {}
        for operand in sorted(program.operands, key=lambda operand: not operand.table):
            if self.depths[buffer := operand.buffer] == level:
                array, start = self.held[self.arrays[buffer]], self._start(operand)
                if buffer in program.mutable:
                    self.held[buffer] = window(array, start, [block.size for block in operand.block]).reshape(
                        buffer.shape
                    )
                    starts[operand] = start
                else:
                    self.placed[buffer] = array, start, operand.kept_dims
        if level == self.first_sequential:
            self.held |= {buffer: hostile(buffer.shape, buffer.dtype) for buffer in program.scratch}
        if level == len(program.axes):
            self.run(program.body)
        else:
            self._axis(level, program.axes[level])
        for operand, start in starts.items():
            block, key = self.held.pop(operand.buffer), self.arrays[operand.buffer]
            if operand.result is not None:
                self.held[key] = with_window(
                    self.held[key], start, jnp.reshape(block, [dim.size for dim in operand.block])
                )

    def _axis(self, level: int, axis: Axis) -> None:
        def run(index: Array) -> None:
            self.env[axis.id] = index
            self._level(level + 1)

        later = [o for o in self.program.outputs if self.depths[o.buffer] > level]
        if axis.size == 1:
            run(np.int32(0))
        elif self._suits_vmap(axis, level):
            self._vmap(axis, run)
        elif axis.size != 0:
            self.repeat(
                self.sizes[level], [*self.changed_by(self.program.body), *(self.arrays[o.buffer] for o in later)], run
            )

    def _dim_along(self, operand: Operand, axis: Axis) -> int | None:
        """The dimension whose blocks the axis simply counts through, if there is one."""
        for dim, (block, size) in enumerate(zip(operand.block, operand.shape)):
            if block.index is axis.id and block.aligned and size and math.ceil(size / block.size) == axis.size:
                return dim
        return None

    def _suits_vmap(self, axis: Axis, level: int) -> bool:
        program = self.program
        if not (self.vectorize and axis.parallel and axis.size) or set(self.changed_by(program.body)) - {RECORD}:
            return False
        if self.lanes_in_use > SMALL_STEP or self.lanes_in_use * axis.size > memory_budget(program):
            return False
        if any(self._dim_along(o, axis) is None or self.depths[o.buffer] <= level for o in program.outputs):
            return False
        # Under `vmap` a branch that differs between programs runs both ways, so skipped steps would not be free.
        heavy = (op for op in walk(program.body) if any(inner.name in ("dot", "loop", "while") for inner in walk([op])))
        deciding = [x for op in heavy if op.regions for x in op.inputs]
        used: set[Any] = {*deciding, *(x for op in needed(program.body, lambda op: False, deciding) for x in op.uses())}
        return axis.id not in used

    def _vmap(self, axis: Axis, run: Any) -> None:
        assert axis.size is not None
        cut = {o: dim for o in self.program.operands if (dim := self._dim_along(o, axis)) is not None}
        keys, outputs = [self.arrays[o.buffer] for o in cut], self.program.outputs
        arrays = [self.held[key] for key in keys]
        arrays = [
            x.reshape(*x.shape[:dim], axis.size, -1 if x.size else 0, *x.shape[dim + 1 :])
            for x, dim in zip(arrays, cut.values())
        ]
        results = [self.arrays[o.buffer] for o in outputs] + [RECORD] * (RECORD in self.held)

        def one(index: Array, *blocks: Array) -> list[Array]:
            outer, self.held = self.held, self.held | dict(zip(keys, blocks))
            run(index)
            found, self.held = [self.held[key] for key in results], outer
            return found

        self.split |= {(o.buffer, dim) for o, dim in cut.items()}
        self.lanes_in_use *= axis.size
        out_axes = [cut[o] for o in outputs] + [0] * (RECORD in self.held)
        values = jax.vmap(one, (0, *cut.values()), out_axes)(jnp.arange(axis.size, dtype=INT), *arrays)
        for key, x in zip(results, values):
            self.held[key] = x[jnp.argmin(x[:, 0])] if key is RECORD else x.reshape(self.held[key].shape)
