"""Prefetches input blocks with TMA, some steps ahead of their use.

Only loads use TMA, and always as bounds-checked tensor copies, which fill the overhang with zeros. A block is fetched
only if it differs from the one before, so skipped steps fetch nothing. Two ops come of this: `prefetch`, whose views
are a slot and a window of the array, and `arrival`, which waits for a slot.
"""

import math
from functools import partial

from safepallas.analysis.linear import lane
from safepallas.analysis.scalars import Scalars
from safepallas.backends.gpu.grid import Grid, reuse
from safepallas.backends.gpu.layouts import WGMMA_ROWS, core
from safepallas.backends.gpu.machine import TMA_BOX, VECTOR_BYTES, stored_as
from safepallas.backends.gpu.placement import keeps_lanes, origin, swizzle_for
from safepallas.backends.gpu.storage import Strips, strips
from safepallas.backends.supplied.moves import round_up
from safepallas.ir.dims import signature
from safepallas.ir.program import (
    INT,
    ZERO,
    Atom,
    Buffer,
    Const,
    Op,
    Operand,
    Program,
    Shape,
    Space,
    Span,
    View,
    const,
    is_const,
    walk,
)

_MOST_SLOTS = 4
_LEAST_BYTES = 2048
"""A smaller block is not worth a barrier."""
_LINE_BYTES = 128
_LEAST_REUSE, _LEAST_PADDED_BYTES = 8, 2**20
"""From the H100 benchmark: a copy of an array costs about what misaligned rows add to five reads of it."""


