"""Supplies loads, stores and atomics on global memory, which a TPU reaches only by DMA.

A small array stays on chip for the whole kernel. Of a larger one, each access copies in the whole tiles that its window
touches, works on those, and copies them back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from safepallas.backends.supplied.moves import round_up
from safepallas.backends.tpu.chips import Chip
from safepallas.backends.tpu.limits import footprint
from safepallas.backends.tpu.rewriting import Pass, blocking_copy, copied, extent, is_copy, may_spill, with_buffers
from safepallas.ir.program import (
    ACCESSES,
    ZERO,
    Atom,
    Buffer,
    Const,
    Op,
    Operand,
    Program,
    Space,
    Span,
    View,
    const,
    walk,
)

RESIDENT_BYTES = 2**20
"""An array up to this size is kept on chip."""
_FILL_BYTES = 2**20


def _direct(program: Program) -> set[Buffer]:
    accesses = (op for op in walk(program.body) if op.name in ACCESSES and not is_copy(op))
    return {op.view.buffer for op in accesses if op.view.buffer.space is Space.GLOBAL}


def keep_small_arrays_on_chip(program: Program, chip: Chip) -> Program:
    small = {x for x in _direct(program) - copied(program.body) if footprint(x.shape, x.dtype, chip) <= RESIDENT_BYTES}
    if not (small := small & program.operand_of.keys()):
        return program
    rewriter = Pass(program)
    rewriter.renamed = {buffer: replace(buffer, space=Space.BLOCK) for buffer in small}
    rewriter.run(program.body)
    return rewriter.result(operands=with_buffers(program.operands, rewriter.renamed))


class _Staging(Pass):
    def __init__(self, program: Program, chip: Chip) -> None:
        super().__init__(program)
        self.chip = chip
        self.rewrites_neighbours = False

    def cover(self, span: Span, length: int, tile: int) -> tuple[Atom, int]:
        """The start and size of the whole tiles that hold the span. The last tile may hang over the array's end."""
        b, (low, high) = self.b, self.scalars.range(span.start)
        slack = low % tile if low == high else tile - math.gcd(self.scalars.divisor(span.start), tile)
        size = round_up(extent(span) + slack, tile)
        if size >= length:
            return ZERO, length
        start = b.apply("and", span.start, -tile) if slack else span.start
        if slack or span.spills:
            start = b.clamp(start, 0, round_up(length, tile) - size)
        return b.emit("multiple_of", [start], (), start.dtype, divisor=tile), size

    def transfer(self, array: View, stage: Buffer, copy: Callable[[View, View], None], dim: int = 0) -> None:
        """Calls `copy` on the part of the view that is inside the array, and on the same part of the stage."""
        if dim == len(array.spans):
            return copy(array, View(stage, tuple(Span(ZERO, span.size) for span in array.spans)))
        (start, size, *_), length = array.spans[dim], array.buffer.shape[dim]
        tile = self.chip.tiles(len(array.spans), stage.dtype)[dim]
        usual = partial(self.transfer, array, stage, copy, dim + 1)
        assert size is not None
        if length % tile == 0 or self.scalars.range(start)[1] + size <= length:
            return usual()
        last = round_up(length, tile) - size
        short = array._replace(spans=(*array.spans[:dim], Span(const(last), length - last), *array.spans[dim + 1 :]))
        return self.b.cond(self.b.equal(start, last), [usual, partial(self.transfer, short, stage, copy, dim + 1)])

    def staged(self, op: Op, inputs: Sequence[Atom], overwrites: bool) -> Any:
        b, view = self.b, self.view(op.view)
        shape, tiles = view.buffer.shape, self.chip.tiles(len(view.spans), view.buffer.dtype)
        covers = [self.cover(span, length, tile) for span, length, tile in zip(view.spans, shape, tiles)]
        array = View(view.buffer, tuple(Span(start, size) for start, size in covers))
        stage = Buffer(f"a window of {view.buffer.name}", array.shape, view.buffer.dtype, Space.BLOCK, op.source)
        b.alloc(stage)
        inner, exact = [], overwrites
        for span, length, (start, size) in zip(view.spans, shape, covers):
            fills = size == (span.size or 1) and not may_spill(self.scalars, span, length)
            inner.append(span._replace(start=ZERO if fills else b.sub(span.start, start)))
            exact &= fills
        if not exact:
            self.transfer(array, stage, partial(blocking_copy, b))
        outputs = self.copy(op, inputs, [View(stage, tuple(inner))])
        if op.name != "load":
            self.rewrites_neighbours |= not exact
            self.transfer(array, stage, lambda there, here: blocking_copy(b, here, there))
        return outputs

    def on_load(self, op: Op, mask: Atom) -> Any:
        direct = op.view.buffer.space is Space.GLOBAL and not is_copy(op)
        return self.staged(op, [mask], False) if direct else self.copy(op, [mask])

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        if op.view.buffer.space is not Space.GLOBAL or is_copy(op):
            self.copy(op, [mask, value])
        elif (taken := self.uniform(mask)) is None:
            self.staged(op, [mask, value], False)
        elif isinstance(value, Const):
            self.b.when(taken, lambda: self.fill(op, self.view(op.view), value))
        else:
            self.b.when(taken, lambda: self.staged(op, [const(True, bool, mask.shape), value], op.name == "store"))

    on_atomic = on_store

    def fill(self, op: Op, view: View, value: Const, dim: int = 0) -> None:
        """Writes one number to a window of any size, such as a whole output, a part at a time."""
        b, size = self.b, footprint(view.shape, value.dtype, self.chip)
        if size <= _FILL_BYTES or dim == len(view.spans):
            inputs = const(True, bool, view.shape), Const(value.value, view.shape)
            self.staged(replace(op, views=(view,)), inputs, op.name == "store")
            return
        span, tile = view.spans[dim], self.chip.tiles(len(view.spans), value.dtype)[dim]
        step = max(tile, (span.size or 1) * _FILL_BYTES // size // tile * tile)
        count, rest = divmod(span.size or 1, step)

        def part(number: Atom, size: int) -> None:
            start = b.add(span.start, b.mul(number, step * span.stride))
            spans = (*view.spans[:dim], span._replace(start=start, size=span.size and size), *view.spans[dim + 1 :])
            self.fill(op, view._replace(spans=spans), value, dim + 1)

        b.loop(const(count), lambda number: part(number, step))
        if rest:
            part(const(count), rest)


def stage_global_accesses(program: Program, chip: Chip) -> Program:
    if not _direct(program):
        return program
    rewriter = _Staging(program, chip)
    result = rewriter.rewrite()
    return result.with_parallel(0) if rewriter.rewrites_neighbours else result  # two cores could lose an update


def global_scratch_as_outputs(program: Program) -> Program:
    """Pallas allocates scratch in global memory only as an output. All cores then share it."""
    scratch = [buffer for buffer in program.scratch if buffer.space is Space.GLOBAL]
    if not scratch:
        return program
    outputs = [Operand.whole(buffer, None, len(program.outputs) + number) for number, buffer in enumerate(scratch)]
    rest = tuple(buffer for buffer in program.scratch if buffer not in scratch)
    return replace(program, operands=(*program.operands, *outputs), scratch=rest).with_parallel(0)
