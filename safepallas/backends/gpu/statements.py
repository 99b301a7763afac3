"""Lowers a scheduled Program to the ops of one thread.

Each statement (a group of stores, a reduction, or a value that has a home) sweeps over its lanes a tile at a time, so
the registers that it needs do not grow with the block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from safepallas.backends.gpu.context import Context, Survey
from safepallas.backends.gpu.index import Index, Indexer
from safepallas.backends.gpu.lanes import Lanes
from safepallas.backends.gpu.layouts import (
    Tile,
    column_groups,
    core,
    matrix_dims,
    matrix_layout,
    matrix_registers,
    row_layout,
    sweep,
    thread_number,
    tile_at,
)
from safepallas.backends.gpu.placement import LAZY, MOST_IN_ONE, Home
from safepallas.backends.gpu.products import multiply, tile_size
from safepallas.backends.gpu.reductions import Reduction
from safepallas.backends.gpu.storage import Storage, shared
from safepallas.ir.program import Atom, Const, Op, Shape, Var, View, const

_SCALAR = Tile((), ())


class Statement:
    """The tiles of one statement."""

    def __init__(
        self, context: Context, op: Op, shape: Shape, survey: Survey, written: Sequence[View] = (), fills: bool = False
    ) -> None:
        """`fills` says that the statement writes registers."""
        self.context, self.shape, self.survey = context, shape, survey
        self.unrolled = fills or survey.resident
        self.is_matrix = self.unrolled or bool(survey.products)
        if survey.products:
            room = MOST_IN_ONE if fills and self._replaces(op) else context.placement.room(op)
            self.layout = matrix_layout(shape, *tile_size(context, shape, survey.products, room, self.unrolled))
        elif self.is_matrix:
            self.layout = matrix_layout(shape, *core(shape))
        else:
            vector = context.vector(shape, survey, written)
            self.layout = row_layout(
                shape, vector, max(vector, survey.budget), op.params["axes"] if op.name == "reduce" else ()
            )

    def _replaces(self, op: Op) -> bool:
        """Whether the product is all that the statement computes, so that it needs no registers but its result's."""
        values = [store.inputs[1] for store in op.regions[0]] if op.regions else op.outputs
        return len(values) == 1 and [product.output for product in self.survey.products] == [self._unmoved(values[0])]

    def _unmoved(self, x: Atom) -> Atom:
        op = self.context.program.definitions.get(x)  # type: ignore[arg-type]
        return self._unmoved(op.inputs[0]) if op and op.name in ("reshape", "broadcast") else x

    def each(self, dims: Sequence[int], origin: Sequence[Index], body: Callable[[list[Index]], object]) -> None:
        """Calls `body` with the origin of each tile along `dims`."""
        across = matrix_dims(self.shape)[-1] if self.unrolled else None
        if across not in dims or across is None:
            sweep(self.context.b, self.layout, dims, origin, body)
            return
        for start in range(0, self.shape[across], self.layout.dims[across].span):  # registers have no run-time index
            body([*origin[:across], Index(start), *origin[across + 1 :]])

    def parts(self, origin: Sequence[Index]) -> list[Lanes]:
        """Multiplies what the tile needs. Returns the tile in parts of a workable size."""
        context, b, products = self.context, self.context.b, dict[Var, Atom]()

        def cut() -> tuple[Tile, list[Lanes]]:
            tile = tile_at(b, self.layout, origin, thread_number(b))
            tiles = column_groups(tile, 32) if self.is_matrix else [tile]
            return tile, [Lanes(context, part, products) for part in tiles]

        for op in sorted(self.survey.products, key=context.placement.place.__getitem__):
            context.phase()
            tile, parts = cut()
            start = b.concatenate([lanes.whole(lanes.moved_from(op.inputs[2], self.shape)) for lanes in parts], 1)
            products[op.output] = multiply(context, op, tile, self.shape, start)
        if products:
            context.phase()
        return cut()[1]

    def run(self, body: Callable[[Lanes], list[Atom]]) -> list[Atom]:
        """Calls `body` on every part. Joins the registers that it returns."""
        b, results = self.context.b, list[list[Atom]]()

        def tile(origin: list[Index]) -> None:
            results.extend([lanes.whole(x) for x in body(lanes)] for lanes in self.parts(origin))

        self.context.phase()
        self.each(range(len(self.shape)), [Index()] * len(self.shape), tile)
        return [
            b.slice(b.concatenate(parts, 1), 1, 0, matrix_registers(*core(self.shape))[1]) for parts in zip(*results)
        ]


