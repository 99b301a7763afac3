"""Lowers a scheduled Program to the ops of one thread.

A statement is a group of stores, a reduction, or a value that has a home. Other arrays are computed on the spot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from safepallas.backends.gpu.context import Context, Survey
from safepallas.backends.gpu.index import Index, Indexer
from safepallas.backends.gpu.lanes import Lanes
from safepallas.backends.gpu.layouts import (
    Tile,
    core,
    matrix_registers,
)
from safepallas.backends.gpu.placement import LAZY, Home
from safepallas.backends.gpu.reductions import Reduction
from safepallas.backends.gpu.statement import Statement
from safepallas.backends.gpu.storage import Storage, shared
from safepallas.ir.program import Atom, Const, Op, Shape, Var, View, const

_SCALAR = Tile((), ())


class Lowering(Context):
    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.b.source = op.source
            getattr(self, "on_value" if op.name in LAZY else "on_" + op.name)(op)

    def scalar(self, x: Atom) -> Atom:
        return x if isinstance(x, Const) else self.scalars[x]

    # Values

    def temporary(self, var: Var, skew: int, leading: Shape = ()) -> Storage:
        return self.reserve(shared("values", (*leading, *var.shape), var.dtype, self.b.source, skew))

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
                lanes.write(storage, lanes.tile.position, shape, value)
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
            places = {s: lanes.finish(lanes.locate(s.view, lanes.tile.position)) for s in stores if s not in held}
            for store, place in places.items():
                (mask, value), storage = lanewise[store], self.storage[store.view.buffer]
                lanes.write(storage, place, shape, value, mask, store.params.get("kind"))
            return [b.apply("select", *lanewise[store], lanes.of(old[store])) for store in held]

        for store, value in zip(held, statement.run(body)):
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
