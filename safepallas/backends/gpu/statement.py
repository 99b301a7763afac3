"""Cuts a statement into tiles, so that the registers that it needs do not grow with the block."""

from collections.abc import Callable, Sequence

from safepallas.backends.gpu.context import Context, Survey
from safepallas.backends.gpu.index import Index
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
from safepallas.backends.gpu.placement import MOST_IN_ONE
from safepallas.backends.gpu.products import multiply, tile_size
from safepallas.ir.program import Atom, Op, Shape, Var, View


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

    def _settled(self, x: Atom) -> Atom:
        """Hides a value from the optimiser, which would delay it, and keep its inputs in registers until then.

        It would also turn the branch that clears an accumulator into a select of every register, at every step.
        """
        return self.context.b.emit("opaque", [x], x.shape, x.dtype) if x.dtype.itemsize == 4 else x

    def run(self, body: Callable[[Lanes], list[Atom]]) -> list[Atom]:
        """Calls `body` on every part. Joins the registers that it returns."""
        b, results = self.context.b, list[list[Atom]]()

        def tile(origin: list[Index]) -> None:
            results.extend([self._settled(lanes.whole(x)) for x in body(lanes)] for lanes in self.parts(origin))

        self.context.phase()
        self.each(range(len(self.shape)), [Index()] * len(self.shape), tile)
        return [
            b.slice(b.concatenate(parts, 1), 1, 0, matrix_registers(*core(self.shape))[1]) for parts in zip(*results)
        ]
