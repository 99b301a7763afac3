"""The faults of windows and steps that cannot be seen once they have become ordinary ops."""

from collections.abc import Sequence
from functools import partial

from safepallas.analysis.skeleton import MOST_PROGRAMS, Skeleton
from safepallas.checks.faults import Fault
from safepallas.checks.misuse import overwrites
from safepallas.errors import OutOfBoundsError, RaceError, RefTypeError
from safepallas.ir.builder import Builder
from safepallas.ir.program import TRUE, WRITES, Buffer, Op, Program, walk
from safepallas.ir.source import Source, defining_line
from safepallas.typed.options import Options
from safepallas.typed.placement import Position, Step
from safepallas.typed.signature import Parameter


def _empty(name: str, axis: str, where: str) -> Sequence[str]:
    detail = f"{where} its window picks an element along `{axis}`, and `{name}` has 0."
    return f"a block of `{name}` lies wholly outside the array.", detail, "Skip the step with `steps=`."


def _second_step(summary: str, remedy: str, where: str) -> Sequence[str]:
    return summary, f"{where} a second step stores to the same block.", remedy


def guard_empty(b: Builder, options: Options, ref: Parameter, positions: list[Position]) -> None:
    """An edge can be empty, so the check for bounds passes over empty arrays. But no index picks from one."""
    for p in positions:
        if not p.length and p.kind in ("element", "list") and (f := options.window.get(ref.name, {}).get(p.axis)):
            fault = Fault(OutOfBoundsError, Source(defining_line(f)), partial(_empty, ref.name, p.axis), True)
            b.effect("guard", [b.any_of(*p.starts) if p.kind == "list" else TRUE], fault=fault)


def refuse_stores(ops: Sequence[Op], gathered: list[Buffer]) -> None:
    """A gathered block is a local copy, which the check for stores to inputs does not see."""
    for op in walk(ops):
        if op.name in WRITES and op.view.buffer in gathered:
            summary = f"this stores to `{op.view.buffer.name}`, which is an input."
            raise RefTypeError(summary, op.source.line, "Copy it to a `Scratch`.")


def guard_overwrites(b: Builder, options: Options, unskipped: Program, steps: dict[str, Step]) -> None:
    """Under a range of steps, a store in every step loses data only if a second step runs."""
    if "races" not in options.unchecked and unskipped.size <= MOST_PROGRAMS:
        for axis, store, (summary, _, remedy) in overwrites(unskipped, Skeleton(unskipped.axes, unskipped.body)):
            fault = Fault(RaceError, store.source, partial(_second_step, summary, remedy))
            b.effect("guard", [b.negate(steps[axis.name].first)], fault=fault)
