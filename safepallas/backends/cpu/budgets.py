"""How large the values of one step should be, and how large they may be."""

import math

from safepallas.ir.dims import ELEMENTWISE, MOVES
from safepallas.ir.numerics import is_float
from safepallas.ir.program import Atom, Program, walk

SMALL_STEP = 2**13
"""A program whose largest value has fewer lanes than this spends more time being started than working."""
IN_CACHE = 2**18
"""The lanes of a value that stays in cache, with a few more like it, from one step of a loop to the next."""
SPARE_BYTES = 2**25
"""What values may take beyond twice the size of the arrays."""


def largest_value(program: Program) -> int:
    shapes = [var.shape for op in walk(program.body) for var in op.outputs] + [o.buffer.shape for o in program.outputs]
    return max([1, *map(math.prod, shapes)])


def _stored_bytes(program: Program) -> int:
    """The size of the values that XLA may write to memory: those around each op that it does not fuse."""
    loads = {op.output for op in walk(program.body) if op.name == "load"}
    widths: dict[Atom, int] = {}
    for op in walk(program.body):
        if not (op.views or op.name in ELEMENTWISE | MOVES | {"iota"}):
            for x in (*op.inputs, *op.outputs):
                if op.name == "dot" and is_float(x.dtype) and x.dtype.itemsize < 4:
                    widths[x] = 4
                elif x not in loads:
                    widths.setdefault(x, x.dtype.itemsize)
    return sum(math.prod(x.shape) * width for x, width in widths.items())


def fits_memory(program: Program, programs: int = 1) -> bool:
    """Whether this many programs may run at once."""
    arrays = [(math.prod(operand.shape), operand.buffer.dtype.itemsize) for operand in program.operands]
    return (
        largest_value(program) * programs <= max([SPARE_BYTES // 8, *(lanes * 5 // 4 for lanes, _ in arrays)])
        and _stored_bytes(program) * programs <= 2 * sum(map(math.prod, arrays)) + SPARE_BYTES
    )