class Lowering(Context):
    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.b.source = op.source
            getattr(self, "on_value" if op.name in LAZY else "on_" + op.name)(op)

    def scalar(self, x: Atom) -> Atom:
        return x if isinstance(x, Const) else self.scalars[x]

    # Values

    def temporary(self, var: Var, skew: int, leading: Shape = ()) -> Storage:
        return self.reserve(shared("a value", (*leading, *var.shape), var.dtype, self.b.source, skew))

    def on_value(self, op: Op) -> None:
        home = self.placement.homes.get(op.output)
        if op.name == "load" and op.view.buffer in self.held:
            (self.registers if op.output.shape else self.scalars)[op.output] = self.b.load(self.held[op.view.buffer])
            if home is Home.SHARED:
                self.settle(op, home, self.survey(op.outputs), lambda lanes: [lanes.of(op.output)])
                del self.registers[op.output]
        elif not op.output.shape:
            if op.name == "load" or any(x.shape for x in op.uses()):
                self.phase()
            self.scalars.update(zip(op.outputs, Lanes(self, _SCALAR).computed(op)))
        elif home:
            self.settle(op, home, self.survey((), op), lambda lanes: lanes.computed(op))

    def settle(self, op: Op, home: Home, survey: Survey, compute: Callable[[Lanes], list[Atom]]) -> None:
        shape = op.output.shape
        statement = Statement(self, op, shape, survey, fills=home is Home.REGISTERS)
        if home is Home.REGISTERS:
            self.registers.update(zip(op.outputs, statement.run(compute)))
            return
        skew = 1 if self.placement.read_across(op.output) else 8 if statement.is_matrix else 0
        homes = [self.temporary(var, skew) for var in op.outputs]

        def body(lanes: Lanes) -> list[Atom]:
            for storage, value in zip(homes, compute(lanes)):
                lanes.write(storage, lanes.tile.index, shape, value)
            return []

        statement.run(body)
        self.stored.update(zip(op.outputs, homes))

    def on_reduce(self, op: Op) -> None:
        [x], axes = op.inputs, op.params["axes"]
        statement = Statement(self, op, x.shape, self.survey([x]))
        reduction = Reduction(self, op, statement.layout)
        storage = self.temporary(op.output, 0, (reduction.parts,))

        def row(origin: list[Index]) -> None:
            running = reduction.start()
            statement.each(axes, origin, lambda at: reduction.add(running, statement.parts(at)))
            reduction.finish(running, origin, storage)

        self.phase()
        statement.each([dim for dim in range(len(x.shape)) if dim not in axes], [Index()] * len(x.shape), row)
        self.stored[op.output] = storage
        if not op.output.shape:
            self.phase()
            self.scalars[op.output] = Lanes(self, _SCALAR).of(op.output)

    # Memory

    def on_alloc(self, op: Op) -> None:
        buffer = op.view.buffer
        if buffer in self.placement.resident:
            self.held[buffer] = self.hold(matrix_registers(*core(buffer.shape)), buffer.dtype)
        elif buffer in self.placement.scalars:
            self.held[buffer] = self.hold((), buffer.dtype)
        elif isinstance(buffer.allocation, Storage):
            self.storage[buffer] = buffer.allocation
        else:
            skew = 8 if buffer in self.placement.accumulators else 0
            self.storage[buffer] = self.reserve(shared(buffer.name, buffer.shape, buffer.dtype, buffer.source, skew))

    def on_stores(self, op: Op) -> None:
        b, stores = self.b, op.regions[0]
        held, shape = [store for store in stores if store.view.buffer in self.held], stores[0].view.shape
        if held and not shape:
            view, (mask, value) = self.held[held[0].view.buffer], map(self.scalar, held[0].inputs)
            b.store(view, b.select(mask, value, b.load(view)))
            return
        survey = self.survey(x for store in stores for x in store.uses())
        statement = Statement(self, op, shape, survey, [store.view for store in stores], bool(held))
        old = {store: Var(shape, store.view.buffer.dtype) for store in held}
        self.registers.update({var: b.load(self.held[store.view.buffer]) for store, var in old.items()})

        def body(lanes: Lanes) -> list[Atom]:
            lanewise = {store: [lanes.of(x) for x in store.inputs] for store in stores}
            places = {s: lanes.finish(lanes.locate(s.view, lanes.tile.index)) for s in stores if s not in held}
            for store, place in places.items():
                (mask, value), storage = lanewise[store], self.storage[store.view.buffer]
                lanes.write(storage, place, shape, value, mask, store.params.get("kind"))
            return [b.select(*lanewise[store], lanes.of(old[store])) for store in held]

        for store, value in zip(held, statement.run(body)):
            if isinstance(value, Const) and value.dtype.itemsize == 4:
                # Or MLIR turns the branch that clears an accumulator into a select of every register, at every step.
                value = b.emit("opaque", [value], value.shape, value.dtype)
            b.store(self.held[store.view.buffer], value)

    def on_prefetch(self, op: Op) -> None:
        slot, window = op.views
        starts = [self.scalar(span.start) for span in (slot.spans[0], *window.spans)]
        views = [View(self.storage[view.buffer].memory, ()) for view in op.views]
        sizes = tuple(span.size or 1 for span in window.spans)
        self.b.effect("prefetch", starts, views, sizes=sizes, slots=slot.buffer.shape[0])

    def on_arrival(self, op: Op) -> None:
        self.b.effect("arrival", [self.scalar(op.view.spans[0].start)], [View(self.storage[op.view.buffer].memory, ())])

    def on_barrier(self, op: Op) -> None:
        self.b.append(op)

    def on_print(self, op: Op) -> None:
        """Arrays are printed one lane to a line."""
        b, shape = self.b, max((x.shape for x in op.inputs), key=len, default=())

        def line(number: Atom) -> None:
            self.phase()
            position = Indexer(b).unflatten(Index.of(number, 0, math.prod(shape) - 1), shape)
            b.effect("print", [Lanes(self, _SCALAR).at(x, position) for x in op.inputs], **op.params)

        b.loop(const(math.prod(shape)), line)

    # Control flow

    def on_cond(self, op: Op) -> None:
        self.b.cond(self.scalar(op.inputs[0]), [partial(self.run, region) for region in op.regions])

    def on_loop(self, op: Op) -> None:
        self.scalars[op.output] = op.output
        self.b.loop(self.scalar(op.inputs[0]), lambda _: self.run(op.regions[0]), op.output)

    def on_while(self, op: Op) -> None:
        region = self.b.region(partial(self.run, op.regions[0]))
        self.b.append(replace(op, views=(self.held[op.view.buffer],), regions=(region,)))
