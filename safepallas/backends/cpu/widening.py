"""Widens the block along an axis to the whole array, so that the axis has one program and no edge.

That is sound for a parallel axis along which the body is pointwise, and for a sequential one that the body only
reduces into accumulators (`merging.py`). Both need positions to be used only as `id * block + lane`.
"""

import math
from dataclasses import replace

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.scalars import Scalars
from safepallas.analysis.threads import Thread, follow
from safepallas.analysis.unsharing import unshare
from safepallas.backends.cpu import budgets
from safepallas.backends.cpu.batches import choose_batches, has_loop
from safepallas.backends.cpu.budgets import largest_value
from safepallas.backends.cpu.merging import only_accumulates
from safepallas.backends.cpu.overhang import Overhang
from safepallas.ir.numerics import COMPARISONS
from safepallas.ir.program import (
    BOOL,
    INT,
    TRUE,
    ZERO,
    Atom,
    Axis,
    BlockDim,
    Op,
    Program,
    Var,
    const,
    is_const,
)
from safepallas.resizing import Resize


class _Widen(Resize):
    """Covers the axis with `count` equal chunks. The last overlaps the one before, so that none has an edge."""

    def __init__(self, program: Program, thread: Thread, count: int) -> None:
        self.axis = replace(thread.axis, size=count, id=Var((), INT))
        axes = [self.axis if axis is thread.axis else axis for axis in program.axes]
        super().__init__(program, thread, -(-thread.size // count), ZERO, axes)
        self.lanes = Lanes(self.b, self.axes)
        self.overhang = Overhang(program, thread)
        self.overhang.b, self.overhang.env = self.b, self.env
        self.env[thread.axis.id] = ZERO
        if count > 1:
            self.index = self.b.apply("min", self.b.mul(self.axis.id, self.block), thread.size - self.block)

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op in self.thread.phases:
            return TRUE
        results = self.resized(op, inputs)
        if op in self.thread.combining:
            return self.overhang.added_to(results[0], op)
        if op.name == "iota" and self.thread.dims.get(op.output) == op.params["axis"]:
            return self.b.add(results[0], self.index)
        if op.name in COMPARISONS and isinstance(always := self.lanes.truth(results[0]), bool):
            return const(always, BOOL, results[0].shape)
        return results

    def rewrite(self) -> Program:
        program = super().rewrite()

        def by_element(block: BlockDim) -> BlockDim:
            return replace(block, unit=1) if block.index is self.index and self.axis.size != 1 else block

        return replace(
            program, operands=tuple(replace(o, block=tuple(map(by_element, o.block))) for o in program.operands)
        )


def _widened(program: Program, axis: Axis, most_lanes: float) -> Program | None:
    if axis.size is None or program.ledgers or (thread := follow(program, axis)) is None:
        return None
    if axis.parallel:
        sound = not thread.combining and not thread.phases and all(o.buffer in thread.dims for o in program.outputs)
    else:
        sound = only_accumulates(program, thread)
    if not sound:
        return None
    wide = _Widen(program, thread, 1).rewrite()
    count = min(math.ceil(largest_value(wide) / most_lanes), axis.size or 1)
    # Chunks overlap, which an update in place would apply twice.
    if count > 1 and axis.parallel and all(operand.argument is None for operand in program.outputs):
        return _Widen(program, thread, count).rewrite()
    return wide if budgets.fits_memory(wide) or largest_value(wide) <= largest_value(program) else None


def _widen_all(program: Program, most_lanes: float) -> Program:
    """Inner axes first. A sequential axis has a second turn, since its masks may have gone with the other edges."""
    levels = list(reversed(range(len(program.axes))))
    for turn, level in enumerate(levels * 2):
        if turn >= len(levels) and (program.axes[level].parallel or program.axes[level].size == 1):
            continue
        if program.axes[level].parallel or all(inner.size == 1 for inner in program.axes[level + 1 :]):
            apart = unshare(program)
            program = _widened(apart, apart.axes[level], most_lanes) or program
    return program


def _cropped(program: Program, width: int, size: int) -> Program:
    """Narrows blocks of this width on dimensions of this smaller size, by giving them an axis of one step."""
    axis, scalars = Axis("", 1, Var((), INT), parallel=False), Scalars(program.definitions, program.axes)

    def place(block: BlockDim, n: int) -> BlockDim:
        chosen = (block.size, n) == (width, size) and block.aligned and scalars.range(block.index) == (0, 0)
        return replace(block, index=axis.id, unit=width) if chosen else block

    operands = tuple(replace(o, block=tuple(map(place, o.block, o.shape))) for o in program.operands)
    trial = unshare(replace(program, axes=(*program.axes, axis), operands=operands))
    narrow = _widened(trial, trial.axes[-1], math.inf)
    return replace(narrow, axes=narrow.axes[:-1]) if narrow else program


def widen(program: Program) -> Program:
    """Widens every axis that can be: to the whole array if no loop is then left, and else to fit the cache."""
    fixed = ((b.size, n) for o in program.operands for b, n in zip(o.block, o.shape) if is_const(b.index, 0))
    for width, size in dict.fromkeys(fixed):
        program = _cropped(program, width, size) if 0 < size < width else program
    whole = _widen_all(program, math.inf)
    batches = choose_batches(whole)
    looping = has_loop(whole) or any(axis.size != batches.get(axis, 1) for axis in whole.axes)
    return _widen_all(program, budgets.IN_CACHE) if looping else whole
