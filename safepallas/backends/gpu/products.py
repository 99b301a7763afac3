"""Multiplies one tile of a product on the tensor cores.

An operand that TMA brought in the right form is read where it lies. Any other is computed a strip at a time, padded
with zeros along the contraction, into shared memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safepallas.backends.gpu.context import Context
from safepallas.backends.gpu.index import Index
from safepallas.backends.gpu.lanes import Lanes
from safepallas.backends.gpu.layouts import (
    WGMMA_COLUMNS,
    WGMMA_ROWS,
    Tile,
    column_groups,
    core,
    matrix_layout,
    row_layout,
    sweep,
    thread_number,
    tile_at,
)
from safepallas.backends.gpu.machine import cdiv
from safepallas.backends.gpu.placement import MOST_IN_ONE, origin, swizzle_for
from safepallas.backends.gpu.sorting import reinterpret
from safepallas.backends.gpu.storage import Strips, strips
from safepallas.backends.supplied.moves import round_up
from safepallas.ir.builder import Builder
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import INT, Atom, Op, Shape, Var, View, const

_TF32 = -(2**13)
"""The bits of a float32 that the tensor cores read."""


class Piece(NamedTuple):
    """A rectangle of strips: one operand of a `wgmma`."""

    storage: Strips
    strip: Index
    row: Index
    strips: int
    rows: int
    transposed: bool


def tile_size(context: Context, shape: Shape, products: Sequence[Op], room: int, all_rows: bool) -> tuple[int, int]:
    """The rows and columns to multiply at once, in `room` registers."""
    m, n = core(shape)[-2:]
    room = max(16, min(MOST_IN_ONE, room // len(products)))
    all_rows |= any(context.survey(op.inputs[:1]).resident for op in products)
    rows = round_up(m, WGMMA_ROWS) if all_rows else min(round_up(m, WGMMA_ROWS), 128 if room >= 128 else 64)
    most = max(WGMMA_COLUMNS, room * 128 // rows)
    return rows, round_up(n, WGMMA_COLUMNS) if n <= most else 1 << most.bit_length() - 1


def _split(b: Builder, x: Atom) -> list[Atom]:
    """Two tf32 numbers whose sum is nearly `x`.

    The low one has the sign of `x` and is zero only if `x` is, so that its product with an infinity is not NaN.
    """
    high = reinterpret(b, b.apply("and", reinterpret(b, x, INT), _TF32), x.dtype)
    inexact = b.apply("ne", x, high)
    return [high, b.select(inexact, b.sub(x, high), b.mul(high, 2.0**-60))]


def _rounded(b: Builder, x: Atom) -> Atom:
    """The tensor cores truncate, so add half of the last place that they keep."""
    nudged = reinterpret(b, b.add(reinterpret(b, x, INT), 2**12), x.dtype)
    return b.select(b.less(b.apply("abs", x), 2.0**127), nudged, x)


class _Side:
    """One operand, for one tile of the product: `size` rows of the left one or columns of the right, from `start`."""

    def __init__(self, context: Context, op: Op, side: int, batch: Sequence[Index], start: Index, size: int) -> None:
        self.context, self.op, self.side, self.batch, self.start, self.size = context, op, side, batch, start, size
        self.x = op.inputs[side]
        self.depth, self.swizzle = op.inputs[0].shape[-1], swizzle_for(op)
        self.width = self.swizzle // self.x.dtype.itemsize
        self.survey = context.survey([self.x])
        transposed = origin(context.program, self.x, lambda op: op.name in ELEMENTWISE)[1]
        self.across = transposed == (side == 0) and not self.survey.resident
        """Whether the source's rows run across the contraction, rather than along it."""
        self.by_columns = self.across and self.x.dtype.itemsize == 2 and size % self.width == 0
        """Whether the strips do too, which `wgmma` allows only for 16-bit types."""
        self.fetched = self._fetched()

    def _fetched(self) -> tuple[Strips, Index] | None:
        """The prefetched block that is this operand, and its first strip."""
        context = self.context
        load, _ = origin(context.program, self.x)
        storage = load and context.storage.get(load.view.buffer)
        if not (load and isinstance(storage, Strips) and storage.swizzle == self.swizzle) or self.batch:
            return None
        whole = all(load.view.spans_all(dim) for dim in range(1, len(storage.shape)))
        room = storage.count * self.width if self.across else storage.memory.shape[1]
        fits = round_up(self.x.shape[-2 + self.side], self.size) <= room and self.depth % self.width == 0
        if whole and fits and self.across == self.by_columns and self.x.dtype != np.float32:
            slot = load.view.spans[0].start
            first = Index.of(context.scalars[slot], 0, storage.shape[0] - 1) if isinstance(slot, Var) else Index()
            return storage, first * storage.count
        return None

    def pieces(self, step: Index, count: int) -> list[Piece]:
        """`count` strips' worth of the contraction, from strip number `step`: the high part, then any low one."""
        if not self.fetched:
            return [self._piece(storage, Index(), Index(), Index(), 1) for storage in self._stage(step * self.width)]
        return [self._piece(*self.fetched, self.start, step, count)]

    def _piece(self, storage: Strips, first: Index, start: Index, step: Index, count: int) -> Piece:
        if self.by_columns:
            strip = first + Index(start.table // self.width, {t: f // self.width for t, f in start.terms.items()})
            return Piece(storage, strip, step * self.width, self.size // self.width, count * self.width, self.side == 0)
        return Piece(storage, first + step, start, count, self.size, self.side == 1)

    def _stage(self, offset: Index) -> list[Strips]:
        context, b, name = self.context, self.context.b, "operands of contractions"
        ordered = lambda pair, across: tuple(pair[::-1] if across else pair)
        shape = ordered((self.size, self.width), self.across)
        form = (
            (1, *ordered((self.size, self.width), self.by_columns)),
            self.x.dtype,
            self.op.source,
            self.width,
            self.swizzle,
        )
        stages = [context.reserve(strips(name, *form)) for _ in range(1 + self.op.params["split"])]

        def copy(tile: Tile) -> None:
            lanes, (free, along) = Lanes(context, tile), ordered(tile.position, self.across)
            value = lanes.at(self.x, [*self.batch, *ordered((free + self.start, along + offset), self.side == 1)])
            if self.depth % self.width:
                value = b.select(lanes.indexer.within(along + offset, self.depth), value, 0)
            parts = (
                [value] if value.dtype != np.float32 else _split(b, value) if len(stages) > 1 else [_rounded(b, value)]
            )
            for stage, part in zip(stages, parts):
                lanes.write(stage, [Index(), *ordered((free, along), self.by_columns)], shape, part)

        context.phase()
        if self.survey.resident:
            tile = tile_at(b, matrix_layout(shape, *shape), [Index(), Index()], thread_number(b))
            for part in column_groups(tile._replace(origin=(offset,)), 32):
                copy(part)
        else:
            vector = context.vector(shape, self.survey) if self.across == self.by_columns else 1
            layout = row_layout(shape, vector, max(self.survey.budget // 2, vector))
            sweep(b, layout, [0, 1], [Index(), Index()], lambda at: copy(tile_at(b, layout, at, thread_number(b))))
        return stages


def multiply(context: Context, op: Op, tile: Tile, shape: Shape, total: Atom) -> Atom:
    """Adds the tile's part of the product to `total`. `shape` is that of the statement that the tile belongs to."""
    b, (*batch, row, column) = context.b, (start for start, size in zip(tile.origin, shape) if size > 1)
    bands, groups = tile.registers[:2]
    if total.dtype == INT and groups > 4 and groups % 2:  # beyond 32, integer products come in multiples of 16 columns
        total = b.concatenate([total, const(0, INT, (bands, 1, 2, 2))], 1)
    left = _Side(context, op, 0, batch, row, bands * WGMMA_ROWS)
    right = _Side(context, op, 1, batch, column, total.shape[1] * WGMMA_COLUMNS)
    steps, running = cdiv(left.depth, left.width), context.hold(total.shape, total.dtype)
    b.store(running, total)

    def accumulate(step: Index, count: int = 1) -> None:
        (a, *a_low), (c, *c_low) = left.pieces(step, count), right.pieces(step, count)
        pieces = [*a_low, c, a, *c_low, a, c] if a_low else [a, c]  # the small terms first
        if not (left.fetched and right.fetched):
            b.effect("barrier", fence=True)
        context.phase()
        indexer = Lanes(context, tile).indexer
        starts = [indexer.value(index) for piece in pieces for index in (piece.strip, piece.row)]
        for piece in pieces:
            context.touch(piece.storage, False)
        views, forms = tuple(View(piece.storage.memory, ()) for piece in pieces), tuple(piece[3:] for piece in pieces)
        result = Var(total.shape, total.dtype)
        b.append(Op("wgmma", (b.load(running), *starts), (result,), {"forms": forms}, views, (), op.source))
        b.store(running, result)

    if left.fetched and right.fetched:
        accumulate(Index(), steps)
    elif left.survey.resident or steps == 1:  # registers cannot be indexed at run time
        for step in range(steps):
            accumulate(Index(step))
    else:
        b.loop(const(steps), lambda step: accumulate(Index.of(step, 0, steps - 1)))
    return b.slice(b.load(running), 1, 0, groups)
