"""Answers, while tracing, whether a condition can hold in any program.

A pass asks by emitting a `check` op. The answer is never, a program in which it surely does, or that data decides.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from safepallas.analysis.kleene import MAYBE, YES, Known
from safepallas.analysis.lanes import Lanes
from safepallas.analysis.simulate import EVALUATED, OutOfWork, Simulation
from safepallas.analysis.skeleton import Skeleton, at
from safepallas.ir import numerics
from safepallas.ir.blocks import at_end
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import BOOL, Atom, Op, Program, Space, Var, View, is_const, walk
from safepallas.ir.prune import keep, needed

MOST_LEDGER_LANES = 4 * 10**6


@dataclass(frozen=True)
class Witness:
    ids: tuple[int | None, ...]
    numbers: tuple[int | None, ...]


@dataclass(frozen=True)
class Answer:
    possible: bool
    witness: Witness | None = None


NEVER, DATA_DECIDES = Answer(False), Answer(True)
Answers = dict[Hashable, Answer]


class _Saturate(Rewriter):
    """Clips the scalar side of each comparison of positions, so that programs far from an edge look alike."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.lanes = Lanes(self.b, program.axes)

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in numerics.COMPARISONS and op.output.shape:
            scalars, shape = self.lanes.scalars, op.output.shape
            x, y = map(scalars.linear, inputs)
            if x is not None and y is not None and max(map(abs, scalars.bounds(x - y, shape))) < 2**31 - 1:
                varying, uniform = (x - y).split()
                low, high = scalars.bounds(varying, shape)
                limit = self.b.clamp(self.lanes.integer(-uniform), low - 1, high + 1)
                return self.b.apply(op.name, self.lanes.integer(varying, shape), limit)
        return inputs[0] if op.name in ("absent_unless", "edge_mask", "mark") else self.copy(op, inputs)


def _opaque(program: Program) -> set[Op]:
    """The ops of whose outputs nothing can be known."""
    data = {o.buffer for o in program.operands if o.argument is not None} | set(program.ledgers)
    found: set[Op] = set()
    unknown: set[Atom] = set()
    for op in walk(program.body):
        if op.outputs and not op.regions:
            blind = [x in unknown for x in op.inputs if x.dtype != BOOL]
            if (
                op.name not in EVALUATED
                or (numerics.is_float(op.output.dtype) and op.name not in ELEMENTWISE | {"broadcast"})
                or (op.name == "load" and (op.view.buffer in data or op.view.buffer.space is Space.GLOBAL))
                or (blind and (all(blind) if op.name == "select" else any(blind)))
            ):
                found.add(op)
                unknown.update(op.outputs)
    return found


def _witness(program: Program, position: Sequence[int], numbers: Sequence[Known]) -> Answer:
    ids = tuple(None if axis.size is None else int(index) for axis, index in zip(program.axes, position))
    return Answer(True, Witness(ids, tuple(None if number is None else int(number) for number in numbers)))


def _simulate(program: Program, skeleton: Skeleton, checks: set[Op], answers: Answers) -> None:
    def is_given(var: Atom) -> bool:
        value = skeleton.env.get(var) if isinstance(var, Var) and not var.shape else None
        return value is not None and not (var.dtype == BOOL and (value == MAYBE).any())

    opaque = _opaque(program)

    def stop(op: Op) -> bool:
        return op in opaque or (not op.regions and bool(op.outputs) and is_given(op.output))

    live = needed(program.body, checks.__contains__, stop=stop)
    deciding = needed(program.body, lambda op: bool(op.regions) and op in live, [op.inputs[0] for op in checks], stop)
    given, telling = (
        {x for op in ops for x in op.uses() if isinstance(x, Var) and is_given(x)} for ops in (live, deciding)
    )
    telling |= {x for op in checks for x in op.inputs[:1] if isinstance(x, Var) and is_given(x)}
    levels = {op.output: level for op, level in skeleton.levels.items() if is_given(op.output)}
    simulation = Simulation(skeleton, keep(program.body, live), levels, given, telling)
    questions = {op.params["question"] for op in checks}
    try:
        simulation.run_grid()
    except OutOfWork:
        simulation.doubted = questions
    for question in questions:
        if question in simulation.failed:
            answers[question] = _witness(program, *simulation.failed[question])
        elif question in simulation.doubted:
            answers[question] = DATA_DECIDES


