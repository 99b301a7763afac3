"""An aliased input that is read where an earlier step has written the output, which is the same memory."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from safepallas.analysis.footprints import Cells, blocks_of, describe_cell
from safepallas.analysis.kleene import YES
from safepallas.analysis.questions import Answers
from safepallas.analysis.regions import inside, is_quiet
from safepallas.analysis.skeleton import Skeleton
from safepallas.checks.faults import Checker, Fault, check, in_program
from safepallas.errors import RaceError, SafetyError
from safepallas.ir.blocks import at_visit_end, block_start, place_blocks
from safepallas.ir.program import BOOL, WRITES, Atom, Buffer, Op, Operand, Program, Space, Span, View, walk

_MOST_STEPS = 2**15
_REMEDY = "Leave it out of `input_output_aliases` for the old values, or keep the new ones in a scratch."


def _summary(source: Operand, output: Operand) -> str:
    return f"`{source.buffer.name}` is read where an earlier step has written `{output.buffer.name}`, its alias."


def _in_place(operand: Operand) -> bool:
    return operand.buffer.space is Space.GLOBAL


def _check(program: Program, skeleton: Skeleton, source: Operand, output: Operand, errors: list[SafetyError]) -> bool:
    """Returns whether the positions of the blocks decide it."""
    loads = [op for op in walk(program.body) if op.name == "load" and op.view.buffer is source.buffer]
    read, written = (blocks_of(program, skeleton, operand, every=True) for operand in (source, output))
    if read is None or written is None:
        return False
    grid, cells = [axis.size or 0 for axis in program.axes], Cells(output.shape, [read, written])
    if not cells.tractable:
        return False
    loops = tuple(range(len(grid), skeleton.rank))
    reading = np.stack([np.broadcast_to((skeleton.paths[op] == YES).any(loops), grid).ravel() for op in loads])
    stale = np.zeros([len(cuts) - 1 for cuts in cells.cuts], bool)
    for step in range(1, program.size):
        if (written.starts[step] != written.starts[step - 1]).any():
            stale[cells.within(written, step - 1)] = True
        fetches = (read.starts[step] != read.starts[step - 1]).any()
        if fetches and reading[:, step].any() and stale[where := cells.within(read, step)].any():
            seen = np.zeros_like(stale)
            seen[where] = stale[where]
            name, ids = source.buffer.name, [int(index) for index in read.ids[step]]
            detail = (
                f"{in_program(program.axes, ids)} its block holds {describe_cell(name, cells.first(seen))}. "
                "Blocks are fetched ahead of the steps that use them, so it may see either value."
            )
            line = loads[reading[:, step].argmax()].source.line
            errors.append(RaceError(_summary(source, output), line, detail, _REMEDY))
            break
    return True


def shared_memory(program: Program) -> list[tuple[Operand, Operand]]:
    """Each input that is read, with an output that is the same memory seen through other blocks."""
    loaded = {op.view.buffer for op in walk(program.body) if op.name == "load" and not is_quiet(op)}
    return [
        (source, output)
        for output in program.outputs
        for source in program.operands
        if source.result is None and source.buffer in loaded and source.argument == output.argument
        if source.block != output.block or _in_place(source) or _in_place(output)
    ]


def check_aliases(program: Program, skeleton: Skeleton, errors: list[SafetyError]) -> set[Buffer]:
    """Checks what the positions of blocks show. Returns the inputs that are left for a run to check."""
    undecided = set()
    for source, output in shared_memory(program):
        blocked = not _in_place(source) and not _in_place(output) and program.size <= _MOST_STEPS
        if not (blocked and _check(program, skeleton, source, output, errors)):
            undecided.add(source.buffer)
    return undecided


class _Overwritten(Checker):
    """Keeps a ledger of the elements that an output has written, and looks at it when the input is fetched."""

    def __init__(self, program: Program, source: Operand, output: Operand, answers: Answers | None) -> None:
        super().__init__(program, answers)
        self.source, self.output = source, output
        self.ledger = Buffer(output.buffer.name, output.shape, BOOL, Space.BLOCK)
        self.fetched = Buffer(source.buffer.name, source.buffer.shape, BOOL, Space.BLOCK)
        """For a blocked input, the ledger's lanes as they were when the block was fetched."""

    def _block(self, operand: Operand) -> View:
        spans = (Span(block_start(self.b, dim), None if dim.squeezed else dim.size) for dim in operand.block)
        return View(self.ledger, tuple(spans))

    def _lanes_of(self, shadow: Buffer, op: Op) -> View:
        return View(shadow, tuple(span._replace(length=None) for span in self.view(op.view).spans))

    def _written(self, view: View) -> Atom:
        return self.b.all_of(self.b.load(view, quiet=True), self.lanes.mask(inside(self.lanes, view), view.shape))

    def _fetch(self, source: Operand) -> None:
        self.b.store(View.of(self.fetched), self._written(self._block(source)), quiet=True)

    def default(self, op: Op, *inputs: Atom) -> list[Atom]:
        if op.name == "load" and op.view.buffer is self.source.buffer and not is_quiet(op):

            def describe(where: str) -> Sequence[str]:
                detail = f"{where} it may see either value, since blocks are fetched early and written back late."
                return _summary(self.source, self.output), detail, _REMEDY

            written = self._written(self._lanes_of(self.ledger if _in_place(self.source) else self.fetched, op))
            self.forbid(op, Fault(RaceError, op.source, describe), self.b.any(self.b.all_of(written, inputs[0])))
        elif op.name in WRITES and op.view.buffer is self.output.buffer and _in_place(self.output) and not is_quiet(op):
            self.b.store(self._lanes_of(self.ledger, op), True, inputs[0], quiet=True)
        return self.copy(op, inputs)

    def rewrite(self) -> Program:
        placed, rest = place_blocks(self)
        source, output = (placed.operand_of[operand.buffer] for operand in (self.source, self.output))
        if not _in_place(source):
            self.b.when(at_visit_end(self.b, placed, source, -1), partial(self._fetch, source))
        self.run(rest)
        if not _in_place(output):
            leaving = at_visit_end(self.b, placed, output, 1)
            self.b.when(leaving, lambda: self.b.store(self._block(output), True, quiet=True))
        scratch = placed.scratch if _in_place(source) else (*placed.scratch, self.fetched)
        return self.result(scratch=scratch, ledgers=(*placed.ledgers, self.ledger))


def guard_aliases(program: Program, undecided: Collection[Buffer], errors: list[SafetyError]) -> Program:
    for source, output in shared_memory(program) if undecided else ():
        if source.buffer in undecided:
            program = check(program, partial(_Overwritten, program, source, output), errors)
    return program
