"""Gives blocks to an operand that is whole, where each program touches only the window that its id picks.

Kernels that index whole refs by hand can then be widened and batched like any other.
"""

import math
from collections import defaultdict
from dataclasses import replace

from safepallas.analysis.regions import is_quiet
from safepallas.analysis.scalars import Scalars
from safepallas.analysis.skeleton import Skeleton
from safepallas.checks.independence import with_independent_axes
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import ZERO, BlockDim, Buffer, Operand, Program, Space, Span, View, is_const, walk
from safepallas.ir.prune import prune


class _Block(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.scalars = Scalars(program.definitions, program.axes)
        views: dict[Buffer, list[View]] = defaultdict(list)
        for view in (view for op in walk(program.body) for view in op.views):
            views[view.buffer].append(view)
        late = {view.buffer for op in walk(program.epilogue) for view in op.views}
        self.blocked = {
            o.buffer: self._blocked(o, found)
            for o in program.operands
            if not (o.table or o.buffer in late or (o.result is None and o.buffer in program.mutable))
            and (found := self._blocks(o, views[o.buffer]))
        }

    def _block(self, span: Span, n: int) -> BlockDim | None:
        """The block that a span stands for, along a whole dimension of size `n`."""
        size, form = span.size or 1, self.scalars.linear(span.start)
        if span.start.shape or form is None or form.constant or span.stride != 1 or span.length or span.size == 0:
            return None
        for axis in self.program.axes:
            if form.terms == {axis.id: size} and axis.size and axis.size <= math.ceil(n / size):
                return BlockDim(size, axis.id, size, squeezed=span.size is None)
        return BlockDim(size, unit=size) if not form.terms and size > n > 0 else None

    def _blocks(self, operand: Operand, views: list[View]) -> dict[int, BlockDim]:
        """By dimension of the buffer."""
        found = {}
        for dim, kept in enumerate(operand.kept_dims):
            old, n = operand.block[kept], operand.shape[kept]
            if is_const(old.index, 0) and old.aligned and old.size == n:
                blocks = {self._block(view.spans[dim], n) for view in views}
                if len(blocks) == 1 and (block := blocks.pop()):
                    found[dim] = block
        return found

    def _blocked(self, operand: Operand, found: dict[int, BlockDim]) -> tuple[Operand, dict[int, BlockDim]]:
        block = list(operand.block)
        for dim, new in found.items():
            block[operand.kept_dims[dim]] = new
        shape = tuple(dim.size for dim in block if not dim.squeezed)
        buffer = replace(operand.buffer, shape=shape, space=Space.BLOCK)
        return replace(operand, buffer=buffer, block=tuple(block)), found

    def view(self, view: View) -> View:
        view = super().view(view)
        if view.buffer not in self.blocked:
            return view
        operand, found = self.blocked[view.buffer]
        kept = ((dim, span) for dim, span in enumerate(view.spans) if dim not in found or span.size is not None)
        return View(operand.buffer, tuple(Span(ZERO, span.size) if dim in found else span for dim, span in kept))

    def rewrite(self) -> Program:
        self.run(self.program.body)
        return self.result(operands=[self.blocked.get(o.buffer, [o])[0] for o in self.program.operands])


def with_blocks(program: Program) -> Program:
    if not (rewriter := _Block(program)).blocked:
        return program
    program = prune(rewriter.rewrite())
    # Programs that add into one window now share a block, so they are steps. Others may now prove to be independent.
    own = lambda axis: axis.size == 1 or all(any(b.index is axis.id for b in o.block) for o in program.outputs)
    parallel = next((i for i, axis in enumerate(program.axes) if not (axis.parallel and own(axis))), len(program.axes))
    program = program.with_parallel(parallel)
    # The checks' own records start afresh only where the axes that they were made for do.
    if any(op.name == "check" or is_quiet(op) for op in walk(program.body)):
        return program
    return with_independent_axes(program, Skeleton(program.axes, program.body))
