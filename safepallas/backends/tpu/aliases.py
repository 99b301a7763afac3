"""Makes an output that has an argument start as that argument.

Pallas's aliasing keeps the blocks that are never visited, but it does not fill the output's buffer. That takes an input
with the same block, which the body copies at the first visit.
"""

from dataclasses import replace

from safepallas.backends.tpu.rewriting import Pass
from safepallas.ir.blocks import at_visit_end, place_blocks
from safepallas.ir.program import Operand, Program, Space, View, is_const, walk
from safepallas.ir.prune import computing


def twin(program: Program, output: Operand) -> Operand | None:
    """An input that shows the same block of the same argument."""

    def key(operand: Operand) -> object:
        return operand.argument, operand.shape, operand.block, operand.buffer.space, operand.table

    return next(
        (operand for operand in program.operands if operand.result is None and key(operand) == key(output)), None
    )


def _is_overwritten(program: Program, output: Operand) -> bool:
    """Whether every program writes the whole block before anything else touches it."""
    for op in program.body:
        if any(view.buffer is output.buffer for inner in walk([op]) for view in inner.views):
            return op.name == "store" and op.view.is_whole and is_const(op.inputs[0], True)
    return False


def unshare_outputs(program: Program) -> Program:
    """Makes sequential any parallel axis that an output's block ignores, as when programs add to it atomically.

    Each core would otherwise write back a copy of its own.
    """
    count = sum(axis.parallel for axis in program.axes)
    for output in program.outputs:
        if output.buffer.space is not Space.GLOBAL:
            indices = [dim.index for dim in output.block]
            used = {*indices, *(atom for op in walk(computing(program, indices)) for atom in op.uses())}
            ignored = (number for number, axis in enumerate(program.axes) if axis.id not in used and axis.size != 1)
            count = min(count, next(ignored, count))
    return program.with_parallel(count)


def preload_outputs(program: Program) -> Program:
    def is_stale(output: Operand) -> bool:
        return output.argument is not None and output.buffer.space is not Space.GLOBAL

    stale = {output.buffer for output in program.outputs if is_stale(output) and not _is_overwritten(program, output)}
    if not stale:
        return program
    rewriter = Pass(program)
    b, (placed, rest), added = rewriter.b, place_blocks(rewriter), []
    for output in placed.outputs:
        if output.buffer in stale:
            b.source = output.source
            if (source := twin(placed, output)) is None:
                source = replace(output, buffer=replace(output.buffer), result=None)
                added.append(source)
            preload = lambda output=output, source=source: b.store(
                View.of(output.buffer), b.load(View.of(source.buffer))
            )
            b.when(at_visit_end(b, placed, output, -1), preload)
    rewriter.run(rest)
    return rewriter.result(operands=(*placed.operands, *added))
