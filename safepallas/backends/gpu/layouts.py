"""Deals the lanes of an array out to threads and registers, one tile at a time.

A value in the lowered program has the shape of one thread's registers, or is a scalar that all threads share. The
last register axis is the vector: it runs along neighbouring lanes of the array's last dimension.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safepallas.backends.gpu.index import Index, Indexer
from safepallas.backends.gpu.machine import THREADS, WARP, cdiv
from safepallas.ir.builder import Builder
from safepallas.ir.program import INT, TRUE, Atom, Shape, const

WGMMA_ROWS, WGMMA_COLUMNS = 64, 8


class Field(NamedTuple):
    """A digit of the thread's number: it changes every `unit` threads, and each change moves `step` lanes."""

    unit: int
    values: int
    step: int

    def of(self, b: Builder, thread: Index) -> Index:
        if self.values == 1:
            return Index()
        digit = b.apply("shift_right_logical", next(iter(thread.terms)).value, self.unit.bit_length() - 1)
        return Index.of(b.apply("and", digit, self.values - 1), 0, self.values - 1)


class Dim(NamedTuple):
    size: int
    span: int = 1
    """How many positions a tile covers."""
    fields: tuple[Field, ...] = ()
    table: ArrayLike = 0
    """The position of each register, for thread 0."""
    axes: tuple[int, ...] = ()
    """The register axes that run along this dimension."""


class Layout(NamedTuple):
    dims: tuple[Dim, ...]
    registers: Shape
    idle: Field = Field(1, 1, 0)
    """Threads for which this is not zero have no lanes."""


class Tile(NamedTuple):
    """Lanes that the threads hold at one time. Those past the array's end are to be ignored."""

    position: tuple[Index, ...]
    registers: Shape
    origin: tuple[Index, ...] = ()
    columns: int = 0
    """In the matrix layout, how many groups of 8 columns lie between `origin` and these lanes."""
    active: Atom = TRUE
    """Whether this thread has lanes at all."""


def thread_number(b: Builder) -> Index:
    return Index.of(b.emit("thread", [], (1,), INT), 0, THREADS - 1)


def core(shape: Sequence[int]) -> Shape:
    """The dimensions that are longer than 1."""
    return tuple(size for size in shape if size != 1)


def _along(axis: int, rank: int, count: int, step: int) -> np.ndarray:
    return (np.arange(count) * step).reshape([count if other == axis else 1 for other in range(rank)])


def _power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def row_layout(shape: Shape, vector: int, budget: int, reduced: Sequence[int] = ()) -> Layout:
    """Neighbouring threads take neighbouring vectors of a row. A thread holds at most `budget` lanes at once."""
    long = [dim for dim, size in enumerate(shape) if size > 1]
    widths = [min(vector, _power_above(size)) if [dim] == long[-1:] else 1 for dim, size in enumerate(shape)]
    units = [cdiv(size, width) for size, width in zip(shape, widths)]
    threads = [1] * len(shape)
    for limit in (WARP, THREADS):  # a row stays within one warp while other rows can occupy the rest
        for dim in reversed(long):
            most = limit if dim in reduced or units[dim] % THREADS else THREADS
            threads[dim] = min(most, _power_above(units[dim]), THREADS * threads[dim] // math.prod(threads))

    rank, room, unit = len(shape) + 1, max(1, budget // math.prod(widths)), 1
    dims: list[Dim] = []
    registers = [math.prod(widths)]
    for dim in reversed(range(len(shape))):
        turns, step = cdiv(units[dim], threads[dim]), threads[dim] * widths[dim]
        count = cdiv(turns, cdiv(turns, room))
        table = _along(dim, rank, count, step) + _along(rank - 1, rank, widths[dim], 1)
        axes = (dim, rank - 1) if widths[dim] > 1 else (dim,)
        dims.insert(0, Dim(shape[dim], count * step, (Field(unit, threads[dim], widths[dim]),), table, axes))
        registers.insert(0, count)
        room, unit = room // count, unit * threads[dim]
    return Layout(tuple(dims), tuple(registers), Field(unit, THREADS // unit, 0))


def matrix_registers(rows: int, columns: int) -> Shape:
    return cdiv(rows, WGMMA_ROWS), cdiv(columns, WGMMA_COLUMNS), 2, 2


def matrix_dims(shape: Shape) -> list[int]:
    """The last two dimensions that are longer than 1."""
    return [dim for dim, size in enumerate(shape) if size > 1][-2:]


def matrix_layout(shape: Shape, rows: int, columns: int) -> Layout:
    """The layout of a `wgmma` accumulator of `rows` by `columns`. Any further dimensions are taken one at a time."""
    registers = matrix_registers(rows, columns)
    down = _along(0, 4, registers[0], WGMMA_ROWS) + _along(2, 4, 2, 8)
    across = _along(1, 4, registers[1], WGMMA_COLUMNS) + _along(3, 4, 2, 1)
    dims, (m, n) = [Dim(size) for size in shape], matrix_dims(shape)
    dims[m] = Dim(shape[m], registers[0] * WGMMA_ROWS, (Field(WARP, 4, 16), Field(4, 8, 1)), down, (0, 2))
    dims[n] = Dim(shape[n], registers[1] * WGMMA_COLUMNS, (Field(1, 4, 2),), across, (1, 3))
    return Layout(tuple(dims), registers)


def sweep(
    b: Builder, layout: Layout, dims: Sequence[int], origin: Sequence[Index], body: Callable[[list[Index]], object]
) -> None:
    """Calls `body` with the origin of each tile along `dims`, in loops."""
    if not dims:
        body(list(origin))
        return
    dim, span = dims[0], layout.dims[dims[0]].span
    count = cdiv(layout.dims[dim].size, span)

    def step(number: Index) -> None:
        sweep(b, layout, dims[1:], [*origin[:dim], number * span, *origin[dim + 1 :]], body)

    if count == 1:
        step(Index())
    else:
        b.loop(const(count), lambda number: step(Index.of(number, 0, count - 1)))


def tile_at(b: Builder, layout: Layout, origin: Sequence[Index], thread: Index) -> Tile:
    index = (
        sum((field.of(b, thread) * field.step for field in dim.fields), start + Index(dim.table))
        for dim, start in zip(layout.dims, origin)
    )
    active = b.equal(Indexer(b).value(layout.idle.of(b, thread)), 0)
    return Tile(tuple(index), layout.registers, tuple(origin), 0, active)


def column_groups(tile: Tile, budget: int) -> Iterator[Tile]:
    """Cuts a tile in the matrix layout into parts of about `budget` registers."""
    bands, groups = tile.registers[:2]
    width = max(1, budget // (4 * bands))
    for start in range(0, groups, width):
        index = (
            Index(x.table[:, start : start + width], x.terms) if x.table.ndim and x.table.shape[1] > 1 else x
            for x in tile.position
        )
        yield Tile(tuple(index), (bands, min(width, groups - start), 2, 2), tile.origin, start)
