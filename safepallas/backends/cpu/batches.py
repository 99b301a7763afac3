"""Chooses how many programs of each parallel axis run at once."""

import math

from safepallas.analysis.regions import is_quiet
from safepallas.backends.cpu import budgets
from safepallas.ir.program import WRITES, Atom, Axis, Op, Operand, Program, Var, walk, written
from safepallas.ir.prune import EFFECTS, needed

Batches = dict[Axis, int]


def dim_along(operand: Operand, axis: Axis) -> int | None:
    """The dimension whose blocks the axis simply counts through, if there is one."""
    for dim, (block, size) in enumerate(zip(operand.block, operand.shape)):
        if block.index is axis.id and block.aligned and size and math.ceil(size / block.size) == axis.size:
            return dim
    return None


def _behind(program: Program, values: list[Atom]) -> tuple[set[Op], set[object]]:
    ops = needed(program.body, lambda op: False, values)
    return ops, {*values, *(x for op in ops for x in op.uses())}


def placing_ids(program: Program, operand: Operand, but: tuple[int | None, ...] = ()) -> set[Var]:
    """The ids on which the operand's block depends, leaving aside some dimensions."""
    _, used = _behind(program, [block.index for dim, block in enumerate(operand.block) if dim not in but])
    return {axis.id for axis in program.axes if axis.id in used}


def is_tiled_by(program: Program, operand: Operand, axes: list[Axis]) -> bool:
    """Whether the blocks of neighbouring programs along these axes make up one window."""
    dims = tuple(dim_along(operand, axis) for axis in axes)
    return placing_ids(program, operand, dims).isdisjoint(axis.id for axis in axes)


def _batchable(program: Program) -> list[Axis]:
    """The axes along which programs share nothing that they write."""
    own = {*program.scratch, *(operand.buffer for operand in program.outputs)}
    # An op that we have no rule for is named in backticks, and `vmap` may have none either.
    unmappable = any(op.name in EFFECTS - {"check"} or op.name.startswith("`") for op in walk(program.body))
    if unmappable or set(written(program.body)) - own or any(0 in operand.shape for operand in program.operands):
        return []
    return [
        axis
        for axis in program.axes
        if axis.parallel
        and (axis.size or 0) > 1
        and all(dim_along(o, axis) is not None and is_tiled_by(program, o, [axis]) for o in program.outputs)
    ]


def _skipping(program: Program, axis: Axis) -> str | None:
    """Whether the axis's programs skip work by their "ids" or by their "data", if they differ in that at all."""
    working = needed(program.body, lambda op: op.name in WRITES and not is_quiet(op))
    heavy = lambda op: any(
        inner in working and inner.name in ("dot", "reduce", "loop", "while") for inner in walk([op])
    )
    deciding = [op for op in working if op.regions and heavy(op)]
    ops, used = _behind(program, [x for op in deciding for x in op.inputs])
    loaded = [program.operand_of.get(op.view.buffer) for op in ops if op.name == "load"]
    if axis.id not in used and not any(o and axis.id in placing_ids(program, o) for o in loaded):
        return None
    return "data" if loaded else "ids"


def choose_batches(program: Program) -> Batches:
    """A grid with no loop left runs at once, if memory allows. Otherwise a batch's values are to stay in cache.

    A batch does what any of its programs does, so it is kept short along an axis whose programs skip different work.
    """
    lanes, axes = budgets.largest_value(program), _batchable(program)
    skipping = {axis: _skipping(program, axis) for axis in axes}
    gathers = {axis: not all(is_tiled_by(program, o, [axis]) for o in program.operands) for axis in axes}
    axes = [axis for axis in axes if lanes <= budgets.SMALL_STEP or not gathers[axis]]
    at_once = math.prod(axis.size or 1 for axis in axes) == program.size and not any(skipping.values())
    if at_once and not has_loop(program) and budgets.fits_memory(program, program.size):
        return {axis: axis.size or 1 for axis in axes}
    batches = {}
    for axis in sorted(reversed(axes), key=lambda axis: skipping[axis] is not None):
        size, most = axis.size or 1, budgets.IN_CACHE // lanes
        if skipping[axis]:
            most = min(most, max(2 * budgets.SMALL_STEP // lanes, math.ceil(size / 4) * (skipping[axis] == "ids")))
        if most > 1:
            batches[axis] = math.ceil(size / math.ceil(size / most))
            lanes *= batches[axis]
    return {axis: batches[axis] for axis in axes if batches.get(axis, 1) > 1}


def has_loop(program: Program) -> bool:
    return any(op.name in ("loop", "while") for op in walk(program.body))
