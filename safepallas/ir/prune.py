"""Cuts a body down to what some of its ops or values need."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from safepallas.ir.program import WRITES, Atom, Buffer, Op, Program, Var, walk

EFFECTS = frozenset(
    {
        "check",
        "guard",
        "assert",
        "require_multiple",
        "require_size",
        "decides",
        "print",
        "signal",
        "wait",
        "prng_seed",
        "prng_bits",
        "effect",
    }
)


def needed(
    ops: Sequence[Op],
    is_root: Callable[[Op], bool],
    values: Iterable[Atom] = (),
    stop: Callable[[Op], bool] | None = None,
) -> set[Op]:
    """The roots, and each op that they or `values` depend on through data, memory or control, short of `stop`."""
    makers: dict[object, list[Op]] = defaultdict(list)
    parents: dict[Op, Op] = {}
    for op in walk(ops):
        for var in op.outputs:
            makers[var].append(op)
        if op.name in WRITES or op.name == "alloc":
            makers[op.view.buffer].append(op)
        parents.update((child, op) for region in op.regions for child in region)

    todo = [op for op in walk(ops) if is_root(op)] + [op for value in values for op in makers.pop(value, ())]
    live: set[Op] = set()
    while todo:
        op = todo.pop()
        if op in live or (stop and stop(op)):
            continue
        live.add(op)
        if op in parents:
            todo.append(parents[op])
        for thing in (*(atom for atom in op.uses() if isinstance(atom, Var)), *(view.buffer for view in op.views)):
            todo += makers.pop(thing, ())
    return live


def keep(ops: Sequence[Op], live: set[Op]) -> tuple[Op, ...]:
    kept = (op for op in ops if op in live)
    return tuple(replace(op, regions=tuple(keep(r, live) for r in op.regions)) if op.regions else op for op in kept)


def computing(program: Program, values: Iterable[Atom]) -> tuple[Op, ...]:
    """The ops that compute these values: for block indices, an index map."""
    return keep(program.body, needed(program.body, lambda op: False, values))


def placement(program: Program) -> list[Atom]:
    """The values that the grid itself reads: block indices and traced bounds."""
    indices = [dim.index for operand in program.operands for dim in operand.block]
    return indices + [axis.last for axis in program.axes if axis.last is not None]


def prune(program: Program) -> Program:
    """Drops the ops, scratch and ledgers that no output or effect depends on."""
    outputs = {operand.buffer for operand in program.outputs}

    def is_root(op: Op) -> bool:
        return op.name in EFFECTS or (op.name in WRITES and (op.view.buffer in outputs or len(op.views) > 1))

    live = needed((*program.body, *program.epilogue), is_root, placement(program))
    used: set[Buffer] = {view.buffer for op in live for view in op.views}
    return replace(
        program,
        body=keep(program.body, live),
        epilogue=keep(program.epilogue, live),
        scratch=tuple(buffer for buffer in program.scratch if buffer in used),
        ledgers=tuple(buffer for buffer in program.ledgers if buffer in used),
    )