def _with_ledgers_in_body(program: Program) -> Program:
    """Moves the epilogue to the last program. Ledgers make every program unlike, so only a small grid follows them."""
    lanes = program.size * max(10_000, *(math.prod(ledger.shape) for ledger in program.ledgers))
    small = lanes <= MOST_LEDGER_LANES and all(axis.size for axis in program.axes)
    b = (rewriter := Rewriter(program)).b
    if small:
        b.when(at_end(b, program.axes, -1), lambda: [b.store(View.of(ledger), 0) for ledger in program.ledgers])  # type: ignore[func-returns-value]
    rewriter.run(program.body)
    b.when(at_end(b, [axis for axis in program.axes if axis.size], 1), lambda: rewriter.run(program.epilogue))
    whole = rewriter.result(epilogue=())
    return replace(whole.with_parallel(0), ledgers=()) if small else whole


def answer(program: Program) -> Answers:
    """The answer to each question that is not `NEVER`."""
    answers: Answers = {}
    if not any(op.name == "check" for op in walk((*program.body, *program.epilogue))):
        return answers
    late = {op.params["question"] for op in walk(program.epilogue) if op.name == "check"}
    program = _with_ledgers_in_body(program) if program.ledgers else program
    rewriter = _Saturate(program)
    rewriter.run(keep(program.body, needed(program.body, lambda op: op.name == "check")))
    program = rewriter.result()
    skeleton, open_checks = Skeleton(program.axes, program.body), set()
    for op in walk(program.body):
        if op.name == "check" and op.params["question"] not in answers:
            failing = np.minimum(skeleton.paths[op], skeleton.read(op.inputs[0]))
            numbers = [skeleton.read(x) for x in op.inputs[1:]]
            if (failing == YES).any():
                position = [int(index) for index in np.unravel_index(failing.argmax(), failing.shape)]
                numbers = [None if x is None else at(x, position) for x in numbers]
                answers[op.params["question"]] = _witness(program, position, numbers)
            if failing.any() and not ((failing == YES).any() and all(x is not None for x in numbers)):
                open_checks.add(op)
    if open_checks:
        certain = dict(answers)
        _simulate(program, skeleton, open_checks, answers)
        answers |= {question: found for question, found in certain.items() if answers[question].witness is None}
    for question in late & answers.keys():  # no one program is to blame
        if witness := answers[question].witness:
            answers[question] = Answer(True, Witness((None,) * len(witness.ids), witness.numbers))
    return answers


class Asker(Rewriter):
    """A pass that runs twice: first to ask its questions, and then, with the answers, to build what they call for."""

    def __init__(self, program: Program, answers: Answers | None) -> None:
        super().__init__(program)
        self.answers = answers
        self.lanes = Lanes(self.b, program.axes)
        self.asked = False

    def ask(self, question: Hashable, condition: Callable[[], Atom]) -> Answer:
        """Whether the scalar that `condition` builds can be true here. The first run is told that data decides."""
        if self.answers is not None:
            return self.answers.get(question, NEVER)
        if is_const(value := condition(), False):
            return NEVER
        self.b.effect("check", [value], question=question)
        self.asked = True
        return DATA_DECIDES


def consult[A: Asker](make: Callable[[Answers | None], A]) -> tuple[Program, A]:
    """Runs a pass, and again with the answers if it asked anything. Returns the result, and the pass that made it."""
    program = (asker := make(None)).rewrite()
    if asker.asked:
        program = (asker := make(answer(program))).rewrite()
    return program, asker
