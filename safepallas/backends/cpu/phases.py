"""Takes what only the first or the last step does out of the innermost loop."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safepallas.backends.cpu.tiling import Tiling
from safepallas.ir.program import Atom, Axis, Buffer, Op, Program, const, walk
from safepallas.ir.prune import EFFECTS, keep, needed


class Phases(NamedTuple):
    axis: Axis | None
    opening: tuple[Op, ...]
    steady: tuple[Op, ...]
    closing: tuple[Op, ...]


def required_steps(program: Program, axis: Axis, condition: Atom) -> set[Atom]:
    """What a conjunction requires the axis's id to equal."""
    op = program.definitions.get(condition)  # type: ignore[arg-type]
    if op and op.name == "eq" and op.inputs[0] is axis.id:
        return {op.inputs[1]}
    return set().union(*(required_steps(program, axis, x) for x in op.inputs)) if op and op.name == "and" else set()


def split(program: Program, tilings: Mapping[Buffer, Tiling]) -> Phases:
    level, axis = max(enumerate(program.axes), key=lambda pair: (pair[1].size != 1, pair[0]), default=(0, None))
    if axis is None or axis.parallel or (axis.size or 0) < 2:
        return Phases(None, (), program.body, ())
    ordered = [
        op
        for op in program.body
        if op.regions or op.name in EFFECTS - {"check"} or any(view.buffer in program.mutable for view in op.views)
    ]
    free = [op for op in program.body if op not in set(ordered)]
    inner = {buffer for buffer, tiling in tilings.items() if tiling.depth > level}
    inner |= {op.view.buffer for op in program.body if op.name == "alloc"}

    def peel(ops: Sequence[Op], step: int) -> set[Op]:
        """The branches on that step with which the ops start, and what they are computed from."""
        found: set[Op] = set()
        for op in ops:
            if op.name != "cond" or op.regions[0] or const(step) not in required_steps(program, axis, op.inputs[0]):
                break
            own = {*walk([op])}
            own |= needed(free, lambda op: False, (x for other in own for x in other.uses()))
            made = {x for other in ordered if other is not op for x in other.outputs}
            if any(made & set(other.uses()) or inner & {view.buffer for view in other.views} for other in own):
                break
            found |= own
        return found

    opening, closing = peel(ordered, 0), peel(ordered[::-1], (axis.size or 0) - 1)
    steady = tuple(op for op in program.body if not (op.regions and op in opening | closing))
    return Phases(axis, keep(program.body, opening), steady, keep(program.body, closing))
