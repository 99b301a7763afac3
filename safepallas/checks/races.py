"""Races: results that would depend on the order in which programs run."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from safepallas.analysis.footprints import Boxes, Cells, blocks_of, describe_cell, has_own_blocks, holding, windows_of
from safepallas.analysis.predicates import both
from safepallas.analysis.questions import Answers
from safepallas.analysis.regions import Shadow, inside, is_quiet
from safepallas.analysis.skeleton import Skeleton
from safepallas.checks.faults import Checker, Fault, check, in_program
from safepallas.checks.visits import Visits, owner_number
from safepallas.errors import RaceError, SafetyError
from safepallas.ir.blocks import place_blocks
from safepallas.ir.program import ACCESSES, INT, WRITES, Atom, Buffer, Const, Op, Operand, Program, Space, walk
from safepallas.ir.prune import needed


def _way(op: Op) -> str:
    """How an access touches memory: "load", "store", or an atomic's kind."""
    return op.params["kind"] if op.name == "atomic" else op.name


def _conflict(one: str, other: str) -> bool:
    """Loads commute with each other, and so do atomics of one kind."""
    return one != other or one == "store"


def _serialise(program: Program) -> str:
    if program.typed:
        return "Name the axis in `sequential=`, use an atomic, or give each program its own part."
    return 'Mark the axis "arbitrary" in `dimension_semantics`, or give each program its own part.'


def _name(program: Program, ids: np.ndarray) -> str:
    return in_program(program.axes, [int(index) for index in ids]).removeprefix("In ")


def _reorder(program: Program) -> str:
    where = "`block`" if program.typed else "the grid"
    return f"Order the axes of {where} so that those that share a block come last, and sort any table that places it."


def overlap(program: Program, operand: Operand, accesses: Sequence[tuple[str, Boxes]]) -> tuple[str, ...] | None:
    """Describes two parallel programs whose accesses to a cell conflict: empty if none do, None if unknown."""
    if not (cells := Cells(operand.shape, [boxes for _, boxes in accesses])).tractable:
        return None
    # A cell's owners are all one if their variance is zero.
    count, total, squares = (
        sum(cells.total(boxes, boxes.owners**power) for _, boxes in accesses) for power in range(3)
    )
    has = {way: sum(cells.total(boxes) for own, boxes in accesses if own == way) > 0 for way, _ in accesses}
    clashes = sum(has[one] & has[other] for one in has for other in has if _conflict(one, other)) > 0
    raced = np.asarray((count * squares != total * total) & clashes)
    if not raced.any():
        return ()
    cell = cells.first(raced)
    programs = {
        int(boxes.owners[i]): boxes.ids[i]
        for _, boxes in accesses
        for i in holding(boxes, cell)[[0, -1][: len(holding(boxes, cell))]]
    }
    one, other = (_name(program, ids) for ids in list(programs.values())[:2])
    name = operand.buffer.name
    return (
        f"parallel programs overlap in a write to `{name}`.",
        f"Both {one} and {other} have {describe_cell(name, cell)}.",
        _serialise(program),
    )


def revisit(program: Program, operand: Operand, boxes: Boxes) -> tuple[str, ...]:
    """Describes a block that is left and then visited again, if one is."""
    arrivals = np.flatnonzero(np.r_[True, (boxes.starts[1:] != boxes.starts[:-1]).any(1)][: len(boxes.starts)])
    keys = np.zeros(len(arrivals), np.int64)
    for column in boxes.starts[arrivals].T if len(arrivals) else ():
        keys = keys * (np.ptp(column) + 1) + column - column.min()
    firsts = np.unique(keys, return_index=True)[1]
    if len(firsts) == len(keys):
        return ()
    again = np.setdiff1d(np.arange(len(keys)), firsts)[0]
    earlier, later = arrivals[np.argmax(keys == keys[again])], arrivals[again]
    name, cell = (
        operand.buffer.name,
        [(start, start + size) for start, size in zip(boxes.starts[later], boxes.sizes[later])],
    )
    return (
        f"a block of `{name}` is revisited out of turn.",
        f"{describe_cell(name, cell)} is written back after {_name(program, boxes.ids[earlier])}, "
        f"and {_name(program, boxes.ids[later])} comes back to it.",
        _reorder(program),
    )


def _accesses(program: Program, buffer: Buffer) -> list[Op]:
    return [op for op in walk(program.body) if op.name in ACCESSES and op.view.buffer is buffer and not is_quiet(op)]


def serves_as_scratch(program: Program, operand: Operand) -> bool:
    """Whether an output of a `pallas_call` is only working memory for the other outputs, as older kernels have it.

    Each parallel program must then start it afresh, and the back ends run them in turn.
    """
    if program.typed or operand.argument is not None or not all(isinstance(b.index, Const) for b in operand.block):
        return False
    others = {other.buffer for other in program.outputs} - {operand.buffer}
    feeding = needed(program.body, lambda op: op.name in WRITES and op.view.buffer in others)
    return any(op.name == "load" and op.view.buffer is operand.buffer for op in feeding)


