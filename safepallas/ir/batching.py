"""Adds a leading parallel axis to a Program, which is what `vmap` means."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import compress

from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import INT, Axis, BlockDim, Operand, Program, Space, Span, Var, View


class _Batch(Rewriter):
    def __init__(self, program: Program, size: int, batched: Sequence[bool]) -> None:
        super().__init__(program)
        taken = sum(axis.name.startswith("vmap") for axis in program.axes)
        self.axis = Axis(f"vmap{taken or ''}", size, Var((), INT), parallel=True)
        self.size = size
        self.mapped = {
            o.buffer for o in program.operands if o.result is not None or (not o.constant and batched[o.argument or 0])
        }
        whole = (
            o.buffer
            for o in program.operands
            if o.buffer in self.mapped and (o.table or o.buffer.space is Space.GLOBAL)
        )
        self.grown = {buffer: replace(buffer, shape=(size, *buffer.shape)) for buffer in whole}

    def view(self, view: View) -> View:
        view = super().view(view)
        return (
            View(self.grown[view.buffer], (Span(self.axis.id, None), *view.spans))
            if view.buffer in self.grown
            else view
        )

    def _operand(self, operand: Operand) -> Operand:
        if operand.buffer not in self.mapped:
            return operand
        grown = self.grown.get(operand.buffer)
        block = BlockDim(self.size, unit=self.size) if grown else BlockDim(1, self.axis.id, squeezed=True)
        return replace(
            operand, buffer=grown or operand.buffer, shape=(self.size, *operand.shape), block=(block, *operand.block)
        )

    def rewrite(self) -> Program:
        self.run(self.program.body)
        return self.result(
            operands=list(map(self._operand, self.program.operands)), axes=(self.axis, *self.program.axes)
        )


def batch(program: Program, size: int, batched: Sequence[bool]) -> Program:
    """Every output gains a dimension, as do the arguments in `batched`, which must include all that are written."""

    @cache
    def tangents(varying: tuple[bool, ...]) -> Program | None:
        each = program.tangents and program.tangents(varying)
        return each and batch(each, size, (*batched, *compress(batched, varying)))

    return replace(_Batch(program, size, batched).rewrite(), tangents=tangents)
