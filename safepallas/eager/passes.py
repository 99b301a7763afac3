"""The passes of an ordinary call, made to take a body one op at a time, with no sight of the ops to come."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.predicates import Predicate
from safepallas.analysis.questions import DATA_DECIDES, NEVER, Answer, Answers
from safepallas.analysis.regions import Shadow
from safepallas.checks.padding import Absent, absent_sources
from safepallas.ir.program import INT, Atom, Buffer, Op, Operand, Program, Space, Var, View, is_const
from safepallas.masking.contents import Contents, Summaries, Summary
from safepallas.masking.facts import Dims, Extents, Facts, Update, real
from safepallas.masking.scanning import Masker


class Undecided(dict[Hashable, Answer]):
    """Answers that leave every question to a guard."""

    def get(self, *_: Any) -> Answer:  # type: ignore[override]
        return DATA_DECIDES


@dataclass
class History:
    """What the passes keep from one program to the next."""

    stores: Summaries = field(default_factory=lambda: defaultdict(Summary))
    absence: dict[Buffer, dict[Dims, Shadow]] = field(default_factory=dict)
    taint: dict[Buffer, Shadow] = field(default_factory=dict)


class _Contents(Contents):
    """Assumes the stores made so far, and is ready for a later one to shorten any dimensions."""

    def __init__(self, lanes: Lanes, lasting: set[Var], history: History) -> None:
        super().__init__(lanes, history.stores, lasting)
        self._found, self.history = history.stores, history

    def declare(self, buffer: Buffer, steady: Callable[[Var], bool], edges: Extents | None = None) -> list[Buffer]:
        super().declare(buffer, steady, edges)
        dims = frozenset(range(len(buffer.shape)))
        keys = (frozenset(along) for count in range(len(dims) + 1) for along in combinations(dims, count))
        made = {along: Shadow(buffer, dims, INT, Space.BLOCK) for along in keys}
        self.shadows[buffer] = self.history.absence.setdefault(buffer, made)
        return [shadow.buffer for shadow in self.shadows[buffer].values()]

    def load(self, view: View, for_update: bool = False) -> Facts:
        every, summary = self.shadows[view.buffer], self.assumed[view.buffer]
        self.shadows[view.buffer] = {along: every[along] for along in summary.shortened if not summary.is_exact(along)}
        facts, self.shadows[view.buffer] = super().load(view, for_update), every
        return facts

    def must_keep(self, view: View, update: Update) -> Predicate:
        return real(update.others)


class Masking(Masker):
    def __init__(self, program: Program, history: History, evaluate: Callable[[Atom], Any]) -> None:
        super().__init__(program, Undecided(), {}, with_edges=True)
        self.memory = _Contents(self.lanes, {*program.definitions, *(axis.id for axis in program.axes)}, history)
        self.evaluate = evaluate

    def ask(self, question: Hashable, condition: Callable[[], Atom]) -> Answer:
        """A typed kernel's `where` fills only if that is proved. Here the running program stands for them all."""
        return NEVER if self.program.typed and not self.evaluate(condition()) else DATA_DECIDES

    def on_alloc(self, op: Op) -> None:
        self.program = replace(self.program, body=(*self.program.body, op))  # which makes the buffer mutable
        super().on_alloc(op)

    def on_load(self, op: Op, mask: Atom) -> Atom:
        """The ops to come are unknown, so a loop's carry is taken to be on its way to an update, and no other load."""
        self._updated |= {op.output} if op.params.get("updated") else set()
        value = super().on_load(op, mask)
        self.facts[op.output] = self._old_facts.get(op.output, self.facts[op.output])
        return value

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        if is_const(mask, False):
            self.copy(op, [mask, value])
            self.memory.forget([op.view.buffer])
        else:
            super().on_store(op, mask, value)


class Padding(Absent):
    """Tracks all absent lanes at once. Any op may be the kernel's own, and any value may be reached."""

    sources: set[object]

    def __init__(self, program: Program, answers: Answers, history: History) -> None:
        super().__init__(program, {source for group in absent_sources(program) for source in group}, answers)
        self.history = history
        self.dirtied |= self.reached

    def spread(self, sources: Collection[object]) -> set[object]:
        return {*self.program.operand_of, *self.program.scratch}

    def step(self, op: Op) -> None:
        self.own.add(op)
        self.reached.update(op.outputs, [op.view.buffer] if op.name == "alloc" and not op.params else [])
        if op.name in ("load", "mark") and any(
            op.output in g for g in absent_sources(replace(self.program, body=(op,)))
        ):
            self.sources.add(op.output)
            self.program.definitions[op.output] = op
        super().step(op)

    def loaded(self, op: Op, mask: Atom) -> Predicate:
        if (found := super().loaded(op, mask)) is False:
            self.sources.discard(op.output)  # so that no message blames its ref
        return found

    def _shadow(self, buffer: Buffer) -> Buffer:
        super()._shadow(buffer)
        self.shadows[buffer] = self.history.taint.setdefault(buffer, self.shadows[buffer])
        return self.shadows[buffer].buffer

    def _write_back(self, operand: Operand) -> None:
        """Waits until the body has run, and the last store is known."""
        self.b.effect("python", call=lambda _: Absent._write_back(self, operand))
