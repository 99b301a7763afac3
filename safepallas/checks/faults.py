"""What the checks share: a fault's message, and the pass that either finds a fault or leaves a guard for it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.predicates import Predicate
from safepallas.analysis.questions import NEVER, Answer, Answers, Asker, answer
from safepallas.errors import Line, SafetyError, listing
from safepallas.ir.builder import Builder
from safepallas.ir.program import INT, TRUE, Atom, Axis, Op, Program, Shape, is_const
from safepallas.ir.source import Source

CHECKS = frozenset({"bounds", "races", "coverage", "initialization", "padding"})


def check_names(unchecked: Iterable[str], line: Line | None) -> frozenset[str]:
    """The checks that `unchecked=` turns off."""
    names = frozenset([unchecked] if isinstance(unchecked, str) else unchecked)
    if unknown := names - CHECKS:
        raise SafetyError(
            f"`unchecked` names {listing(sorted(unknown))}.", line, f"The checks are {listing(sorted(CHECKS))}."
        )
    return names


def in_program(axes: Sequence[Axis], ids: Sequence[int | None]) -> str:
    """The start of a sentence that names a program."""
    named = ", ".join(f"{axis.name}={index}" for axis, index in zip(axes, ids) if index is not None)
    return f"In program {named}" if named else "In this kernel"


@dataclass(frozen=True, eq=False)
class Fault:
    error: type[SafetyError]
    source: Source
    describe: Callable[..., Sequence[str]]
    """Takes `in_program(...)` and the numbers. Returns the summary, then the details."""
    on_device: bool = False
    """Whether accelerators guard against it too, rather than the CPU runtime alone."""

    def at(self, axes: Sequence[Axis], ids: Sequence[int | None], numbers: Sequence[Any]) -> SafetyError:
        summary, *details = self.describe(in_program(axes, ids), *("?" if n is None else n for n in numbers))
        return self.error(summary, self.source.line, *details)


class Checker(Asker):
    def __init__(self, program: Program, answers: Answers | None) -> None:
        super().__init__(program, answers)
        self.errors: list[SafetyError] = []
        self.guarded = False
        """Whether any guard was left."""

    def forbid(
        self,
        question: Hashable,
        fault: Fault,
        failed: Atom,
        numbers: Callable[[], Sequence[Atom]] = tuple,
        costly: bool = False,
    ) -> Answer:
        """Reports the fault if `failed` is true in some program. `costly` numbers are computed only then."""
        if is_const(failed, False):
            return NEVER
        found = None if self.answers is None else self.answers.get(question, NEVER)
        if found is not None and found.witness:
            self.errors.append(fault.at(self.program.axes, found.witness.ids, found.witness.numbers))
        elif found is None or found.possible:
            self.asked |= found is None
            self.guarded |= found is not None
            name, params = ("check", {"question": question}) if found is None else ("guard", {"fault": fault})

            def emit(condition: Atom) -> None:
                self.b.effect(name, [condition, *(self.b.convert(x, INT) for x in numbers())], **params)

            self.b.when(failed, lambda: emit(TRUE)) if costly else emit(failed)
        return found or Answer(True)

    def first_lane(self, p: Predicate, shape: Shape) -> list[Atom]:
        """The position of the first lane in which `p` holds."""
        b, mask, position = self.b, self.lanes.compact(p, shape), []
        for dim, size in enumerate(mask.shape):
            position.append(b.reduce("min", b.select(mask, b.iota(mask.shape, dim), size)))
            mask = b.all_of(mask, b.equal(b.iota(mask.shape, dim), position[-1]))
        return position

    def after_grid(self, building: Iterable[object]) -> tuple[Op, ...]:
        """The epilogue, with the ops that consuming `building` emits."""
        fresh = Builder(self.program.source)
        outer, (self.b, self.lanes) = (self.b, self.lanes), (fresh, Lanes(fresh, self.program.axes))
        for _ in building:
            pass
        self.b, self.lanes = outer
        return (*self.program.epilogue, *fresh.ops)


def check[C: Checker](program: Program, make: Callable[[Answers | None], C], errors: list[SafetyError]) -> Program:
    """Runs a check that only observes. Returns the program with the guards that it needs, if any."""
    asked = (checker := make(None)).rewrite()
    answers = answer(asked) if checker.asked else {}
    if not answers and not checker.guarded:
        return program
    guarded = (checker := make(answers)).rewrite()
    errors += checker.errors
    return guarded if checker.guarded else program
