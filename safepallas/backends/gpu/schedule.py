"""Turns the grid into a launch and a loop, and blocks into windows of whole arrays.

Most blocks are never copied: an access to the block becomes an access to the array. A block is kept on chip if it is
prefetched, if it accumulates, or if the kernel may read back what it stored in the overhang.
"""

import itertools
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from safepallas.analysis.scalars import Scalars
from safepallas.backends import NO_FAULT, record_length
from safepallas.backends.gpu.grid import Grid
from safepallas.backends.gpu.pipeline import Pipeline, padded_shape
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import (
    INT,
    WRITES,
    ZERO,
    Atom,
    Buffer,
    Op,
    Operand,
    Program,
    Space,
    Span,
    View,
    is_const,
    walk,
)
from safepallas.ir.prune import keep, needed

_EFFECTS = frozenset({"prefetch", "arrival", "barrier", "print"})


class Choices(NamedTuple):
    """What shared memory is spent on, beyond what the kernel needs in order to be right."""

    prefetch_bytes: int
    cache: bool
    """Whether an input that is read more than once, or across its rows, is first copied on chip."""
    accumulate: bool
    """Whether every output that is read back stays on chip until its last visit."""


def schedule(program: Program, choices: Choices) -> Program:
    """The result's operands are whole arrays. Its outputs are the program's, then workspace, then the fault records.

    A traced size cannot size a launch, so such an axis runs in the loop, and so do those inside it.
    """
    fixed = itertools.takewhile(lambda axis: axis.parallel and axis.size is not None, program.axes)
    scheduled = _Scheduler(program.with_parallel(len(list(fixed))), choices).rewrite()

    def matters(op: Op) -> bool:
        return op.view.buffer.space is Space.GLOBAL if op.name in WRITES else op.name in _EFFECTS

    return replace(scheduled, body=keep(scheduled.body, needed(scheduled.body, matters)))


def _feeds_only_itself(program: Program, buffer: Buffer) -> bool:
    """Whether each lane that is loaded from the buffer affects nothing but the same lane of the buffer."""
    users: dict[Atom, list[Op]] = defaultdict(list)
    for op in walk(program.body):
        for atom in op.uses():
            users[atom].append(op)
    for load in (op for op in walk(program.body) if op.name == "load" and op.view.buffer is buffer):
        reached: list[Atom] = [load.output]
        for value in reached:
            for op in users[value]:
                if op.name in ELEMENTWISE or (op.name == "matmul" and value not in op.inputs[:2]):
                    reached += [var for var in op.outputs if var not in reached]
                elif op.name != "store" or op.view != load.view or op.view.gather_shape:
                    return False
    return True


