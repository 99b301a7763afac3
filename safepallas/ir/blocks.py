"""Builds the values that say where a program stands: in the grid, in an array, and among the visits to a block."""

import math
from collections.abc import Iterable
from dataclasses import replace

from safepallas.ir.builder import Builder
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import Atom, Axis, BlockDim, Buffer, Op, Operand, Program, Space, Var, View, const
from safepallas.ir.prune import computing, needed, placement


def block_start(b: Builder, dim: BlockDim) -> Atom:
    return b.add(b.mul(dim.index, dim.unit), dim.offset)


def bytes_moved(b: Builder, view: View) -> Atom:
    count = math.prod(span.size for span in view.spans if span.size is not None and span.length is None)
    total: Atom = const(count * view.buffer.dtype.itemsize)
    for span in view.spans:
        total = b.mul(total, span.length or 1)
    return total


def stored_size(buffer: Buffer, dim: int) -> int:
    """A dimension's size with its padding. A TPU keeps a global array in whole tiles, which a copy may run on into."""
    tiles = {1: 128, 2: max(8, 32 // buffer.dtype.itemsize)} if buffer.space is Space.GLOBAL else {}
    return buffer.shape[dim] + -buffer.shape[dim] % tiles.get(len(buffer.shape) - dim, 1)


def last_id(axis: Axis) -> Atom:
    return const(axis.size - 1) if axis.size is not None else axis.last  # type: ignore[return-value]


def at_end(b: Builder, axes: Iterable[Axis], direction: int) -> Atom:
    """Whether each of the axes is at its first step (`direction` -1) or its last (+1)."""
    return b.all_of(*(b.equal(axis.id, last_id(axis) if direction > 0 else 0) for axis in axes if axis.size != 1))


def sequential(program: Program) -> list[Axis]:
    return [axis for axis in program.axes if not axis.parallel]


class Replay(Rewriter):
    """Copies ops under fresh variables, so that they can stand beside their originals."""

    def step(self, op: Op) -> None:
        fresh = tuple(Var(var.shape, var.dtype) for var in op.outputs)
        self.env.update(zip(op.outputs, fresh))
        super().step(replace(op, outputs=fresh))
        self.env.update(zip(op.outputs, map(self.read, fresh)))


def at_visit_end(b: Builder, program: Program, operand: Operand, direction: int) -> Atom:
    """Whether this is the first (`direction` -1) or last (+1) of the consecutive visits to the operand's block.

    `b` must already hold the ops that compute the block's indices.
    """
    replay, axes = Replay(program), [axis for axis in sequential(program) if axis.size != 1]
    replay.b, source = b, b.source
    for number, axis in enumerate(axes):  # the ids of the neighbouring step, by carrying
        wrapped = b.select(
            at_end(b, [axis], direction), 0 if direction > 0 else last_id(axis), b.add(axis.id, direction)
        )
        replay.env[axis.id] = b.select(at_end(b, axes[number + 1 :], direction), wrapped, axis.id)
    indices = [dim.index for dim in operand.block]
    replay.run(computing(program, indices))
    b.source = source
    return b.any_of(at_end(b, axes, direction), *(b.apply("ne", index, replay.read(index)) for index in indices))


def place_blocks(rewriter: Rewriter) -> tuple[Program, tuple[Op, ...]]:
    """Rewrites the ops that compute block indices ahead of all others, so that new code at the top may use them.

    Returns the program so far, and the rest of the body.
    """
    program = rewriter.program
    first = needed(program.body, lambda op: False, placement(program))
    rewriter.run(op for op in program.body if op in first)
    return rewriter.result(), tuple(op for op in program.body if op not in first)
