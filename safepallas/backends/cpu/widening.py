"""Widens the block along an axis to the whole array, so that the axis has one program and no edge.

That is sound for a parallel axis along which the body is pointwise, and for a sequential one that the body only
reduces into accumulators (`merging.py`). Both need positions to be used only as `id * block + lane`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from safepallas.analysis.lanes import Lanes
from safepallas.backends.cpu.merging import only_accumulates
from safepallas.backends.cpu.threads import Thread, follow, input_key
from safepallas.ir.dims import signature
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.numerics import COMPARISONS
from safepallas.ir.program import (
    BOOL,
    TRUE,
    ZERO,
    Atom,
    Axis,
    Buffer,
    Const,
    Op,
    Program,
    Shape,
    Var,
    View,
    const,
    walk,
)
from safepallas.ir.prune import prune


def largest_value(program: Program) -> int:
    shapes = [var.shape for op in walk(program.body) for var in op.outputs] + [o.buffer.shape for o in program.outputs]
    return max(map(math.prod, shapes), default=1)


def memory_budget(program: Program) -> int:
    """The most lanes that a value may be widened to."""
    return max([2**22, *(math.prod(operand.shape) * 5 // 4 for operand in program.operands)])


class _Widen(Rewriter):
    def __init__(self, program: Program, thread: Thread, phases: set[Op]) -> None:
        super().__init__(program)
        self.thread, self.phases = thread, phases
        self.axes = [replace(axis, size=1) if axis is thread.axis else axis for axis in program.axes]
        self.lanes = Lanes(self.b, self.axes)
        self.env[thread.axis.id] = ZERO
        buffers = {view.buffer for op in walk(program.body) for view in op.views} | program.operand_of.keys()
        self.buffers = {b: replace(b, shape=self._shape(b, b.shape)) for b in buffers if b in thread.dims}

    def _shape(self, thing: Hashable, shape: Shape) -> Shape:
        return tuple(self.thread.size if dim == self.thread.dims.get(thing) else size for dim, size in enumerate(shape))

    def view(self, view: View) -> View:
        view, dim = super().view(view), self.thread.dims.get(view.buffer)
        spans = (span._replace(size=self.thread.size) if d == dim else span for d, span in enumerate(view.spans))
        return View(self.buffers.get(view.buffer, view.buffer), tuple(spans))

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op in self.phases:
            return TRUE
        inputs = tuple(
            Const(x.value, self._shape(input_key(op, number), op.inputs[number].shape)) if isinstance(x, Const) else x
            for number, x in enumerate(inputs)
        )
        wide = replace(op, outputs=tuple(Var(self._shape(var, var.shape), var.dtype) for var in op.outputs))
        if op.name == "gather":
            wide = replace(wide, params={**op.params, "slice_sizes": self._slice_sizes(op)})
        results = self.copy(wide, inputs)
        if op.name in COMPARISONS and isinstance(always := self.lanes.truth(results[0]), bool):
            return const(always, BOOL, wide.output.shape)
        return results

    def _slice_sizes(self, op: Op) -> Shape:
        sizes, dim = op.params["slice_sizes"], self.thread.dims.get(op.inputs[0])
        in_window = dim is not None and signature(op).dim_map(0)[dim] in op.params["dimension_numbers"].offset_dims
        return self._shape(op.inputs[0], sizes) if in_window else sizes

    def rewrite(self) -> Program:
        self.run(self.program.body)
        operands = []
        for operand in self.program.operands:
            buffer: Buffer = self.buffers.get(operand.buffer, operand.buffer)
            block = list(operand.block)
            if operand.buffer in self.buffers:
                dim = operand.kept_dims[self.thread.dims[operand.buffer]]
                block[dim] = replace(block[dim], size=self.thread.size, unit=self.thread.size, index=ZERO)
            operands.append(replace(operand, buffer=buffer, block=tuple(block)))
        scratch = tuple(self.buffers.get(buffer, buffer) for buffer in self.program.scratch)
        return prune(self.result(operands=operands, scratch=scratch, axes=self.axes))


def _widened(program: Program, axis: Axis) -> Program | None:
    if axis.size is None or program.ledgers or (thread := follow(program, axis)) is None:
        return None
    if axis.parallel:
        sound = not thread.combining and not thread.phases and all(o.buffer in thread.dims for o in program.outputs)
    else:
        sound = only_accumulates(program, thread)
    if not sound:
        return None
    wide = _Widen(program, thread, thread.phases).rewrite()
    return wide if largest_value(wide) <= max(memory_budget(program), largest_value(program)) else None


def widen(program: Program) -> Program:
    """Widens every axis that can be, innermost first."""
    for level in reversed(range(len(program.axes))):
        axis, inner = program.axes[level], program.axes[level + 1 :]
        if axis.parallel or all(other.size == 1 for other in inner):
            program = _widened(program, axis) or program
    return program
