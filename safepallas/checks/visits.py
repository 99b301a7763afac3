"""Keeps a ledger of the blocks of an output that have been visited, for blocks that data places."""

from collections.abc import Collection
from functools import partial

from safepallas.analysis.questions import Answers
from safepallas.analysis.regions import inside
from safepallas.checks.faults import Checker
from safepallas.ir.blocks import at_visit_end, block_start, place_blocks
from safepallas.ir.program import INT, Atom, Buffer, Operand, Program, Space, Span, View, const


def owner_number(checker: Checker) -> Atom:
    """A number from 1 that programs share if they share all their parallel ids."""
    number: Atom = const(0)
    for axis in checker.program.axes:
        if axis.parallel:
            size = axis.size if axis.last is None else checker.b.add(checker.read(axis.last), 1)
            number = checker.b.add(checker.b.mul(number, size or 1), axis.id)
    return checker.b.add(number, 1)


class Visits(Checker):
    def __init__(self, program: Program, buffers: Collection[Buffer], answers: Answers | None) -> None:
        super().__init__(program, answers)
        self.buffers = buffers

    def units(self, operand: Operand) -> list[int]:
        """How many elements a cell of the ledger spans along each dimension."""
        return [block.size if block.aligned else 1 for block in operand.block]

    def arrive(self, operand: Operand, earlier: Atom) -> None:
        """Called at the first of a run of visits, with the number of the earlier visitor of each cell, or 0."""

    def finish(self, operand: Operand, seen: View) -> None:
        """Called after the grid."""

    def _visit(self, operand: Operand, ledger: Buffer) -> None:
        spans = (
            Span(block.index, 1) if block.aligned else Span(block_start(self.b, block), block.size)
            for block in operand.block
        )
        view = View(ledger, tuple(spans))
        within = self.lanes.mask(inside(self.lanes, view), view.shape)
        self.arrive(operand, self.b.select(within, self.b.load(view, quiet=True), 0))
        self.b.store(view, owner_number(self), quiet=True)

    def rewrite(self) -> Program:
        placed, rest = place_blocks(self)
        ledgers = {}
        for operand in placed.outputs:
            if operand.buffer in self.buffers:
                shape = tuple(-(-size // unit) for size, unit in zip(operand.shape, self.units(operand)))
                ledgers[operand] = Buffer(operand.buffer.name, shape, INT, Space.BLOCK)
                self.b.when(at_visit_end(self.b, placed, operand, -1), partial(self._visit, operand, ledgers[operand]))
        self.run(rest)
        epilogue = self.after_grid(self.finish(operand, View.of(ledger)) for operand, ledger in ledgers.items())  # type: ignore[func-returns-value]
        return self.result(ledgers=(*placed.ledgers, *ledgers.values()), epilogue=epilogue)
