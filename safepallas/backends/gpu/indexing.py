"""The part of expansion that deals with accesses, gathers, scatters and bitcasts."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from safepallas.backends.gpu import sorting
from safepallas.backends.supplied.bits import bits
from safepallas.backends.supplied.indexing import ScalarIndexing, register
from safepallas.errors import TargetError
from safepallas.ir.numerics import COMBINERS, is_float
from safepallas.ir.program import (
    BOOL,
    INT,
    TRUE,
    ZERO,
    Atom,
    Buffer,
    Const,
    Op,
    Program,
    Shape,
    Space,
    Span,
    Var,
    View,
    const,
    is_const,
    walk,
)

_ATOMIC_SCATTERS = {"scatter-add": "sum", "scatter-sub": "sum", "scatter-min": "min", "scatter-max": "max"}


def _whole_if_possible(view: View) -> View:
    """`ref[0, 0]` is all of a block whose first two dimensions have size 1."""
    picks_all = (size == 1 and span == Span(ZERO, None) for span, size in zip(view.spans, view.buffer.shape))
    return View.of(view.buffer) if all(one or view.spans_all(dim) for dim, one in enumerate(picks_all)) else view


class Indexing(ScalarIndexing):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._latest: dict[Buffer, Atom] = {}
        """What outputs hold, in straight-line code. Reusing it lets their stores share one pass over the inputs."""
        multiplies = any(op.name == "dot" for op in walk(program.body))  # a product is better off with a single use
        self._forwarded = set() if multiplies else {operand.buffer for operand in program.outputs}

    def run_region(self, op: Op, number: int) -> None:
        self._latest.clear()
        super().run_region(op, number)
        self._latest.clear()

    def default(self, op: Op, *inputs: Atom) -> Any:
        if op.name == "`bitcast_convert_type`":
            return self.repacked(inputs[0], op.output, max(len(inputs[0].shape), len(op.output.shape)) - 1)
        if op.name.replace("_", "-") in _ATOMIC_SCATTERS and op.output.dtype.itemsize > 1:
            return self.scatter_at_once(op, *inputs)
        return self.on_scatter(op, *inputs) if op.name.startswith("scatter") else self.copy(op, inputs)

    # Memory. Copies are synchronous here, so their semaphores have nothing to say.

    def on_signal(self, op: Op, *inputs: Atom) -> None:
        return None

    on_wait = on_effect = on_signal

    def on_load(self, op: Op, mask: Atom) -> Atom:
        if op.view.buffer.space is Space.SEMAPHORE:
            remedy = "Keep the count in a scratch ref."
            raise TargetError("the GPU back end cannot read a semaphore.", op.source.line, remedy)
        view = _whole_if_possible(self.view(op.view))
        known = self._latest.get(view.buffer) if view.is_whole else None
        return self.b.reshape(known or self.b.load(view), op.output.shape)

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        view = _whole_if_possible(self.view(op.view))
        mask, value = (self.b.reshape(x, view.shape) for x in (mask, value))
        self._latest.pop(view.buffer, None)
        if view.buffer in self._forwarded and view.is_whole and is_const(mask, True):
            self._latest[view.buffer] = value
        self.b.store(view, value, self.b.all_of(mask, self.b.negate(self.overwritten(view, mask))))

    def on_atomic(self, op: Op, mask: Atom, value: Atom) -> None:
        b, view, kind = self.b, self.view(op.view), op.params["kind"]
        self._latest.pop(view.buffer, None)
        if view.buffer not in self.program.operand_of and not view.gather_shape:  # no other thread has these lanes
            b.store(view, b.apply(COMBINERS[kind], b.load(view), value), mask)
        elif is_float(value.dtype) and value.dtype.itemsize == 1:
            raise TargetError(f"a GPU has no atomics on {value.dtype}.", op.source.line, "Accumulate in float32.")
        else:
            b.store(view, value, mask, "atomic", kind=kind)

    def overwritten(self, view: View, mask: Atom) -> Atom:
        """The lanes of a store that a later lane has the same indices as. As in NumPy, the last one wins."""
        b, count = self.b, math.prod(view.gather_shape)
        if count == 1:
            return const(False, BOOL, view.shape)
        maker = b.definitions.get(mask)  # type: ignore[arg-type]
        rank = len(view.gather_shape)
        if isinstance(mask, Const):
            mask = b.broadcast(TRUE, view.gather_shape)
        elif maker and maker.name == "broadcast" and all(dim < rank for dim in maker.params["dims"]):
            mask = b.broadcast(maker.inputs[0], view.gather_shape, maker.params["dims"])
        pairs = (count, *mask.shape[rank:], count)
        later = len(pairs) - 1
        hits = [b.less(b.iota(pairs, 0), b.iota(pairs, later))]
        hits.append(b.broadcast(b.reshape(mask, pairs[:-1]), pairs, [later, *range(1, later)]))
        for index in (b.reshape(span.start, [count]) for span in view.spans if span.start.shape):
            hits.append(b.equal(b.broadcast(index, pairs, [0]), b.broadcast(index, pairs, [later])))
        found = b.reshape(b.reduce("or", b.all_of(*hits), [later]), mask.shape)
        return b.broadcast(found, view.shape, range(len(mask.shape)))

    # Indexing values

    def take(self, x: Atom, positions: Sequence[Atom]) -> Atom:
        return self.b.emit("take", [x, *positions], positions[0].shape, x.dtype) if positions else x

    def positions(self, x: Atom, indices: Atom, shape: Shape, numbers: Any, sizes: Shape) -> tuple[list[Atom], Atom]:
        """Where each lane of a gather's result or a scatter's updates is in `x`, and whether that was in range.

        The two kinds of dimension numbers have the same fields in the same order.
        """
        b, (window_dims, dropped, indexed, batch_dims, index_batch_dims) = self.b, numbers
        lanes = [dim for dim in range(len(shape)) if dim not in window_dims]
        starts, inside = self.starts(x, indices, indexed, sizes)
        along = {dim: lanes[number] for dim, number in zip(batch_dims, index_batch_dims)}
        along.update(zip((dim for dim in range(len(sizes)) if dim not in (*batch_dims, *dropped)), window_dims))
        found = [b.iota(shape, along[dim]) if dim in along else const(0, INT, shape) for dim in range(len(sizes))]
        for dim, start in starts.items():
            found[dim] = b.add(found[dim], b.broadcast(start, shape, lanes))
        return found, b.broadcast(inside, shape, lanes)

    def on_gather(self, op: Op, x: Atom, indices: Atom) -> Atom:
        params = op.params
        found, inside = self.positions(x, indices, op.output.shape, params["dimension_numbers"], params["slice_sizes"])
        if params["mode"] != GatherScatterMode.FILL_OR_DROP:
            return self.take(x, found)
        return self.b.select(inside, self.take(x, found), const(params["fill_value"], x.dtype))

    def on_scatter(self, op: Op, *inputs: Atom) -> Atom:
        """One window at a time, in order."""
        result: list[Any] = []
        ops = self.b.region(lambda: result.append(self.scatter(op, *inputs)))
        if any(made.name == op.name for made in ops):
            remedy = "Gather the lanes, apply the function, and set them."
            raise TargetError("the GPU back end cannot lower `.at[].apply`.", op.source.line, remedy)
        self.run(ops)
        return self.read(result[0])

    def scatter_at_once(self, op: Op, x: Atom, indices: Atom, updates: Atom) -> Atom:
        b, numbers, kind = self.b, op.params["dimension_numbers"], _ATOMIC_SCATTERS[op.name.replace("_", "-")]
        window, dropped = (updates.shape[dim] for dim in numbers[0]), (*numbers[1], *numbers[3])
        sizes = tuple(1 if dim in dropped else next(window) for dim in range(len(x.shape)))
        found, inside = self.positions(x, indices, updates.shape, numbers, sizes)
        buffer = register(b, x.shape, x.dtype, x)
        view = View(buffer, tuple(Span(position, None) for position in found))
        mask = TRUE if op.params["mode"] == GatherScatterMode.CLIP else inside
        b.store(view, b.apply("neg", updates) if op.name.endswith("sub") else updates, mask, "atomic", kind=kind)
        return b.load(View.of(buffer))

    def on_bitcast(self, op: Op, x: Atom) -> Atom:
        """As on a TPU, neighbouring rows share a word."""
        return self.repacked(x, op.output, len(x.shape) - 2)

    def repacked(self, x: Atom, out: Var, axis: int) -> Atom:
        """Joins neighbours along the axis into wider elements, the first lowest, or splits them."""
        b, old, new = self.b, bits(x.dtype), bits(out.dtype)
        if old == new:
            return sorting.reinterpret(b, x, out.dtype)
        narrow, ratio = min(x.shape, out.shape, key=lambda shape: -math.prod(shape)), max(old, new) // min(old, new)
        parts, word = (*narrow[:axis], narrow[axis] // ratio, ratio, *narrow[axis + 1 :]), f"uint{max(32, old, new)}"
        shifts = b.convert(b.mul(b.iota(parts, axis + 1), min(old, new)), word)
        lanes = b.convert(sorting.reinterpret(b, x, jnp.dtype(f"uint{old}")), word)
        if new > old:
            lanes = b.reduce("or", b.apply("shift_left", b.reshape(lanes, parts), shifts), [axis + 1])
        else:
            words = b.reshape(lanes, (*parts[: axis + 1], 1, *parts[axis + 2 :]))
            lanes = b.apply("shift_right_logical", words, shifts)
        return sorting.reinterpret(b, b.convert(b.reshape(lanes, out.shape), jnp.dtype(f"uint{new}")), out.dtype)
