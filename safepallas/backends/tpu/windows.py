"""Replaces the blocks that Pallas's pipeline cannot place: halos, run-time starts and single columns.

An input is fetched as the few aligned blocks that cover it, still pipelined, and cut out in the body. An output
shares its tiles with its neighbours, so it is left in global memory and written there after its last visit.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from safepallas.backends.supplied.indexing import register
from safepallas.backends.supplied.moves import round_up
from safepallas.backends.tpu.chips import LANES, Chip
from safepallas.backends.tpu.rewriting import Pass, within
from safepallas.ir.blocks import at_visit_end, block_start, place_blocks
from safepallas.ir.program import ZERO, Atom, BlockDim, Buffer, Operand, Program, Space, Span, View, const

_MOST_PIECES = 4


class Cover(NamedTuple):
    """Aligned blocks that lie end to end along one dimension, and the place of the wanted block among them."""

    pieces: list[BlockDim]
    span: Span | None


def _is_column(operand: Operand) -> bool:
    """One column of many. A block that is a single element is cured by a reshape instead."""
    return bool(operand.block) and operand.block[-1].size == 1 < min(operand.shape[-1], math.prod(operand.buffer.shape))


class _Windows(Pass):
    def __init__(self, program: Program, chip: Chip) -> None:
        super().__init__(program)
        self.chip = chip

    def realigned(self, dim: BlockDim) -> BlockDim:
        """The same block as an aligned one, if its start is known to be a multiple of its size."""
        if dim.aligned or self.scalars.divisor(start := block_start(self.b, dim)) % dim.size:
            return dim
        return replace(dim, index=self.b.apply("div", start, dim.size), unit=dim.size, offset=0)

    def cover(self, dim: BlockDim, length: int, tile: int) -> Cover:
        b, start, width = self.b, block_start(self.b, dim), round_up(dim.size, tile)
        span = lambda start: Span(start, None if dim.squeezed else dim.size, spills=True)

        def piece(size: int, index: Atom) -> BlockDim:  # one that is clamped holds no real lane
            return BlockDim(size, b.clamp(index, 0, (length - 1) // size), size, axis=dim.axis)

        if length <= width:
            return Cover([BlockDim(length, ZERO, length, axis=dim.axis)], span(start))
        base = b.mul(dim.index, dim.unit)
        if (step := self.scalars.divisor(base)) % tile == 0:  # the block's place in its tile is the same everywhere
            first = position = dim.offset // tile * tile
            stop = round_up(dim.offset + dim.size, tile)
            pieces: list[BlockDim] = []
            while position < stop and len(pieces) <= _MOST_PIECES:
                size = max(n for n in range(tile, stop - position + 1, tile) if step % n == position % n == 0)
                pieces.append(piece(size, b.add(b.apply("div", base, size), position // size)))
                position += size
            if len(pieces) <= _MOST_PIECES:
                return Cover(pieces, span(const(dim.offset - first)))
        index = b.sub(
            b.apply("div", b.add(start, width), width), 1
        )  # rounds down, for a block that hangs over the front
        straddles = dim.size > math.gcd(self.scalars.divisor(start), width)
        pieces = [piece(width, b.add(index, number)) for number in range(1 + straddles)]
        return Cover(pieces, span(b.sub(start, b.mul(index, width))))

    def fetch(self, operand: Operand) -> list[Operand]:
        b, buffer, rank = self.b, operand.buffer, len(operand.shape)
        tiles = self.chip.tiles(rank, buffer.dtype) if rank > 1 else (LANES,)
        covers = [
            Cover([dim], None)
            if dim.aligned and (number < rank - 1 or not _is_column(operand))
            else self.cover(dim, n, t)
            for number, (dim, n, t) in enumerate(zip(operand.block, operand.shape, tiles))
        ]
        kept = [number for number, cover in enumerate(covers) if not cover.pieces[0].squeezed]
        pieces: list[Operand] = []

        def joined(block: tuple[BlockDim, ...]) -> Atom:
            if len(block) < rank:
                parts = [joined((*block, piece)) for piece in covers[len(block)].pieces]
                return b.concatenate(parts, kept.index(len(block))) if len(parts) > 1 else parts[0]
            shape = tuple(block[number].size for number in kept)
            pieces.append(replace(operand, buffer=replace(buffer, shape=shape, space=Space.BLOCK), block=block))
            return b.load(View.of(pieces[-1].buffer))

        value = joined(())
        spans = (covers[number].span or Span(ZERO, size) for number, size in zip(kept, value.shape))
        wanted = b.load(View(register(b, value.shape, value.dtype, value), tuple(spans)))
        self.renamed[buffer] = replace(buffer, space=Space.REGISTER)
        b.store(b.alloc(self.renamed[buffer]), wanted)
        return pieces

    def in_array(self, operand: Operand, array: Buffer) -> View:
        spans = []
        for dim, length in zip(operand.block, operand.shape):
            low, high = self.scalars.range(start := block_start(self.b, dim))
            spills = not dim.squeezed and (low < 0 or high + dim.size > length)
            spans.append(Span(start, None if dim.squeezed else dim.size, spills=spills))
        return View(array, tuple(spans))

    def rewrite(self) -> Program:
        b, (placed, rest) = self.b, place_blocks(self)
        operands: list[Operand] = []
        outputs: list[tuple[Operand, View]] = []
        for operand in placed.operands:
            b.source = operand.source
            operand = replace(operand, block=tuple(map(self.realigned, operand.block)))
            if all(dim.aligned for dim in operand.block) and not _is_column(operand):
                operands.append(operand)
            elif operand.result is None:
                operands += self.fetch(operand)
            else:
                array = replace(operand.buffer, shape=operand.shape, space=Space.GLOBAL)
                operands.append(Operand.whole(array, operand.argument, operand.result, source=operand.source))
                outputs.append((operand, self.in_array(operand, array)))
        placed = replace(placed, body=tuple(b.ops))
        for operand, view in outputs:
            if operand.argument is not None:
                preload = lambda operand=operand, view=view: b.store(View.of(operand.buffer), b.load(view))
                b.when(at_visit_end(b, placed, operand, -1), preload)
        self.run(rest)
        for operand, view in outputs:
            b.source = operand.source
            write = lambda operand=operand, view=view: b.store(view, b.load(View.of(operand.buffer)), within(b, view))
            b.when(at_visit_end(b, placed, operand, 1), write)
        return self.result(operands=operands, scratch=(*placed.scratch, *(operand.buffer for operand, _ in outputs)))


def align_blocks(program: Program, chip: Chip) -> Program:
    if all(all(dim.aligned for dim in operand.block) and not _is_column(operand) for operand in program.operands):
        return program
    return _Windows(program, chip).rewrite()
