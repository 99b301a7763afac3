"""Turns everything that is indexed by an array into loops that index by scalars.

That covers int-array indices of refs, and the gathers and scatters of values. A value is indexed by
putting it in a register buffer, so a back end needs only scalar indices and windows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.lax import GatherScatterMode

from safepallas.ir.builder import Builder
from safepallas.ir.dims import signature
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.numerics import identity
from safepallas.ir.program import INT, TRUE, ZERO, Atom, Buffer, Const, Op, Shape, Space, Span, Var, View, const

Lane = Sequence[Atom]
_ONE_HOT_LANES = 2**19
_SCATTER_KINDS = {"add": "sum", "sub": "sum", "mul": "prod", "min": "min", "max": "max"}


def register(b: Builder, shape: Shape, dtype: Any, value: Atom | None = None) -> Buffer:
    return b.register("a temporary", Var(shape, dtype), value).buffer


def at(buffer: Buffer, lane: Lane) -> View:
    """Indexes the leading dimensions."""
    return View(buffer, (*(Span(index, None) for index in lane), *View.of(buffer).spans[len(lane) :]))


def reader(b: Builder, value: Atom) -> Callable[[Lane], Atom]:
    """A function that indexes the leading dimensions of the value."""
    if isinstance(value, Const):
        return lambda lane: Const(value.value, value.shape[len(lane) :])
    buffer = register(b, value.shape, value.dtype, value)
    return lambda lane: b.load(at(buffer, lane))


def each_lane(b: Builder, shape: Shape, build: Callable[[Lane], object], lane: Lane = ()) -> None:
    """Calls `build` for every position in the shape, in row-major order."""
    if len(lane) == len(shape):
        build(lane)
    elif shape[len(lane)] == 1:
        each_lane(b, shape, build, (*lane, ZERO))
    else:
        b.loop(const(shape[len(lane)]), lambda index: each_lane(b, shape, build, (*lane, index)))


def collect(b: Builder, lanes: Shape, rest: Shape, dtype: Any, build: Callable[[Lane], Atom]) -> Atom:
    """Stacks what `build` gives for each lane."""
    result = register(b, lanes + rest, dtype)
    each_lane(b, lanes, lambda lane: b.store(at(result, lane), build(lane)))
    return b.load(View.of(result))


class ScalarIndexing(Rewriter):
    def default(self, op: Op, *inputs: Atom) -> Any:
        return self.scatter(op, *inputs) if op.name.startswith("scatter") else self.copy(op, inputs)

    # Refs

    def lane_views(self, view: View) -> Callable[[Lane], View]:
        """The view at each position of its index arrays."""
        b, readers = self.b, {span.start: reader(self.b, span.start) for span in view.spans if span.start.shape}

        def index(span: Span, size: int, lane: Lane) -> Span:
            return Span(b.clamp(readers[span.start](lane), 0, size - 1), None) if span.start.shape else span

        return lambda lane: View(view.buffer, tuple(index(s, n, lane) for s, n in zip(view.spans, view.buffer.shape)))

    def on_load(self, op: Op, mask: Atom) -> Any:
        return self.gathered(self.view(op.view)) if op.view.gather_shape else self.copy(op, [mask])

    def gathered(self, view: View) -> Atom:
        views, lanes = self.lane_views(view), view.gather_shape
        return collect(self.b, lanes, view.shape[len(lanes) :], view.buffer.dtype, lambda i: self.b.load(views(i)))

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        if op.view.gather_shape:
            self.scattered(op, self.view(op.view), mask, value)
        else:
            self.copy(op, [mask, value])

    def on_atomic(self, op: Op, mask: Atom, value: Atom) -> None:
        b, view, kind = self.b, self.view(op.view), op.params["kind"]
        shape, on_chip = view.shape + view.buffer.shape, view.buffer.space in (Space.BLOCK, Space.REGISTER)
        if not (view.gather_shape and len(view.spans) == 1 and on_chip and math.prod(shape) <= _ONE_HOT_LANES):
            return self.on_store(op, mask, value)
        lanes = range(len(view.shape))  # a histogram: compare every lane with every bin at once
        index = b.broadcast(b.select(mask, view.spans[0].start, -1), shape, lanes)
        hit = b.equal(index, b.iota(shape, len(lanes)))
        terms = b.select(hit, b.broadcast(value, shape, lanes), identity(kind, value.dtype))
        return b.store(View.of(view.buffer), b.reduce(kind, terms, lanes), TRUE, "atomic", kind=kind)

    def scattered(self, op: Op, view: View, mask: Atom, value: Atom) -> None:
        b, views, masks, values = self.b, self.lane_views(view), reader(self.b, mask), reader(self.b, value)
        each_lane(b, view.gather_shape, lambda i: b.store(views(i), values(i), masks(i), op.name, **op.params))

    # Values

    def starts(self, x: Atom, indices: Atom, dims: Sequence[int], sizes: Shape) -> tuple[dict[int, Atom], Atom]:
        """The clamped starts along each indexed dimension, and where none of them needed clamping."""
        b, lanes = self.b, indices.shape[:-1]
        starts, inside = {}, b.broadcast(TRUE, lanes)
        for number, dim in enumerate(dims):
            index = b.convert(b.reshape(b.slice(indices, len(lanes), number, 1), lanes), INT)
            starts[dim] = b.clamp(index, 0, x.shape[dim] - sizes[dim])
            inside = b.all_of(inside, b.equal(starts[dim], index))
        return starts, inside

    def windows(
        self, x: Atom, starts: dict[int, Atom], batching: dict[int, int], sizes: Shape, dropped: Sequence[int]
    ) -> tuple[Buffer, Callable[[Lane], View]]:
        buffer = register(self.b, x.shape, x.dtype, x)
        readers = {dim: reader(self.b, start) for dim, start in starts.items()}

        def span(dim: int, lane: Lane) -> Span:
            start = readers[dim](lane) if dim in readers else lane[batching[dim]] if dim in batching else ZERO
            return Span(start, None if dim in dropped or dim in batching else sizes[dim])

        return buffer, lambda lane: View(buffer, tuple(span(dim, lane) for dim in range(len(sizes))))

    def on_gather(self, op: Op, x: Atom, indices: Atom) -> Atom:
        b, numbers, sizes, out = self.b, op.params["dimension_numbers"], op.params["slice_sizes"], op.output
        lanes, lane_dims = indices.shape[:-1], [d for d in range(len(out.shape)) if d not in numbers.offset_dims]
        starts, inside = self.starts(x, indices, numbers.start_index_map, sizes)
        dim, kept = next(iter(starts), 0), signature(op).dim_map(0)
        along_one = len(starts) == 1 and sizes[dim] == 1 and set(kept) == set(range(len(sizes))) - {dim}
        if along_one and x.shape[dim] <= math.prod(lanes):
            result = self.sweep(x, dim, b.broadcast(starts[dim], out.shape, lane_dims), [kept[d] for d in sorted(kept)])
        else:
            batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
            _, views = self.windows(x, starts, batching, sizes, numbers.collapsed_slice_dims)
            rest = tuple(out.shape[d] for d in numbers.offset_dims)
            stacked = collect(b, lanes, rest, x.dtype, lambda lane: b.load(views(lane)))
            result = b.transpose(stacked, map([*lane_dims, *numbers.offset_dims].index, range(len(out.shape))))
        if op.params["mode"] != GatherScatterMode.FILL_OR_DROP:
            return result
        return b.select(b.broadcast(inside, out.shape, lane_dims), result, const(op.params["fill_value"], x.dtype))

    def sweep(self, x: Atom, dim: int, index: Atom, dims: Sequence[int]) -> Atom:
        """Gathers along a short dimension by offering each of its positions to all lanes at once."""
        b, source = self.b, View.of(register(self.b, x.shape, x.dtype, x))
        result = View.of(register(b, index.shape, x.dtype))

        def offer(position: Atom) -> None:
            spans = (*source.spans[:dim], Span(position, None), *source.spans[dim + 1 :])
            value = b.broadcast(b.load(source._replace(spans=spans)), index.shape, dims)
            b.store(result, value, b.equal(index, position))

        b.loop(const(x.shape[dim]), offer)
        return b.load(result)

    def scatter(self, op: Op, x: Atom, indices: Atom, updates: Atom) -> Any:
        b, numbers, combine = self.b, op.params["dimension_numbers"], op.name[len("scatter_") :]
        if not combine and op.params.get("update_jaxpr") is not None and op.params["update_jaxpr"].eqns:
            return self.copy(op, [x, indices, updates])  # `.at[].apply`, which is left to the back end
        batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
        window = iter(updates.shape[dim] for dim in numbers.update_window_dims)
        sizes = tuple(
            1 if d in (*numbers.inserted_window_dims, *batching) else next(window) for d in range(len(x.shape))
        )
        starts, inside = self.starts(x, indices, numbers.scatter_dims_to_operand_dims, sizes)
        buffer, views = self.windows(x, starts, batching, sizes, numbers.inserted_window_dims)
        order = sorted(range(len(updates.shape)), key=lambda dim: dim in numbers.update_window_dims)
        values = reader(b, b.transpose(b.apply("neg", updates) if combine == "sub" else updates, order))
        masks = reader(b, TRUE if op.params["mode"] == GatherScatterMode.CLIP else inside)
        how: dict[str, Any] = {"name": "atomic", "kind": _SCATTER_KINDS[combine]} if combine else {}
        each_lane(b, indices.shape[:-1], lambda lane: b.store(views(lane), values(lane), masks(lane), **how))
        return b.load(View.of(buffer))