class _Scheduler(Rewriter):
    def __init__(self, program: Program, choices: Choices) -> None:
        super().__init__(program)
        self.choices, self.facts = choices, Scalars(program.definitions, program.axes)
        self.results = itertools.count(len(program.outputs))
        self.operands: list[Operand] = []
        arrays = {operand.buffer: self.array_of(operand) for operand in program.operands}
        self.b.constant_buffers = {operand.buffer for operand in self.operands if operand.result is None}
        self.grid = Grid(self.b, program, arrays)
        self.pipeline = Pipeline(self.grid, self.facts, choices.prefetch_bytes)
        self.windows: dict[Buffer, View] = {}
        """Where each buffer lies, unless it stands for itself."""
        self.record: list[View] = []

    def array_of(self, operand: Operand) -> Buffer:
        buffer, result = operand.buffer, operand.result
        if result is None and buffer in self.program.mutable and buffer.space is Space.GLOBAL:
            result = next(self.results)  # the caller's array must not change
        array = replace(buffer, shape=padded_shape(self.program, operand), space=Space.GLOBAL)
        self.operands.append(Operand.whole(array, operand.argument, result))
        return array

    def workspace(self, buffer: Buffer) -> View:
        """Room in global memory that belongs to this program alone."""
        array = replace(buffer, shape=(self.grid.launch.size or 1, *buffer.shape))
        self.operands.append(Operand.whole(array, None, next(self.results)))
        return View(array, (Span(self.grid.launch.id, None), *View.of(buffer).spans))

    def overhangs(self, operand: Operand) -> bool:
        for dim, size in zip(operand.block, operand.shape):
            low, high = (index * dim.unit + dim.offset for index in self.facts.range(dim.index))
            if (dim.offset or dim.unit != dim.size or size % dim.size) and (low < 0 or high + dim.size > size):
                return True
        return False

    def stays_on_chip(self, operand: Operand) -> bool:
        buffer, body = operand.buffer, self.program.body
        if buffer not in self.program.mutable or buffer.space is Space.GLOBAL:
            return False
        if operand.result is None:
            return True
        accesses = lambda ops: [op.name for op in walk(ops) if op.views and op.view.buffer is buffer]
        names = accesses(body)
        repeated = not is_const(self.grid.steps, 1) or accesses(op for op in walk(body) if op.name in ("loop", "while"))
        if "load" not in (names if repeated else itertools.dropwhile("load".__eq__, names)):
            return False  # it never reads what it wrote
        if self.choices.accumulate and repeated:
            return True
        return self.overhangs(operand) and not _feeds_only_itself(self.program, buffer)

    def view(self, view: View) -> View:
        view = super().view(view)
        if view.buffer not in self.windows:
            return view
        window, inner = self.windows[view.buffer], iter(view.spans)
        moved = lambda span, start: Span(self.b.add(span.start, start), span.size, span.stride)
        return View(window.buffer, tuple(s if s.size is None else moved(next(inner), s.start) for s in window.spans))

    def allocate(self, buffer: Buffer) -> None:
        if buffer.space is Space.GLOBAL:
            self.windows[buffer] = self.workspace(buffer)
        elif buffer.space is not Space.SEMAPHORE:
            self.b.alloc(buffer)

    def on_alloc(self, op: Op) -> None:
        self.allocate(op.view.buffer)

    def on_select(self, op: Op, *inputs: Atom) -> Any:
        return inputs[1] if self.pipeline.fills(op) else self.copy(op, inputs)

    def on_check(self, op: Op, failed: Atom, *numbers: Atom) -> None:
        lowest = self.b.all_of(failed, self.b.less(numbers[0], self.b.load(self.record[0])))
        for view, number in zip(self.record, numbers):
            self.b.store(view, number, lowest)

    def enter(self, operand: Operand, step: Atom) -> None:
        if operand.argument is not None:
            self.b.store(View.of(operand.buffer), self.b.load(self.grid.window(operand, step)))

    def leave(self, operand: Operand, step: Atom) -> None:
        if operand.result is not None:
            self.b.store(self.grid.window(operand, step), self.b.load(View.of(operand.buffer)))

    def rewrite(self) -> Program:
        b, program, grid = self.b, self.program, self.grid
        kept = [operand for operand in program.operands if self.stays_on_chip(operand)]
        moving, fixed = [o for o in kept if grid.moves(o)], [o for o in kept if not grid.moves(o)]

        def step(number: Atom) -> None:
            self.env.update(grid.ids(number))
            self.windows.update({o.buffer: grid.window(o, number) for o in program.operands if o not in kept})
            self.windows.update(self.pipeline.advance(number))
            for operand in moving:
                b.when(grid.changes(operand, number, -1), partial(self.enter, operand, number))
            self.run(program.body)
            for operand in moving:
                b.when(grid.changes(operand, number, 1), partial(self.leave, operand, number))

        def all_steps() -> None:
            self.pipeline.start()
            for operand in fixed:
                self.enter(operand, ZERO)
            if is_const(grid.steps, 1):
                step(ZERO)
            else:
                b.loop(grid.steps, step)
            for operand in fixed:
                self.leave(operand, ZERO)

        for buffer in (*program.scratch, *(operand.buffer for operand in kept)):
            self.allocate(buffer)
        for number in range(record_length(program)):
            self.record.append(b.alloc(Buffer("the fault record", (), INT, Space.REGISTER)))
            b.store(self.record[-1], 0 if number else NO_FAULT)
        b.when(b.less(0, grid.steps), all_steps)
        if self.record:
            row = self.workspace(Buffer("the fault record", (len(self.record),), INT, Space.GLOBAL))
            b.store(row, b.concatenate([b.reshape(b.load(view), [1]) for view in self.record], 0))
        return replace(program, axes=(grid.launch,), operands=tuple(self.operands), scratch=(), body=tuple(b.ops))
