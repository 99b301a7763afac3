"""Takes a traced Program through masking and every check, to one that a back end can run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from safepallas.analysis.questions import consult
from safepallas.analysis.skeleton import MOST_PROGRAMS, Skeleton
from safepallas.checks.aliases import check_aliases, guard_aliases
from safepallas.checks.bounds import Bounds
from safepallas.checks.copies import check_copies
from safepallas.checks.counts import check_counts
from safepallas.checks.coverage import check_coverage, check_grid_coverage
from safepallas.checks.faults import Fault
from safepallas.checks.independence import with_independent_axes
from safepallas.checks.initialization import check_initialization, check_late_axes
from safepallas.checks.misuse import check_overwrites, check_stores_to_inputs
from safepallas.checks.padding import check_padding, ignores_padding
from safepallas.checks.races import check_grid_races, guard_races
from safepallas.errors import PRECEDENCE, SafetyError, ShapeError
from safepallas.ir.empties import without_empties
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import ZERO, Atom, Op, Operand, Program, Space, const, walk
from safepallas.ir.prune import prune
from safepallas.masking import derive_masks
from safepallas.masking.folding import fold_shadows


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    faults: tuple[tuple[Fault, int, bool], ...]
    """By code: the fault, how many numbers its message takes, and whether it is found after the grid."""

    def error(self, record: Sequence[Any]) -> SafetyError:
        """The error that a fault record stands for."""
        code, *rest = map(int, record)
        (fault, count, after_grid), axes = self.faults[code], self.program.axes
        return fault.at(axes, [None] * len(axes) if after_grid else rest[: len(axes)], rest[len(axes) :][:count])


def _raise_first(errors: list[SafetyError]) -> None:
    if errors:
        raise min(errors, key=lambda error: PRECEDENCE.index(type(error)))


def _mask(program: Program, errors: list[SafetyError]) -> Program:
    masked, masker = derive_masks(program)
    found = list(masker.errors)
    if not program.typed and (masker.changed or found):
        # A kernel that is right as it stands keeps its meaning and its cost.
        plain, plain_masker = derive_masks(program, with_edges=False)
        if not plain_masker.errors and not masker.overhangs and ignores_padding(plain):
            masked, found = plain, []
    check_counts(program, masker.facts, found)
    errors += [] if "padding" in program.unchecked else found
    return masked


def _check(program: Program) -> Program:
    """Raises the first fault that tracing can find. Returns the masked program, with guards for the rest."""
    if program.size > MOST_PROGRAMS:
        summary = f"a grid of {program.size:,} programs is too large to check."
        raise ShapeError(summary, program.source.line, f"The limit is {MOST_PROGRAMS:,}. Use larger blocks.")
    errors: list[SafetyError] = []
    on, skeleton = lambda name: name not in program.unchecked, Skeleton(program.axes, program.body)
    check_stores_to_inputs(program, errors)
    declared = program.axes
    racy: list[Operand] = []
    uncovered: list[Operand] = []

    def check_grid(in_place: bool) -> None:
        as_declared = replace(program, axes=declared)
        racy.extend(check_grid_races(as_declared, skeleton, in_place, errors) if on("races") else [])
        uncovered.extend(check_grid_coverage(program, skeleton, in_place, errors) if on("coverage") else [])

    check_grid(in_place=False)
    if on("races"):
        check_overwrites(program, skeleton, errors)
    aliased = check_aliases(program, skeleton, errors) if on("races") else ()
    program = _mask(_ordered(program, skeleton) if not errors else program, errors)
    if on("races"):
        check_late_axes(program, declared, errors)
    if any(operand.buffer.space is Space.GLOBAL for operand in program.outputs):
        skeleton = Skeleton(program.axes, program.body)
        check_grid(in_place=True)  # a window of global memory is as large as its mask
    program = guard_races(program, racy, errors) if on("races") else program
    program = guard_aliases(program, aliased, errors)
    program = check_copies(program, errors if on("races") else [])
    program = check_coverage(program, uncovered, errors) if on("coverage") else program
    program = check_initialization(program, errors) if on("initialization") else program
    program = check_padding(program, errors) if on("padding") else program
    program, bounds = consult(partial(Bounds, program))
    _raise_first(errors + bounds.errors)
    return fold_shadows(program)


def _ordered(program: Program, skeleton: Skeleton) -> Program:
    """The program with its parallel axes leading. Programs that share a block, through atomics, run in turn."""
    blocked = {o.buffer for o in program.outputs if o.buffer.space is not Space.GLOBAL}
    if not program.typed and any(op.name == "atomic" and op.view.buffer in blocked for op in walk(program.body)):
        program = program.with_parallel(0)
    return program if program.typed else with_independent_axes(program, skeleton)


class _Numbering(Rewriter):
    """Turns guards into checks, whose inputs are a whole fault record."""

    def __init__(self, program: Program, on_device: bool) -> None:
        super().__init__(program)
        guards = [op for op in walk((*program.body, *program.epilogue)) if op.name == "guard"]
        self.guards = [op for op in guards if op.params["fault"].on_device or not on_device]
        self.guards.sort(key=lambda op: PRECEDENCE.index(op.params["fault"].error))
        self.late, self.on_device = set(walk(program.epilogue)), on_device

    def on_guard(self, op: Op, failed: Atom, *numbers: Atom) -> None:
        if op in self.guards:
            ids = [ZERO if op in self.late else axis.id for axis in self.program.axes]
            spare = [ZERO] * (max(len(guard.inputs) for guard in self.guards) - len(op.inputs))
            self.b.effect("check", [failed, const(self.guards.index(op)), *ids, *numbers, *spare])

    def plan(self) -> Plan:
        epilogue = self.b.region(lambda: self.run(self.program.epilogue))
        faults = tuple((op.params["fault"], len(op.inputs) - 1, op in self.late) for op in self.guards)
        program = replace(self.rewrite(), epilogue=epilogue)
        return Plan(prune(without_empties(program) if self.on_device else program), faults)


_PLANS: WeakKeyDictionary[Program, dict[bool | None, Any]] = WeakKeyDictionary()


def plan(program: Program, on_device: bool) -> Plan:
    """The plan for the CPU runtime, or the one for accelerators, which leaves out the guards that they do not keep."""
    if program not in _PLANS:
        _PLANS[program] = {None: _check(program)}
    plans = _PLANS[program]
    if on_device not in plans:
        plans[on_device] = _Numbering(plans[None], on_device).plan()
    return plans[on_device]
