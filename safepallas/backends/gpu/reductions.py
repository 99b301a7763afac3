"""Reduces a tile: along each thread's registers, then across a warp by shuffles, then across warps through memory.

Each warp stores its own part of the result, and whoever reads the result combines the parts.
"""

from collections.abc import Sequence

from safepallas.backends.gpu.context import Context
from safepallas.backends.gpu.index import Index
from safepallas.backends.gpu.lanes import Lanes
from safepallas.backends.gpu.layouts import Field, Layout, Tile, thread_number, tile_at
from safepallas.backends.gpu.machine import WARP
from safepallas.backends.gpu.storage import Storage
from safepallas.ir.numerics import COMBINERS, identity
from safepallas.ir.program import BOOL, INT, Atom, Op, View


class Reduction:
    def __init__(self, context: Context, op: Op, layout: Layout) -> None:
        self.context, self.b, self.op, self.layout = context, context.b, op, layout
        self.kind, self.axes, dtype = op.params["kind"], op.params["axes"], op.output.dtype
        self.neutral = identity(self.kind, dtype)
        dims = [layout.dims[axis] for axis in self.axes]
        self.folded = [axis for dim in dims for axis in dim.axes]
        self.registers = tuple(1 if axis in self.folded else size for axis, size in enumerate(layout.registers))
        fields = [field for dim in dims for field in dim.fields]
        self.distances = [field.unit << bit for field in fields for bit in range(field.values.bit_length() - 1)]
        """The bits of a thread's number that tell apart threads with lanes of the same result."""
        self.parts = 2 ** sum(distance >= WARP for distance in self.distances)

    def _combine(self, x: Atom, y: Atom) -> Atom:
        return self.b.apply(COMBINERS[self.kind], x, y)

    def _fold(self, x: Atom, axis: int) -> Atom:
        b, size = self.b, x.shape[axis]
        if size == 1:
            return x
        pairs = self._combine(b.slice(x, axis, 0, size // 2), b.slice(x, axis, size // 2, size // 2))
        return self._fold(b.concatenate([pairs, b.slice(x, axis, size - 1, 1)], axis) if size % 2 else pairs, axis)

    def start(self) -> View:
        running = self.context.hold(self.registers, self.neutral.dtype)
        self.b.store(running, self.neutral)
        return running

    def add(self, running: View, parts: Sequence[Lanes]) -> None:
        """Takes in one tile. Its parts lie side by side along register axis 1."""
        b, [x], folded = self.b, self.op.inputs, []
        for lanes in parts:
            inside = b.all_of(*(lanes.indexer.within(lanes.tile.position[axis], x.shape[axis]) for axis in self.axes))
            value = lanes.whole(b.select(inside, lanes.of(x), self.neutral))
            for axis in self.folded:
                value = self._fold(value, axis)
            folded.append(value)
        value = b.concatenate(folded, 1) if len(folded) > 1 else folded[0]
        b.store(running, self._combine(b.load(running), self._fold(value, 1) if 1 in self.folded else value))

    def finish(self, running: View, origin: Sequence[Index], storage: Storage) -> None:
        b, thread = self.b, thread_number(self.b)
        value, part = b.load(running), Index()
        for distance in self.distances:
            if distance < WARP:
                word = b.convert(value, INT) if value.dtype == BOOL else value
                other = b.emit("shuffle", [word], word.shape, word.dtype, distance=distance)
                value = self._combine(value, b.convert(other, value.dtype))
            else:
                part = part * 2 + Field(distance, 2, 1).of(b, thread)
        kept = [dim for dim in range(len(origin)) if dim not in self.axes]
        tile = tile_at(b, self.layout, origin, thread)
        lanes = Lanes(self.context, Tile(tuple(tile.position[dim] for dim in kept), self.registers, active=tile.active))
        spare = sum(distance for distance in self.distances if distance < WARP)
        first = b.equal(b.apply("and", lanes.indexer.value(thread), spare), 0)
        lanes.write(storage, [part, *lanes.tile.position], (), value, first)
