"""Tracks, lane by lane, where a bad kind of value flows. The padding, initialisation and coverage checks subclass it.

A value's taint is a predicate. Memory's is a shadow buffer, which stays in the program only if a guard needs it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar

from safepallas.analysis.moves import move, moved_inputs, repack
from safepallas.analysis.predicates import Predicate, both, choose, dims_of, either, implies, negation
from safepallas.analysis.questions import Answers, answer
from safepallas.analysis.regions import Shadow, edges, inside, is_quiet, seen_through
from safepallas.checks.faults import Checker, Fault, check
from safepallas.errors import SafetyError
from safepallas.ir.blocks import at_end, at_visit_end, block_start, place_blocks, sequential
from safepallas.ir.dims import ELEMENTWISE, MOVES, is_plain_scatter, signature
from safepallas.ir.numerics import is_int
from safepallas.ir.program import (
    BOOL,
    WRITES,
    Atom,
    Buffer,
    Op,
    Operand,
    Program,
    Shape,
    Space,
    Var,
    View,
    walk,
    written,
)
from safepallas.ir.prune import EFFECTS, needed, placement
from safepallas.ir.source import Source

_KERNEL_EFFECTS = (WRITES | EFFECTS) - {"guard"}


def _is_own(op: Op) -> bool:
    """Where every lane is skipped the select folds away, and only its mark still uses the value."""
    return (op.name in _KERNEL_EFFECTS and not is_quiet(op)) or (op.name == "mark" and op.params["kind"] == "skipped")


def reachable(program: Program, seeds: Iterable[object]) -> set[object]:
    """The values and buffers that any of the seeds can flow into."""
    feeds: dict[object, list[object]] = defaultdict(list)
    for op in walk(program.body):
        if not op.regions and not is_quiet(op):
            for thing in (*op.uses(), *([op.view.buffer] if op.name == "load" else [])):
                feeds[thing] += [op.view.buffer] if op.name in WRITES else op.outputs
    found: set[object] = set()
    todo = list(seeds)
    while todo:
        if (reached := todo.pop()) not in found:
            found.add(reached)
            todo += feeds[reached]
    return found


class Taint(Checker):
    """`sources` are the buffers, and the outputs of loads and marks, where the taint may start."""

    error: ClassVar[type[SafetyError]]
    on_device: ClassVar[bool] = False

    def __init__(
        self,
        program: Program,
        sources: Collection[object],
        answers: Answers | None,
        groups: Sequence[Collection[object]] = (),
    ) -> None:
        super().__init__(program, answers)
        self.sources, self.groups, self.reached = sources, groups, self.spread(sources)
        self.own = needed(program.body, _is_own, placement(program))
        """The kernel's ops, as against the records that other checks keep."""
        self.taint: dict[Atom, Predicate] = {}
        self.shadows: dict[Buffer, Shadow] = {}
        """True in the clean lanes, so that a ledger starts tainted."""
        self.known: dict[Buffer, Predicate] = {}
        self.edges: dict[Buffer, Predicate] = {}
        self.last_store: dict[Buffer, Source] = {}
        self.dirtied: set[object] = set()
        """The buffers in which a real lane may be tainted, from the start or by a store."""
        self.read_back: dict[View, list[Predicate]] = defaultdict(list)
        """The taint of each load. It cannot be what first dirties the lanes that it came from."""

    @cached_property
    def suspects(self) -> Collection[object]:
        """The sources that a message names. Clearing the groups one by one is slow, so it waits for a fault."""
        doubted = (group for group in self.groups if not is_clean(self.program, type(self), group))
        return [source for group in doubted for source in group] or self.sources

    def spread(self, sources: Collection[object]) -> set[object]:
        return reachable(self.program, sources)

    def at_start(self, buffer: Buffer) -> Predicate:
        """The tainted lanes of a buffer when its life begins."""
        return buffer in self.sources

    def describe_output(self, name: str, where: str, position: str) -> Sequence[str]:
        raise NotImplementedError

    def describe_decision(self, what: str, where: str) -> Sequence[str]:
        raise NotImplementedError

    # Sinks

    def of(self, atom: Atom) -> Predicate:
        return self.taint.get(atom, False)

    def decides(self, op: Op, what: str, p: Predicate, shape: Shape = ()) -> None:
        fault = Fault(self.error, op.source, partial(self.describe_decision, what), self.on_device)
        self.forbid((op, what), fault, self.lanes.ever(p, shape))

    def reaches_output(self, question: object, buffer: Buffer, p: Predicate, shape: Shape, locate: object) -> None:
        def describe(where: str, *position: int) -> Sequence[str]:
            return self.describe_output(buffer.name, where, f"{buffer.name}[{', '.join(map(str, position)) or '...'}]")

        fault = Fault(self.error, self.last_store.get(buffer, buffer.source), describe, self.on_device)
        self.forbid(question, fault, self.lanes.ever(p, shape), lambda: locate(self.first_lane(p, shape)), costly=True)  # type: ignore[operator]

    def _write_back(self, operand: Operand) -> None:
        def locate(position: list[Atom]) -> list[Atom]:
            offsets = dict(zip(operand.kept_dims, position))
            return [
                self.b.add(block_start(self.b, block), offsets.get(dim, 0)) for dim, block in enumerate(operand.block)
            ]

        buffer = operand.buffer
        bad = both(self.contents(View.of(buffer)), self.edges.get(buffer, True))
        self.reaches_output(buffer, buffer, bad, buffer.shape, locate)

    # Memory

    def contents(self, view: View) -> Predicate:
        buffer = view.buffer
        if buffer in self.known:
            return seen_through(self.lanes, self.known[buffer], view)
        if buffer in self.shadows:
            return negation(self.lanes.flag(self.shadows[buffer].load(self.lanes, view)))
        return seen_through(self.lanes, self.at_start(buffer), view)

    def _shadow(self, buffer: Buffer) -> Buffer:
        space = Space.BLOCK if buffer.space is Space.GLOBAL else buffer.space
        self.shadows[buffer] = Shadow(buffer, frozenset(range(len(buffer.shape))), BOOL, space)
        return self.shadows[buffer].buffer

    def _reset(self, buffer: Buffer) -> None:
        clean = self.lanes.mask(negation(self.at_start(buffer)), buffer.shape)
        self.shadows[buffer].store(self.lanes, View.of(buffer), clean)

    def rewrite(self) -> Program:
        self.edges = {}
        placed, rest = place_blocks(self)
        self.edges = {operand.buffer: both(*edges(self.lanes, operand).values()) for operand in placed.operands}
        scratch, ledgers = list(placed.scratch), list(placed.ledgers)
        for buffer in (*(operand.buffer for operand in placed.operands), *placed.scratch):
            operand = placed.operand_of.get(buffer)
            if buffer not in self.reached or (
                operand and operand.result is None and buffer not in self.program.mutable
            ):
                continue
            if both(self.at_start(buffer), self.edges.get(buffer, True)) is not False:
                self.dirtied.add(buffer)
            if operand and buffer.space is Space.GLOBAL:
                cleared = any(op.name == "store" and op.view.buffer is buffer for op in self.own)
                ledgers += [self._shadow(buffer)] if buffer in self.sources and cleared else []
            else:
                scratch.append(self._shadow(buffer))
                first = at_visit_end(self.b, placed, operand, -1) if operand else at_end(self.b, sequential(placed), -1)
                self.b.when(first, partial(self._reset, buffer))
                if first == self.b.all_of():
                    self.known[buffer] = self.at_start(buffer)
        self.run(rest)
        tracked = [operand for operand in placed.outputs if operand.buffer in self.shadows.keys() & self.dirtied]
        for operand in tracked:
            if operand.buffer.space is not Space.GLOBAL:
                self.b.when(at_visit_end(self.b, placed, operand, 1), partial(self._write_back, operand))
        ending = [operand for operand in tracked if operand.buffer.space is Space.GLOBAL]
        return self.result(
            scratch=tuple(scratch), ledgers=tuple(ledgers), epilogue=self.after_grid(map(self._write_back, ending))
        )

    def on_alloc(self, op: Op) -> None:
        self.copy(op, ())
        if (buffer := op.view.buffer) in self.reached:
            self.b.effect("alloc", (), [View.of(self._shadow(buffer))], quiet=True)
            self._reset(buffer)
            self.known[buffer] = self.at_start(buffer)

    def _steering(self, op: Op, mask: Atom) -> None:
        enabled = self.lanes.truth(mask)
        self.decides(
            op, "an index", both(either(*(self.of(span.start) for span in op.view.spans)), enabled), mask.shape
        )

    def loaded(self, op: Op, mask: Atom) -> Predicate:
        """Taint that a load makes, beyond what the buffer holds."""
        return False

    def on_load(self, op: Op, mask: Atom) -> list[Atom]:
        if not is_quiet(op) and (op.output in self.reached or op.view.buffer in self.reached):
            view, enabled = self.view(op.view), self.lanes.truth(mask)
            self.read_back[view].append(held := self.contents(view))
            held = held if held is False else both(held, enabled, inside(self.lanes, view))
            self.taint[op.output] = either(held, self.of(op.inputs[0]), self.loaded(op, mask))
            self._steering(op, mask)
        return self.copy(op, [mask])

    def stored(self, op: Op, view: View) -> Predicate:
        old = self.contents(view) if op.name == "atomic" else False
        return either(old, self.of(op.inputs[0]), self.of(op.inputs[1]))

    def on_store(self, op: Op, mask: Atom, *rest: Atom) -> None:
        view, buffer = self.view(op.view), op.view.buffer
        self.copy(op, [mask, *rest])
        if is_quiet(op) or buffer not in self.reached:
            return
        self._steering(op, mask)
        p, where = self.stored(op, view), either(self.lanes.truth(mask), self.of(op.inputs[0]))
        if p is not False or buffer not in self.last_store:
            self.last_store[buffer] = op.source
        if p is not False and buffer not in self.dirtied:
            real = seen_through(self.lanes, self.edges.get(buffer, True), view)
            if not implies(both(p, where, real), either(*self.read_back[view])):
                self.dirtied.add(buffer)
        if buffer in self.shadows:
            self.shadows[buffer].store(self.lanes, view, self.lanes.mask(negation(p), view.shape), where)
            self.known.pop(buffer, None)
            if view.is_whole and where is True and buffer.space is not Space.GLOBAL:
                self.known[buffer] = p
        else:
            self.reaches_output(op, buffer, both(p, where), view.shape, lambda _: [])

    on_atomic = on_store

    # Control flow

    def run_region(self, op: Op, number: int) -> None:
        stale = written([op]) if op.name != "cond" else []
        outer, self.known = self.known, {buffer: p for buffer, p in self.known.items() if buffer not in stale}
        super().run_region(op, number)
        self.known = outer

    def step(self, op: Op) -> None:
        if op in self.own and op.name in ("cond", "loop", "decides", "assert"):
            self.b.source = op.source
            self.decides(op, "a loop's bounds" if op.name == "loop" else "a branch", self.of(op.inputs[0]))
        super().step(op)
        for buffer in written([op]) if op.regions else ():
            self.known.pop(buffer, None)

    # Values

    def default(self, op: Op, *inputs: Atom) -> list[Atom]:
        given = [self.of(x) for x in op.inputs]
        if op.outputs and op in self.own and any(p is not False for p in given):
            p = self.lanes.bounded(self._flow(replace(op, inputs=inputs), given), op.output.shape)
            self.taint.update(dict.fromkeys(op.outputs, p))
        return self.copy(op, inputs)

    def _multiplier(self, x: Atom) -> Predicate:
        """Where a factor may be other than 0. Only one that was made from a mask says."""
        if x.dtype == BOOL:
            return self.lanes.truth(x)
        op = self.b.definitions.get(x)  # type: ignore[arg-type]
        if op and op.name == "broadcast":
            return self.lanes.relabel(self._multiplier(op.inputs[0]), signature(op).dim_map(0), x.shape)
        return self._multiplier(op.inputs[0]) if op and op.name == "convert" else True

    def _flow(self, op: Op, given: list[Predicate]) -> Predicate:
        lanes, shape = self.lanes, op.output.shape
        if op.name == "select":
            return either(given[0], choose(lanes.truth(op.inputs[0]), given[1], given[2]))
        # A clean operand may settle the result alone. A float's 0 does not, since padding may be NaN.
        if (op.name in ("and", "or") and op.output.dtype == BOOL) or (op.name == "mul" and is_int(op.output.dtype)):
            open_ = [negation(lanes.truth(x)) if op.name == "or" else self._multiplier(x) for x in op.inputs]
            return either(both(*given), both(given[0], open_[1]), both(given[1], open_[0]))
        if op.name in ELEMENTWISE:
            return given[0] if op.name == "mark" else either(*given)
        if op.name == "cumulate" and op.params["axis"] in dims_of(given[0]):  # it flows one way only
            b, axis, back = self.b, op.params["axis"], op.params["reverse"]
            place = b.sub(0, b.iota(shape, axis)) if back else b.iota(shape, axis)
            first = b.reduce("min", b.select(lanes.mask(given[0], shape), place, shape[axis]), [axis])
            return lanes.flag(
                b.apply("ge", place, b.broadcast(first, shape, (d for d in range(len(shape)) if d != axis)))
            )
        if op.name == "bitcast":
            return repack(lanes, op, given[0])
        count = moved_inputs(op) if op.name in MOVES or op.name == "gather" else 0
        found = [move(lanes, op, given[:count])] if count else []
        if is_plain_scatter(op) and given[1] is False:
            masks = lanes.mask(given[0], shape), op.inputs[1], lanes.mask(given[2], op.inputs[2].shape)
            return lanes.flag(self.b.append(replace(op, inputs=masks, outputs=(Var(shape, BOOL),)))[0])
        if op.name.startswith("scatter"):
            found, count = [given[0]], 1
        for number in range(count, len(given)):
            kept, own = signature(op).dim_map(number), op.inputs[number].shape
            anywhere = lanes.somewhere(given[number], own, [dim for dim in range(len(own)) if dim not in kept])
            found.append(lanes.relabel(anywhere, kept, shape))
        return either(*found)


def trace_each(
    program: Program, kind: type[Taint], groups: Sequence[Collection[object]], errors: list[SafetyError]
) -> Program:
    """Tracks all the sources at once and, only if that finds something, each group apart, to say which it was.

    A guard that devices keep is one for all the groups.
    """
    together = [source for group in groups for source in group]
    found: list[SafetyError] = []
    if len(groups) > 1 and kind.on_device:
        guarded = check(program, partial(kind, program, together, groups=groups), found)
        if not found:
            return guarded
    elif len(groups) > 1 and is_clean(program, kind, together):
        return program
    for group in groups:
        program = check(program, partial(kind, program, group), errors)
    errors += found
    return program


def is_clean(program: Program, kind: type[Taint], sources: Collection[object]) -> bool:
    asked = (tracker := kind(program, sources, None)).rewrite()
    return not tracker.guarded and not (tracker.asked and answer(asked))
