"""Proves which leading axes of a grid are independent, for a kernel that does not say."""

from safepallas.analysis.footprints import blocks_of, has_own_blocks
from safepallas.analysis.skeleton import Skeleton
from safepallas.checks.aliases import shared_memory
from safepallas.checks.initialization import starts_afresh
from safepallas.checks.races import overlap
from safepallas.ir.program import Program, Space, walk


def _own_blocks(program: Program, skeleton: Skeleton) -> bool:
    for operand in (output for output in program.outputs if not has_own_blocks(program, output)):
        boxes = blocks_of(program, skeleton, operand)
        if boxes is None or overlap(program, operand, [("store", boxes)]) != ():
            return False
    return True


def with_independent_axes(program: Program, skeleton: Skeleton) -> Program:
    """The program with as many leading axes parallel as is proved to change nothing."""
    declared = next((i for i, axis in enumerate(program.axes) if not axis.parallel), len(program.axes))
    shared = any(o.buffer in program.mutable and (o.table or o.buffer.space is Space.GLOBAL) for o in program.operands)
    ordered = any(op.name in ("prng_bits", "print", "effect", "wait") for op in walk(program.body))
    for count in range(len(program.axes), declared, -1) if not (shared or ordered or shared_memory(program)) else ():
        if _own_blocks(trial := program.with_parallel(count), skeleton) and starts_afresh(trial):
            return trial
    return program.with_parallel(declared)
