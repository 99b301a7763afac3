"""Tells the widths of ragged blocks from a Program's other sizes."""

from __future__ import annotations

from safepallas.ir.program import Program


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
