"""Tells the widths of ragged blocks from a Program's other sizes, and finds sums that count them."""

from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import Atom, Const, Op, Program


def ragged_widths(program: Program) -> set[int]:
    return {
        block.size
        for o in program.operands
        for block, size in zip(o.block, o.shape)
        if block.size and size % block.size
    }


def other_sizes(program: Program) -> set[int]:
    """The sizes that are real counts: of arrays, and of blocks that divide theirs."""
    dims = [(block.size, size) for o in program.operands for block, size in zip(o.block, o.shape)]
    return {size for _, size in dims} | {width for width, size in dims if width and not size % width}


def _repeats(program: Program, x: Atom, dim: int) -> bool:
    """Whether `x` is computed lane by lane from values that were broadcast along `dim`."""
    seen, todo = set(), [x]
    while todo:
        if isinstance(x := todo.pop(), Const) or x in seen:
            continue
        seen.add(x)
        op = program.definitions.get(x)
        if op and op.name in ELEMENTWISE and op.name != "share":
            todo += op.inputs
        elif not op or op.name != "broadcast" or dict(zip(op.params["dims"], op.inputs[0].shape)).get(dim, 1) != 1:
            return False
    return True


def repeated_dims(program: Program, op: Op) -> list[int]:
    """If the op is a sum, the dimensions along which it adds up copies of one value."""
    if op.name != "reduce" or op.params["kind"] != "sum":
        return []
    return [dim for dim in op.params["axes"] if _repeats(program, op.inputs[0], dim)]
