"""How large the values of one step should be, and how large they may be."""

from __future__ import annotations

import math

from safepallas.ir.program import Program, walk

SMALL_STEP = 2**13
"""A program whose largest value has fewer lanes than this spends more time being started than working."""
IN_CACHE = 2**18
"""The lanes of a value that stays in cache, with a few more like it, from one step of a loop to the next."""


def largest_value(program: Program) -> int:
    shapes = [var.shape for op in walk(program.body) for var in op.outputs] + [o.buffer.shape for o in program.outputs]
    return max([1, *map(math.prod, shapes)])


def fits_memory(program: Program, programs: int = 1) -> bool:
    """Whether this many programs may run at once."""
    budget = max([2**22, *(math.prod(operand.shape) * 5 // 4 for operand in program.operands)])
    return largest_value(program) * programs <= budget
