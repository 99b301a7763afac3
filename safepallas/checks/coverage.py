"""Coverage: part of an output that is never written, and the ragged tail of an input that is never read."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from safepallas.analysis.footprints import Boxes, Cells, blocks_of, counting_axes, describe_cell, windows_of
from safepallas.analysis.predicates import Predicate
from safepallas.analysis.skeleton import Skeleton
from safepallas.checks.faults import Fault, check
from safepallas.checks.taint import Taint
from safepallas.checks.visits import Visits
from safepallas.errors import CoverageError, SafetyError
from safepallas.ir.program import WRITES, Atom, Const, Op, Operand, Program, Space, View, walk


def _remedy(program: Program, name: str) -> str:
    if program.typed:
        return f'Store to every lane, or pass `init={{"{name}": ...}}` to say what the rest holds.'
    return "Store to every lane, or alias the output to an input that holds the rest."


class _Unwritten(Taint):
    """Any store clears it, and it goes nowhere."""

    error = CoverageError

    def spread(self, sources: Collection[object]) -> set[object]:
        return set(sources)

    def on_load(self, op: Op, mask: Atom) -> list[Atom]:
        return self.copy(op, [mask])

    def stored(self, op: Op, view: View) -> Predicate:
        return False

    def describe_output(self, name: str, where: str, position: str) -> Sequence[str]:
        return (
            f"part of `{name}` is never written.",
            f"{where}, `{position}` is left as it was.",
            _remedy(self.program, name),
        )


def _gap(program: Program, operand: Operand, many: Sequence[Boxes | None], errors: list[SafetyError]) -> bool:
    """Reports a part of the output that no box holds. Returns False if only a run can tell."""
    known = [boxes for boxes in many if boxes is not None]
    if not (cells := Cells(operand.shape, known)).tractable:
        return False
    missed = np.asarray(
        sum((cells.total(boxes) for boxes in known), np.zeros([len(c) - 1 for c in cells.cuts], int)) == 0
    )
    if missed.any() and len(known) == len(many):
        name, blocked = operand.buffer.name, operand.buffer.space is not Space.GLOBAL
        stores = (op for op in walk(program.body) if op.name in WRITES and op.view.buffer is operand.buffer)
        grid = "Round the grid up with `pl.cdiv`, and see that the index map reaches every block."
        errors.append(
            CoverageError(
                f"part of `{name}` is never written.",
                (operand if blocked else next(stores, operand)).source.line,
                f"No program {'has a block that holds' if blocked else 'writes'} "
                f"{describe_cell(name, cells.first(missed))}, and `{name}` has shape {operand.shape}.",
                (f"Make the window reach every block, or make `{name}` an `InOut`." if program.typed else grid)
                if blocked
                else _remedy(program, name),
            )
        )
    return not missed.any() or len(known) == len(many)


def _check_tail(program: Program, skeleton: Skeleton, operand: Operand, errors: list[SafetyError]) -> None:
    for dim, (block, size) in enumerate(zip(operand.block, operand.shape)):
        if not block.aligned or isinstance(block.index, Const) or not block.size or not size % block.size:
            continue
        indices, whole, name = skeleton.read(block.index), size // block.size, operand.buffer.name
        if indices is None or [n for n in indices.shape if n > 1] == [whole + 1]:
            continue  # the grid is rounded up already, and this is a neighbour's block, such as `max(i - 1, 0)`
        if whole and np.array_equal(np.unique(indices), np.arange(whole)):
            errors.append(
                CoverageError(
                    f"the grid stops short of the last {size % block.size} elements of `{name}` along dimension {dim}.",
                    program.source.line,
                    f"It takes all {whole} whole blocks of {block.size}, and `{name}` has {size}.",
                    f"Round the grid up with `pl.cdiv({size}, {block.size})`; the edge is masked for you. "
                    "To drop the tail, slice the array first.",
                )
            )


class _Unvisited(Visits):
    def finish(self, operand: Operand, seen: View) -> None:
        name, missed = operand.buffer.name, self.lanes.flag(self.b.equal(self.b.load(seen, quiet=True), 0))

        def describe(where: str, *cell: int) -> Sequence[str]:
            position = ", ".join(str(index * unit) for index, unit in zip(cell, self.units(operand)))
            remedy = f"Make `{name}` an `InOut`" if self.program.typed else "Alias the output to an input"
            return (
                f"part of `{name}` is never written.",
                f"No program has a block that holds `{name}[{position}]`.",
                f"Visit every block. Or: {remedy}, whose contents then stay.",
            )

        shape = seen.shape
        self.forbid(
            operand,
            Fault(CoverageError, operand.source, describe),
            self.lanes.ever(missed, shape),
            lambda: self.first_lane(missed, shape),
            True,
        )


def check_grid_coverage(
    program: Program, skeleton: Skeleton, in_place: bool, errors: list[SafetyError]
) -> list[Operand]:
    """Checks what the positions of blocks and windows show. Returns the outputs that are left for a run to check."""
    undecided = []
    for operand in (o for o in program.operands if (o.buffer.space is Space.GLOBAL) == in_place):
        if operand.result is None and not program.typed:
            _check_tail(program, skeleton, operand, errors)
        elif operand.argument is None and 0 not in operand.shape:
            writes = [op for op in walk(program.body) if op.name in WRITES and op.view.buffer is operand.buffer]
            if not in_place and counting_axes(program, operand) is not None:
                continue
            many = (
                [windows_of(program, skeleton, op) for op in writes]
                if in_place
                else [blocks_of(program, skeleton, operand)]
            )
            undecided += [] if _gap(program, operand, many, errors) else [operand]
    return undecided


def _tiled_by_windows(program: Program, operand: Operand) -> bool:
    """Whether every program has the whole output and their windows fill it, which spares following each lane."""
    writes = [op for op in walk(program.body) if op.name in WRITES and op.view.buffer is operand.buffer]
    if counting_axes(program, operand) != [] or any(op.view.is_whole for op in writes):
        return False
    skeleton = Skeleton(program.axes, program.body)
    many = [windows_of(program, skeleton, op) for op in writes if len(op.view.spans) == len(operand.shape)]
    return _gap(program, operand, [*many, None], [])


def check_coverage(program: Program, undecided: Collection[Operand], errors: list[SafetyError]) -> Program:
    open_ = {operand.buffer for operand in undecided}
    fresh = [operand.buffer for operand in program.outputs if operand.argument is None and 0 not in operand.shape]
    covered = lambda o: o.buffer.space is Space.GLOBAL or _tiled_by_windows(program, o)
    if lanes := [buffer for buffer in fresh if buffer in open_ or not covered(program.operand_of[buffer])]:
        program = check(program, partial(_Unwritten, program, lanes), errors)
    if blocks := {buffer for buffer in open_ if buffer.space is not Space.GLOBAL}:
        program = check(program, partial(_Unvisited, program, blocks), errors)
    return program
