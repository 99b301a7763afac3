"""Widens the block along an axis to the whole array, so that the axis has one program and no edge.

That is sound for a parallel axis along which the body is pointwise, and for a sequential one that the body only
reduces into accumulators (`merging.py`). Both need positions to be used only as `id * block + lane`.
"""

from __future__ import annotations

import math
from dataclasses import replace

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.resizing import Resize
from safepallas.analysis.threads import Thread, follow
from safepallas.backends.cpu.merging import only_accumulates
from safepallas.ir.numerics import COMPARISONS
from safepallas.ir.program import (
    BOOL,
    TRUE,
    ZERO,
    Atom,
    Axis,
    Op,
    Program,
    const,
    walk,
)


def largest_value(program: Program) -> int:
    shapes = [var.shape for op in walk(program.body) for var in op.outputs] + [o.buffer.shape for o in program.outputs]
    return max(map(math.prod, shapes), default=1)


def memory_budget(program: Program) -> int:
    """The most lanes that a value may be widened to."""
    return max([2**22, *(math.prod(operand.shape) * 5 // 4 for operand in program.operands)])


class _Widen(Resize):
    def __init__(self, program: Program, thread: Thread, phases: set[Op]) -> None:
        axes = [replace(axis, size=1) if axis is thread.axis else axis for axis in program.axes]
        super().__init__(program, thread, thread.size, ZERO, axes)
        self.phases = phases
        self.lanes = Lanes(self.b, self.axes)
        self.env[thread.axis.id] = ZERO

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op in self.phases:
            return TRUE
        results = self.resized(op, inputs)
        if op.name in COMPARISONS and isinstance(always := self.lanes.truth(results[0]), bool):
            return const(always, BOOL, results[0].shape)
        return results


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
