"""Where a program stands: its ids, and the window of each array that a step of its loop sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from safepallas.ir.blocks import Replay, block_start, last_id
from safepallas.ir.builder import Builder
from safepallas.ir.program import (
    INT,
    ZERO,
    Atom,
    Axis,
    Buffer,
    Operand,
    Program,
    Span,
    Var,
    View,
    const,
    is_const,
    walk,
)
from safepallas.ir.prune import computing


def reuse(program: Program, operand: Operand) -> int:
    """For an input of a kernel with products, how many programs share each block. Otherwise 0."""
    if operand.buffer in program.mutable or not any(op.name == "matmul" for op in walk(program.body)):
        return 0
    used = _placing(program, operand)
    return math.prod(axis.size or 1 for axis in program.axes if axis.parallel and axis.id not in used)


def _placing(program: Program, operand: Operand) -> set[Atom]:
    """The values that the operand's block indices depend on."""
    indices = [dim.index for dim in operand.block]
    return {*indices, *(atom for op in walk(computing(program, indices)) for atom in op.uses())}


def _unravel(b: Builder, number: Atom, axes: Sequence[Axis], sizes: Sequence[Atom]) -> dict[Var, Atom]:
    ids: dict[Var, Atom] = {}
    for position, (axis, size) in reversed(list(enumerate(zip(axes, sizes)))):
        if is_const(size, 1) or all(is_const(outer, 1) for outer in sizes[:position]):
            ids[axis.id] = ZERO if is_const(size, 1) else number
        else:
            ids[axis.id], number = b.apply("rem", number, size), b.apply("div", number, size)
    return ids


class _Lookahead(Replay):
    """Copies the ops behind block indices. The tables that they read are never written."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid.program)
        self.b, self.arrays = grid.b, grid.arrays

    def view(self, view: View) -> View:
        return super().view(View(self.arrays.get(view.buffer, view.buffer), view.spans))


class Grid:
    """The parallel axes become one launch axis, whose only limit is 2**31. The sequential ones become one loop."""

    def __init__(self, b: Builder, program: Program, arrays: Mapping[Buffer, Buffer]) -> None:
        self.b, self.program, self.arrays = b, program, arrays
        parallel = [axis for axis in program.axes if axis.parallel]
        self.sequential = [axis for axis in program.axes if not axis.parallel]
        self.launch = Axis("program", math.prod(axis.size or 1 for axis in parallel), Var((), INT), True)
        self._fixed = _unravel(b, self.launch.id, parallel, [const(axis.size) for axis in parallel])
        lasts = self._evaluate([last_id(axis) for axis in self.sequential], self._fixed)
        self._sizes = [b.apply("max", b.add(last, 1), 1) for last in lasts]
        self.steps: Atom = const(1)
        for last in lasts:
            self.steps = b.mul(self.steps, b.apply("max", b.add(last, 1), 0))

    def ids(self, step: Atom) -> dict[Var, Atom]:
        return self._fixed | _unravel(self.b, step, self.sequential, self._sizes)

    def _evaluate(self, values: Sequence[Atom], ids: Mapping[Var, Atom]) -> list[Atom]:
        replay, source = _Lookahead(self), self.b.source
        replay.env.update(ids)
        replay.run(computing(self.program, values))
        self.b.source = source
        return [replay.read(value) for value in values]

    def _indices(self, operand: Operand, step: Atom) -> list[Atom]:
        return self._evaluate([dim.index for dim in operand.block], self.ids(step))

    def window(self, operand: Operand, step: Atom) -> View:
        placed = (replace(dim, index=index) for dim, index in zip(operand.block, self._indices(operand, step)))
        spans = (Span(block_start(self.b, dim), None if dim.squeezed else dim.size) for dim in placed)
        return View(self.arrays[operand.buffer], tuple(spans))

    def moves(self, operand: Operand) -> bool:
        """Whether the block may differ between steps."""
        used = _placing(self.program, operand)
        return any(axis.id in used and axis.size != 1 for axis in self.sequential)

    def changes(self, operand: Operand, step: Atom, direction: int) -> Atom:
        """Whether the step before (`direction` -1) or after (+1) has another block, or does not exist."""
        b = self.b
        other = b.clamp(b.add(step, direction), 0, b.sub(self.steps, 1))
        pairs = zip(self._indices(operand, step), self._indices(operand, other))
        return b.any_of(b.equal(step, other), *(b.apply("ne", *pair) for pair in pairs))
