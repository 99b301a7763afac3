"""An aliased input that is read where an earlier step has written the output, which is the same memory."""

from __future__ import annotations

import numpy as np

from safepallas.analysis.footprints import Cells, blocks_of, describe_cell
from safepallas.analysis.kleene import YES
from safepallas.analysis.skeleton import Skeleton
from safepallas.checks.faults import in_program
from safepallas.errors import RaceError, SafetyError
from safepallas.ir.program import Operand, Program, Space, walk

_MOST_STEPS = 2**15


def _check(program: Program, skeleton: Skeleton, source: Operand, output: Operand) -> RaceError | None:
    loads = [op for op in walk(program.body) if op.name == "load" and op.view.buffer is source.buffer]
    read, written = (blocks_of(program, skeleton, operand, every=True) for operand in (source, output))
    if not loads or read is None or written is None:
        return None
    grid, cells = [axis.size or 0 for axis in program.axes], Cells(output.shape, [read, written])
    if not cells.tractable:
        return None
    loops = tuple(range(len(grid), skeleton.rank))
    reading = np.stack([np.broadcast_to((skeleton.paths[op] == YES).any(loops), grid).ravel() for op in loads])
    stale = np.zeros([len(cuts) - 1 for cuts in cells.cuts], bool)
    for step in range(1, program.size):
        if (written.starts[step] != written.starts[step - 1]).any():
            stale[cells.within(written, step - 1)] = True
        fetches = (read.starts[step] != read.starts[step - 1]).any()
        if fetches and reading[:, step].any() and stale[where := cells.within(read, step)].any():
            seen = np.zeros_like(stale)
            seen[where] = stale[where]
            name, ids = source.buffer.name, [int(index) for index in read.ids[step]]
            return RaceError(
                f"`{name}` is read where an earlier step has written `{output.buffer.name}`, its alias.",
                loads[reading[:, step].argmax()].source.line,
                f"{in_program(program.axes, ids)} its block holds {describe_cell(name, cells.first(seen))}. "
                "Blocks are fetched ahead of the steps that use them, so it may see either value.",
                "Leave it out of `input_output_aliases` for the old values, or keep the new ones in a scratch.",
            )
    return None


def check_aliases(program: Program, skeleton: Skeleton, errors: list[SafetyError]) -> None:
    """Where data places the blocks, or the grid is large, nothing is reported, and the input keeps its old values."""
    blocked = [o for o in program.operands if o.buffer.space is not Space.GLOBAL and o.argument is not None]
    for output in (o for o in blocked if o.result is not None and program.size <= _MOST_STEPS):
        for source in (o for o in blocked if o.result is None and o.argument == output.argument):
            if source.block != output.block and (error := _check(program, skeleton, source, output)):
                errors.append(error)