def padded_shape(program: Program, operand: Operand) -> Shape:
    """The operand's shape, with longer rows if it pays to copy it so that each starts on a cache line."""
    shape, itemsize = operand.shape, stored_as(operand.buffer.dtype).itemsize
    large = len(core(shape)) > 1 and math.prod(shape) * itemsize >= _LEAST_PADDED_BYTES
    if not large or operand.buffer.space is not Space.BLOCK or reuse(program, operand) < _LEAST_REUSE:
        return shape
    pitch = round_up(shape[-1], _LINE_BYTES // itemsize)
    return (*shape[:-1], pitch) if pitch < 2 * shape[-1] else shape


class Pipeline:
    def __init__(self, grid: Grid, facts: Scalars, room: int) -> None:
        self.grid, self.b, self.facts, self.program = grid, grid.b, facts, grid.program
        self.buffers: dict[Operand, Buffer] = {}
        self._counts: dict[Operand, tuple[View, View]] = {}
        """How many blocks have been asked for, and how many have arrived."""

        swizzles = dict(reversed(list(self._multiplied())))
        loaded = {op.view.buffer for op in walk(self.program.body) if op.name == "load" and op.view.is_whole}
        wanted = [o for o in self.program.operands if o.buffer in loaded and (o.buffer in swizzles or grid.moves(o))]
        chosen: dict[Operand, int] = {}
        cost = lambda slots: sum(size * (slots if grid.moves(operand) else 1) for operand, size in chosen.items())
        for operand in sorted(wanted, key=lambda operand: operand.buffer not in swizzles):
            if storage := self._storage(operand, 1, swizzles.get(operand.buffer)):
                chosen[operand] = math.prod(storage.memory.shape) * storage.memory.dtype.itemsize
                if cost(2) > room:
                    del chosen[operand]
        # Half of the room leaves space for a second program on the SM, whose work hides this one's waits.
        slots = next((slots for slots in range(_MOST_SLOTS, 2, -1) if cost(slots) <= room // 2), 2)
        self._ahead = slots - 1
        for operand in chosen:
            storage = self._storage(operand, slots if grid.moves(operand) else 1, swizzles.get(operand.buffer))
            assert storage
            buffer = operand.buffer
            self.buffers[operand] = Buffer(
                buffer.name, storage.shape, buffer.dtype, Space.BLOCK, buffer.source, storage
            )

    def _multiplied(self) -> list[tuple[Buffer, int]]:
        """The blocks that the tensor cores could read as they are, and the swizzle that this takes."""
        found = []
        for op in (op for op in walk(self.program.body) if op.name == "matmul" and not op.params["split"]):
            for x in op.inputs[:2]:
                load, _ = origin(self.program, x, lambda op: op.name == "select" and is_const(op.inputs[2], 0))
                if load and load.view.is_whole and len(core(load.output.shape)) == 2:
                    found.append((load.view.buffer, swizzle_for(op)))
        return found

    def _storage(self, operand: Operand, slots: int, swizzle: int | None) -> Strips | None:
        """The form that the block takes on chip, if TMA can bring it."""
        buffer, last = operand.buffer, operand.block[-1] if operand.block else None
        itemsize, shape = buffer.dtype.itemsize, core(buffer.shape)
        if buffer in self.program.mutable or buffer.space is not Space.BLOCK or stored_as(buffer.dtype) != buffer.dtype:
            return None
        if not last or last.size == 1 or len(operand.shape) > 5 or max(shape[:-1], default=1) > TMA_BOX or itemsize > 4:
            return None
        pitch = self.grid.arrays[buffer].shape[-1] if len(operand.shape) > 1 else 0
        start = math.gcd(self.facts.divisor(last.index) * last.unit, last.offset)
        if math.gcd(pitch, start) * itemsize % VECTOR_BYTES or any(dim.offset < 0 for dim in operand.block):
            return None
        if any(not dim.aligned and self.facts.range(dim.index)[0] < 0 for dim in operand.block):
            return None
        if swizzle:
            return strips(
                buffer.name,
                (slots, *buffer.shape),
                buffer.dtype,
                buffer.source,
                swizzle // itemsize,
                swizzle,
                WGMMA_ROWS,
            )
        width = min(TMA_BOX, 1 << (shape[-1] - 1).bit_length())
        if (
            width * itemsize % VECTOR_BYTES
            or math.prod(shape[:-1]) * width * itemsize % 128
            or math.prod(shape) * itemsize < _LEAST_BYTES
        ):
            return None
        return strips(buffer.name, (slots, *buffer.shape), buffer.dtype, buffer.source, width, None)

    def fills(self, select: Op) -> bool:
        """Whether the select only puts zeros in a prefetched block's overhang, as TMA already has."""
        mask, value, zero = select.inputs
        load, transposed = origin(self.program, value)
        operand = load and self.program.operand_of.get(load.view.buffer)
        if not (load and operand in self.buffers and load.view.is_whole and zero == const(0, zero.dtype, zero.shape)):
            return False
        long = [dim for dim in operand.kept_dims if operand.block[dim].size > 1]
        lanes = [dim for dim, size in enumerate(value.shape) if size > 1]
        return self._true_inside(mask, dict(zip(lanes, reversed(long) if transposed else long)), operand)

    def _true_inside(self, mask: Atom, dims: dict[int, int], operand: Operand) -> bool:
        """Whether the mask holds on every lane inside the array. `dims` maps the mask's dimensions to the array's."""
        op = None if isinstance(mask, Const) else self.program.definitions.get(mask)
        if op and op.name == "and":
            return all(self._true_inside(x, dims, operand) for x in op.inputs)
        if op and (op.name == "broadcast" or (op.name == "reshape" and keeps_lanes(op))):
            return self._true_inside(
                op.inputs[0], {d: dims[o] for d, o in signature(op).dim_map(0).items() if o in dims}, operand
            )
        x, y = map(self.facts.linear, op.inputs) if op and op.name == "lt" else (None, None)
        for along, dim in dims.items() if x and y else ():
            block = operand.block[dim]
            if x and y and (index := self.facts.linear(block.index)):
                margin = x - y - (lane(along) + index * block.unit + block.offset - operand.shape[dim])
                if not margin.dims and self.facts.bounds(margin)[1] <= 0:
                    return True
        return False

    def _slot(self, operand: Operand, number: Atom) -> View:
        buffer = self.buffers[operand]
        slot = self.b.apply("rem", number, buffer.shape[0]) if buffer.shape[0] > 1 else ZERO
        return View(buffer, (Span(slot, None), *View.of(operand.buffer).spans))

    def _request(self, operand: Operand, step: Atom) -> None:
        b, asked = self.b, self._counts[operand][0]

        def fetch() -> None:
            b.effect("prefetch", (), [self._slot(operand, b.load(asked)), self.grid.window(operand, step)])
            b.store(asked, b.add(b.load(asked), 1))

        b.when(b.less(step, self.grid.steps), lambda: b.when(self.grid.changes(operand, step, -1), fetch))

    def _request_all(self, step: Atom) -> None:
        for operand in self._counts:
            self._request(operand, step)

    def _receive(self, operand: Operand) -> None:
        b, arrived = self.b, self._counts[operand][1]
        b.effect("arrival", (), [self._slot(operand, b.load(arrived))])
        b.store(arrived, b.add(b.load(arrived), 1))

    def start(self) -> None:
        b = self.b
        for operand, buffer in self.buffers.items():
            b.alloc(buffer)
            if self.grid.moves(operand):
                asked, arrived = (b.alloc(Buffer("a count of blocks", (), INT, Space.REGISTER)) for _ in range(2))
                self._counts[operand] = asked, arrived
                b.store(asked, 0)
                b.store(arrived, 0)
            else:
                b.effect("prefetch", (), [self._slot(operand, ZERO), self.grid.window(operand, ZERO)])
        if self._counts:
            b.loop(const(self._ahead), self._request_all)
        for operand in (operand for operand in self.buffers if operand not in self._counts):
            b.effect("arrival", (), [self._slot(operand, ZERO)])

    def advance(self, step: Atom) -> dict[Buffer, View]:
        """Asks for later blocks, waits for this step's, and says where they are.

        With `n` slots it asks `n - 1` steps ahead, so the slot that it refills holds a block older than this step's.
        """
        b, windows = self.b, {operand.buffer: self._slot(operand, ZERO) for operand in self.buffers}
        if self._counts:
            b.effect("barrier", fence=True)  # every thread has finished with the last step's blocks
            self._request_all(b.add(step, self._ahead))
        for operand, (_, arrived) in self._counts.items():
            b.when(self.grid.changes(operand, step, -1), partial(self._receive, operand))
            windows[operand.buffer] = self._slot(operand, b.sub(b.load(arrived), 1))
        return windows
