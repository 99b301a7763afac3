"""Computes any lanes of any value, by following moves back to memory.

A move costs nothing here: it changes which positions are asked of its input. Positions outside a value may be asked
for, since every access is guarded, and the lanes that come of them are never used.
"""

import math
from collections.abc import Generator, Hashable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from safepallas.backends.gpu.context import Context
from safepallas.backends.gpu.index import Index, Indexer, flatten, strides_of
from safepallas.backends.gpu.layouts import WGMMA_COLUMNS, Tile, core
from safepallas.backends.gpu.storage import Storage, access
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.numerics import COMBINERS
from safepallas.ir.program import INT, TRUE, Atom, Const, Op, Shape, Var, View, const

Position = Sequence[Index]
Steps = Generator[tuple[Atom, Position], Atom, Any]
"""A rule yields each input that it needs, and is sent its lanes. Chains of ops can be deeper than Python's stack."""


class Lanes:
    """The values of one tile. It is valid within one region of the builder."""

    def __init__(self, context: Context, tile: Tile, products: dict[Var, Atom] | None = None) -> None:
        self.context, self.tile, self.b = context, tile, context.b
        self.indexer = Indexer(context.b)
        self._products = products or {}
        """Results of the tensor cores for the whole tile, of which `tile` may be some columns."""
        self._known: dict[Hashable, Atom] = {}

    def of(self, x: Atom) -> Atom:
        """The tile's lanes of a value that has the statement's shape. It may lack axes that it is constant along."""
        return self.at(x, self.tile.position)

    def at(self, x: Atom, position: Position) -> Atom:
        return self.finish(self._ask(x, position))

    def moved_from(self, x: Atom, shape: Shape) -> Atom:
        """The same for a value whose shape differs from the statement's, `shape`, in dimensions of size 1."""
        long = (index for index, size in zip(self.tile.position, shape) if size > 1)
        return self.at(x, [next(long) if size > 1 else Index() for size in x.shape])

    def whole(self, x: Atom) -> Atom:
        return self.b.broadcast(x, self.tile.registers)

    def computed(self, op: Op) -> list[Atom]:
        """The same for an op's outputs, even if they have a home."""
        if op.output in self._products:
            return [self.of(op.output)]
        return self.finish(self._outputs(op, self.tile.position))

    def finish(self, steps: Steps) -> Any:
        stack: list[tuple[Steps, Hashable]] = [(steps, None)]
        answer: Any = None
        while stack:
            try:
                x, position = stack[-1][0].send(answer)
            except StopIteration as done:
                answer = self._known[stack.pop()[1]] = done.value
                continue
            position = [Index() if size == 1 else index for index, size in zip(position, x.shape)]
            key = (x, *(index.key for index in position))
            if (answer := self._known.get(key)) is None:
                stack.append((self._find(x, position), key))
        return answer

    def _ask(self, x: Atom, position: Position) -> Steps:
        return (yield x, position)

    def _find(self, x: Atom, position: Position) -> Steps:
        context = self.context
        if isinstance(x, Const):
            return Const(x.value)
        if x in context.scalars:
            return context.scalars[x]
        if x in self._products:
            return self._columns(self._products[x], self.tile.columns)
        if x in context.registers:
            start = sum(int(index.table) for index in self.tile.origin) // WGMMA_COLUMNS
            return self._columns(context.registers[x], start + self.tile.columns)
        op = context.program.definitions[x]
        if x not in context.stored:
            return (yield from self._outputs(op, position))[op.outputs.index(x)]
        storage = context.stored[x]
        if op.name != "reduce":
            return self.fetch(storage, position, x.dtype)
        parts = (self.fetch(storage, [Index(part), *position], x.dtype) for part in range(storage.shape[0]))
        return reduce(lambda *pair: self.b.apply(COMBINERS[op.params["kind"]], *pair), parts)

    def _columns(self, matrix: Atom, start: int) -> Atom:
        b, count = self.b, self.tile.registers[1]
        held = max(0, min(count, matrix.shape[1] - start))
        beyond = const(0, matrix.dtype, (matrix.shape[0], count - held, 2, 2))
        return b.concatenate([b.slice(matrix, 1, start, held), beyond], 1) if held else beyond

    def _outputs(self, op: Op, position: Position) -> Steps:
        if op.name not in ELEMENTWISE:
            return [(yield from getattr(self, "_on_" + op.name)(op, position))]
        inputs = []
        for x in op.inputs:
            inputs.append((yield x, position))
        b, outer, self.b.source = self.b, self.b.source, op.source
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        fresh = tuple(Var(shape, var.dtype) for var in op.outputs)
        results = b.append(
            Op(op.name, tuple(b.broadcast(x, shape) for x in inputs), fresh, op.params, source=op.source)
        )
        b.source = outer
        return list(results)

    # Memory

    def fetch(self, storage: Storage, position: Position, dtype: Any) -> Atom:
        found = access(self.indexer, storage, position, (self.tile.registers or (1,))[-1], self.tile.active)
        constant = self.context.touch(storage, False)
        [value] = self.b.append(found.op("fetch", storage, self.b.source, constant=constant))
        return self.b.convert(value, dtype)

    def write(
        self,
        storage: Storage,
        position: Position,
        shape: Shape,
        value: Atom,
        mask: Atom = TRUE,
        kind: str | None = None,
    ) -> None:
        """Stores the lanes that lie inside `shape`, the statement's, or combines them atomically."""
        b, most = self.b, 1 if kind else self.tile.registers[-1]
        found = access(
            self.indexer, storage, position, most, b.all_of(self.tile.active, mask), zip(self.tile.position, shape)
        )
        value = self.whole(b.convert(value, storage.memory.dtype))
        self.context.touch(storage, True)
        b.append(
            found.op("update", storage, b.source, value, kind=kind)
            if kind
            else found.op("put", storage, b.source, value)
        )

    def locate(self, view: View, position: Position) -> Steps:
        """Where lanes of the view are in its buffer."""
        found = []
        for span, along in zip(view.spans, view.lane_dims):
            start = yield from self._integer(span.start, position[: len(span.start.shape)])
            found.append(start if along is None else start + position[along] * span.stride)
        return found

    def _integer(self, x: Atom, position: Position, depth: int = 8) -> Steps:
        """Lanes of an integer as an `Index`. Sums of iotas stay symbolic, so that they can still make vectors."""
        context = self.context
        op = context.program.definitions.get(x) if x.shape and depth and isinstance(x, Var) else None
        if op and x.dtype == INT and x not in context.stored and x not in context.registers:
            if op.name == "iota":
                return position[op.params["axis"]]
            if op.name == "broadcast":
                inner = [position[d] if size > 1 else Index() for d, size in zip(op.params["dims"], op.inputs[0].shape)]
                return (yield from self._integer(op.inputs[0], inner, depth - 1))
            if op.name in ("add", "sub"):
                first = yield from self._integer(op.inputs[0], position, depth - 1)
                second = yield from self._integer(op.inputs[1], position, depth - 1)
                return first + second * (1 if op.name == "add" else -1)
        value = self.b.convert((yield x, position), INT)
        if x.shape or x.dtype != INT:  # lanes past an array's end may hold anything, whatever is known of the others
            return Index.of(value)
        return Index.of(value, *context.facts.range(x), context.facts.divisor(x))

    def _on_load(self, op: Op, position: Position) -> Steps:
        found = yield from self.locate(op.view, position)
        return self.fetch(self.context.storage[op.view.buffer], found, op.output.dtype)

    # Moves

    def _on_iota(self, op: Op, position: Position) -> Steps:
        yield from ()
        return self.b.convert(self.indexer.value(position[op.params["axis"]]), op.output.dtype)

    def _on_broadcast(self, op: Op, position: Position) -> Steps:
        return self._ask(op.inputs[0], [position[dim] for dim in op.params["dims"]])

    def _on_transpose(self, op: Op, position: Position) -> Steps:
        order = op.params["permutation"]
        return self._ask(op.inputs[0], [position[order.index(dim)] for dim in range(len(order))])

    def _on_reshape(self, op: Op, position: Position) -> Steps:
        """Works on the shortest runs of dimensions that hold the same lanes before and after."""
        before, after = list(core(op.inputs[0].shape)), [pair for pair in zip(position, op.output.shape) if pair[1] > 1]
        found: list[Index] = []
        while before:
            old, new = [before.pop(0)], [after.pop(0)]
            while excess := math.prod(old) - math.prod(size for _, size in new):
                if excess < 0:
                    old.append(before.pop(0))
                else:
                    new.append(after.pop(0))
            found += self.indexer.unflatten(flatten((x for x, _ in new), strides_of(n for _, n in new)), old)
        return self._ask(op.inputs[0], [found.pop(0) if size > 1 else Index() for size in op.inputs[0].shape])

    def _on_slice(self, op: Op, position: Position) -> Steps:
        moved = zip(position, op.params["starts"], op.params["strides"])
        return self._ask(op.inputs[0], [index * stride + start for index, start, stride in moved])

    def _on_flip(self, op: Op, position: Position) -> Steps:
        axes, shape = op.params["axes"], op.output.shape
        return self._ask(
            op.inputs[0], [x * -1 + (shape[dim] - 1) if dim in axes else x for dim, x in enumerate(position)]
        )

    def _on_roll(self, op: Op, position: Position) -> Steps:
        axis, size = op.params["axis"], op.output.shape[op.params["axis"]]
        shift = yield from self._integer(op.inputs[1], ())
        rolled = self.indexer.divmod(position[axis] + shift * -1 + size, size)[1]
        return (yield op.inputs[0], [*position[:axis], rolled, *position[axis + 1 :]])

    def _on_take(self, op: Op, position: Position) -> Steps:
        found = []
        for x in op.inputs[1:]:
            found.append((yield from self._integer(x, position)))
        return (yield op.inputs[0], found)

    def _on_concatenate(self, op: Op, position: Position) -> Steps:
        axis, start = op.params["axis"], 0
        index, result = position[axis], None
        for part in op.inputs:
            if part.shape[axis] and start <= index.range[1] and start + part.shape[axis] > index.range[0]:
                value = yield part, [*position[:axis], index + -start, *position[axis + 1 :]]
                result = (
                    value
                    if result is None
                    else self.b.select(self.b.less(self.indexer.value(index), start), result, value)
                )
            start += part.shape[axis]
        return const(0, op.output.dtype) if result is None else result

    def _on_pad(self, op: Op, position: Position) -> Steps:
        b, (x, filler), found, inside = self.b, op.inputs, [], []
        for index, size, (low, high, gap) in zip(position, x.shape, op.params["config"]):
            index += -low
            if gap:
                index, between = self.indexer.divmod(index, gap + 1)
                inside.append(b.equal(self.indexer.value(between), 0))
            found.append(index)
            inside.append(self.indexer.within(index, size) if low > 0 or high > 0 else TRUE)
        fill = yield filler, ()
        return b.select(b.all_of(*inside), (yield x, found), fill) if 0 not in x.shape else fill