def check_grid_races(program: Program, skeleton: Skeleton, in_place: bool, errors: list[SafetyError]) -> list[Operand]:
    """Checks what the positions of blocks and windows show. Returns the outputs that are left for a run to check."""
    undecided, parallel = [], any(axis.parallel and axis.size != 1 for axis in program.axes)
    for operand in (o for o in program.outputs if (o.buffer.space is Space.GLOBAL) == in_place):
        ops, source = _accesses(program, operand.buffer), operand.source
        only_atomics = {op.name for op in ops} == {"atomic"} and (not in_place or len(set(map(_way, ops))) == 1)
        found: tuple[str, ...] | None = ()
        if not in_place:
            if has_own_blocks(program, operand):
                continue
            if (boxes := blocks_of(program, skeleton, operand)) is None:
                found = None
            elif 0 not in operand.shape and not serves_as_scratch(program, operand):
                found = (parallel and not only_atomics and overlap(program, operand, [("store", boxes)])) or revisit(
                    program, operand, boxes
                )
        elif parallel and not only_atomics and any(op.name in WRITES for op in ops):
            many = [(_way(op), boxes) for op in ops if (boxes := windows_of(program, skeleton, op))]
            found = overlap(program, operand, many) if many else ()
            found = found or (None if len(many) < len(ops) else found)
            source = next(op.source for op in ops if op.name in WRITES)
        if found:
            errors.append(RaceError(found[0], source.line, *found[1:]))
        undecided += [operand] if found is None else []
    return undecided


class _Revisits(Visits):
    def arrive(self, operand: Operand, earlier: Atom) -> None:
        name, b = operand.buffer.name, self.b

        def describe(where: str, same_owner: int, *indices: int) -> Sequence[str]:
            detail = f"{where} its block index is {list(indices)}, which an earlier program has had."
            if same_owner:
                return f"a block of `{name}` is revisited out of turn.", detail, _reorder(self.program)
            return f"parallel programs overlap in a write to `{name}`.", detail, _serialise(self.program)

        others = b.any(b.all_of(b.apply("ne", earlier, 0), b.apply("ne", earlier, owner_number(self))))
        failed = b.any(b.apply("ne", earlier, 0)) if all(block.aligned for block in operand.block) else others
        numbers = lambda: [b.negate(others), *(block.index for block in operand.block)]
        self.forbid(operand.buffer, Fault(RaceError, operand.source, describe), failed, numbers)


class _Owners(Checker):
    """Records who has touched each element in each way: nobody (0), one parallel program, or several (-1)."""

    def __init__(self, program: Program, buffers: Collection[Buffer], answers: Answers | None) -> None:
        super().__init__(program, answers)
        self.ledgers = {
            (buffer, _way(op)): Shadow(buffer, frozenset(range(len(buffer.shape))), INT, Space.BLOCK)
            for buffer in buffers
            for op in _accesses(program, buffer)
        }

    def default(self, op: Op, *inputs: Atom) -> list[Atom]:
        if op.name in ACCESSES and (op.view.buffer, _way(op)) in self.ledgers and not is_quiet(op):
            self._touch(op, inputs[0])
        return self.copy(op, inputs)

    def _touch(self, op: Op, mask: Atom) -> None:
        b, view, me, name = self.b, self.view(op.view), owner_number(self), op.view.buffer.name
        way = _way(op)
        touched = both(self.lanes.truth(mask), inside(self.lanes, view))

        def foreign(kind: str) -> Atom:
            owners = self.ledgers[view.buffer, kind].load(self.lanes, view)
            return b.all_of(b.apply("ne", owners, 0), b.apply("ne", owners, me))

        def describe(where: str, *position: int) -> Sequence[str]:
            detail = (
                f"{where} lane {list(position)} of this access touches an element that another program has touched."
            )
            return f"parallel programs overlap in a write to `{name}`.", detail, _serialise(self.program)

        clashes = b.any_of(*(foreign(kind) for x, kind in self.ledgers if x is view.buffer and _conflict(way, kind)))
        raced = both(self.lanes.truth(b.broadcast(clashes, view.shape)), touched)
        self.forbid(
            op,
            Fault(RaceError, op.source, describe),
            self.lanes.ever(raced, view.shape),
            lambda: self.first_lane(raced, view.shape),
            True,
        )
        self.ledgers[view.buffer, way].store(self.lanes, view, b.select(foreign(way), -1, me), touched)

    def rewrite(self) -> Program:
        placed, rest = place_blocks(self)
        self.run(rest)
        return self.result(ledgers=(*placed.ledgers, *(shadow.buffer for shadow in self.ledgers.values())))


def guard_races(program: Program, undecided: Collection[Operand], errors: list[SafetyError]) -> Program:
    for kind, in_place in ((_Revisits, False), (_Owners, True)):
        if buffers := [o.buffer for o in undecided if (o.buffer.space is Space.GLOBAL) == in_place]:
            program = check(program, partial(kind, program, buffers), errors)
    return program
