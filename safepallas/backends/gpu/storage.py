"""Where the elements of an array lie in memory, and the guarded accesses to them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safepallas.backends.gpu.index import Index, Indexer, flatten, strides_of
from safepallas.backends.gpu.layouts import core
from safepallas.backends.gpu.machine import VECTOR_BYTES, cdiv, stored_as
from safepallas.backends.supplied.moves import round_up
from safepallas.ir.program import TRUE, Atom, Buffer, Op, Shape, Space, Var, View
from safepallas.ir.source import Source

_NARROW = 2**30
"""In an array with fewer elements than this, offsets fit in 32 bits with room for the overhang."""


@dataclass(frozen=True)
class Storage:
    """Rows one after another, `strides` apart. `memory` is the ref that the kernel sees."""

    memory: Buffer
    shape: Shape
    strides: tuple[int, ...]

    def address(self, indexer: Indexer, index: Sequence[Index]) -> list[tuple[Index, int]]:
        """The offset of each element, as terms and their strides. They are added up in 64 bits."""
        if math.prod(self.memory.shape) >= _NARROW:
            return list(zip(index, self.strides))
        return [(flatten(index, self.strides), 1)]


@dataclass(frozen=True)
class Strips(Storage):
    """Slots for a block, each cut into strips of columns: the form that TMA writes and `wgmma` reads.

    `shape` is the number of slots followed by the block's shape. `memory` has one entry for each strip of each slot.
    """

    swizzle: int | None = None

    @property
    def width(self) -> int:
        return self.memory.shape[-1]

    @property
    def count(self) -> int:
        """The strips in one slot."""
        return self.memory.shape[0] // self.shape[0]

    def address(self, indexer: Indexer, index: Sequence[Index]) -> list[tuple[Index, int]]:
        *rows, column = (x for x, size in zip(index[1:], self.shape[1:]) if size > 1)
        strip, column = indexer.divmod(column, self.width)
        if self.swizzle:  # the 16-byte units of a row are permuted by the number of its 128-byte line
            lanes, units = VECTOR_BYTES // self.memory.dtype.itemsize, self.swizzle // VECTOR_BYTES
            unit, lane = indexer.divmod(column, lanes)
            line = indexer.divmod(indexer.divmod(rows[-1], 128 // self.swizzle)[0], units)[1]
            column = (
                Index.of(indexer.b.apply("xor", indexer.value(unit), indexer.value(line)), 0, units - 1) * lanes + lane
            )
        return [(flatten([index[0] * self.count + strip, *rows, column], self.strides), 1)]


def in_place(buffer: Buffer) -> Storage:
    """An array in global memory."""
    memory = Buffer(buffer.name, buffer.shape or (1,), stored_as(buffer.dtype), Space.GLOBAL, buffer.source)
    return Storage(memory, buffer.shape, strides_of(buffer.shape))


def shared(name: str, shape: Shape, dtype: Any, source: Source, skew: int = 0) -> Storage:
    """An array in shared memory. `skew` elements after each row keep the rows of a column in different banks."""
    dtype, padded = stored_as(dtype), list(shape)
    long = [dim for dim, size in enumerate(shape) if size > 1]
    if len(long) > 1 and shape[long[-1]] * dtype.itemsize >= 4 * VECTOR_BYTES:
        pitch = round_up(shape[long[-1]], VECTOR_BYTES // dtype.itemsize)
        padded[long[-1]] = pitch + (0 if pitch * dtype.itemsize % 64 else skew)
    return Storage(Buffer(name, (math.prod(padded),), dtype, Space.BLOCK, source), shape, strides_of(padded))


def strips(
    name: str, shape: Shape, dtype: Any, source: Source, width: int, swizzle: int | None, rows: int = 1
) -> Strips:
    """`shape` starts with the number of slots. Each strip has a multiple of `rows` rows."""
    *leading, columns = core(shape[1:])
    leading[-1:] = [round_up(size, rows) for size in leading[-1:]]
    physical = (shape[0] * cdiv(columns, width), *leading, width)
    memory = Buffer(name, physical, stored_as(dtype), Space.BLOCK, source, swizzle)
    return Strips(memory, shape, strides_of(physical), swizzle)


class Access(NamedTuple):
    """The inputs and params of a `fetch`, `put` or `update`. Each has one entry for each vector, or broadcasts."""

    guard: Atom
    terms: list[Atom]
    strides: tuple[int, ...]
    offsets: np.ndarray
    width: int

    @property
    def shape(self) -> Shape:
        """That of the registers."""
        shape = np.broadcast_shapes(self.offsets.shape, self.guard.shape, *(term.shape for term in self.terms))
        return shape if self.width == 1 else (*(shape[:-1] or (1,)), (shape or (1,))[-1] * self.width)

    def op(self, name: str, storage: Storage, source: Source, *values: Atom, **params: Any) -> Op:
        outputs = () if values else (Var(self.shape, storage.memory.dtype),)
        params |= {"strides": self.strides, "offsets": self.offsets, "width": self.width}
        return Op(name, (*values, self.guard, *self.terms), outputs, params, (View(storage.memory, ()),), (), source)


def access(
    indexer: Indexer,
    storage: Storage,
    index: Sequence[Index],
    most: int,
    mask: Atom = TRUE,
    limits: Iterable[tuple[Index, int]] = (),
) -> Access:
    """The widest access, of at most `most` elements, that is aligned and lies wholly inside or outside the array.

    No lane outside the array is touched, whatever the index holds, nor one for which any of `limits` is out of range.
    """
    address = storage.address(indexer, index)
    width = min(most, VECTOR_BYTES // storage.memory.dtype.itemsize) if mask.shape[-1:] in ((), (1,)) else 1
    bounds = [(x, size) for x, size in (*zip(index, storage.shape), *limits) if x.range[0] < 0 or x.range[1] >= size]
    while width > 1:
        parts = [(x.vector_starts(width) if s == 1 else None) or x.same_in_vectors(width) for x, s in address]
        running = [x.same_in_vectors(width) is None for x, _ in address]
        aligned = sum(running) == 1 and all(runs or s % width == 0 for runs, (_, s) in zip(running, address))
        edges = [x.same_in_vectors(width) or (None if size % width else x.vector_starts(width)) for x, size in bounds]
        if aligned and all(parts) and all(edges):
            address = [(part, stride) for part, (_, stride) in zip(parts, address) if part]
            bounds = [(edge, size) for edge, (_, size) in zip(edges, bounds) if edge]
            break
        width //= 2
    guard = indexer.b.all_of(*(indexer.within(x, size) for x, size in bounds), mask)
    offsets = np.asarray(sum(x.table * stride for x, stride in address))
    terms = [(indexer.run_time_part(x), stride) for x, stride in address if x.terms]
    return Access(guard, [term for term, _ in terms], tuple(stride for _, stride in terms), offsets, width)
