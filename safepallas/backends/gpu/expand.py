"""Rewrites a Program in the few kinds of op that the GPU lowering knows.

Those are elementwise ops, moves, `reduce`, accesses and control flow, and two of its own:

- `take(x, *positions)`: each lane of the output is the lane of `x` at those positions.
- `matmul(a, b, start)`: `start + a @ b` on the tensor cores, for matrices with at most one batch dimension.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode, Precision

from safepallas.backends.gpu import sorting
from safepallas.backends.supplied.indexing import ScalarIndexing
from safepallas.backends.supplied.moves import wide
from safepallas.errors import TargetError
from safepallas.ir.dims import ELEMENTWISE, MOVES
from safepallas.ir.numerics import COMBINERS, identity, is_float
from safepallas.ir.program import BOOL, INT, TRUE, Atom, Const, Op, Program, Space, Var, View, const, is_const, walk
from safepallas.ir.prune import prune

_KEPT = ELEMENTWISE | MOVES | {"iota", "alloc", "check", "print"}
_FLOAT = np.dtype(np.float32)
_ONE_PASS = (Precision.DEFAULT, Precision.HIGH)


def expand(program: Program) -> Program:
    return prune(_Expansion(program).rewrite())


def _multiplied_as(x: np.dtype, y: np.dtype) -> np.dtype | None:
    """The dtype in which the tensor cores multiply these two exactly as they are, if there is one."""
    if x == y and x in (np.int8, np.float16):
        return x
    if all(d == jnp.bfloat16 or d.itemsize == 1 for d in (x, y)) and (is_float(x) or is_float(y)):
        return np.dtype(jnp.bfloat16)
    return _FLOAT if all(is_float(d) and d.itemsize <= 4 for d in (x, y)) else None


class _Expansion(ScalarIndexing):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.uses = Counter(atom for op in walk(program.body) for atom in op.uses())

    def step(self, op: Op) -> None:
        if any(jnp.issubdtype(var.dtype, jnp.complexfloating) for var in op.outputs):
            remedy = "Pass the real and imaginary parts as two arrays."
            raise TargetError("the GPU back end has no complex numbers.", op.source.line, remedy)
        super().step(op)

    def default(self, op: Op, *inputs: Atom) -> Any:
        if op.name.startswith("prng_"):
            remedy = "Use `sp.random_bits(seed, *positions)`, which gives the same bits on every target."
            raise TargetError("`pltpu.prng_*` needs the random number generator of a TPU.", op.source.line, remedy)
        if op.name in _KEPT or (op.name.startswith("scatter") and op.name != "scatter_apply"):
            return super().default(op, *inputs)
        remedy = "Compute it outside the kernel, or write it with elementwise ops, reductions and contractions."
        raise TargetError(f"the GPU back end cannot lower `{op.name}`.", op.source.line, remedy)

    # Memory. Copies are synchronous here, so their semaphores have nothing to say.

    def on_signal(self, op: Op, *inputs: Atom) -> None:
        return None

    on_wait = on_effect = on_signal

    def on_load(self, op: Op, mask: Atom) -> Atom:
        if op.view.buffer.space is Space.SEMAPHORE:
            remedy = "Keep the count in a scratch ref."
            raise TargetError("the GPU back end cannot read a semaphore.", op.source.line, remedy)
        return self.b.load(self.view(op.view))

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        view = self.view(op.view)
        self.b.store(view, value, self.b.all_of(mask, self.b.negate(self.overwritten(view, mask))))

    def on_atomic(self, op: Op, mask: Atom, value: Atom) -> None:
        self.b.store(self.view(op.view), value, mask, "atomic", kind=op.params["kind"])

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

    def clamped(self, x: Atom, starts: Sequence[Atom], sizes: Sequence[int]) -> list[Atom]:
        return [self.b.clamp(self.b.convert(s, INT), 0, n - size) for s, size, n in zip(starts, sizes, x.shape)]

    def on_dynamic_slice(self, op: Op, x: Atom, *starts: Atom) -> Atom:
        b, shape = self.b, op.output.shape
        return self.take(x, [b.add(b.iota(shape, dim), s) for dim, s in enumerate(self.clamped(x, starts, shape))])

    def on_dynamic_update_slice(self, op: Op, x: Atom, update: Atom, *starts: Atom) -> Atom:
        b = self.b
        positions = [b.sub(b.iota(x.shape, dim), s) for dim, s in enumerate(self.clamped(x, starts, update.shape))]
        inside = (b.equal(b.clamp(p, 0, size - 1), p) for p, size in zip(positions, update.shape))
        return b.select(b.all_of(*inside), self.take(update, positions), x)

    def on_gather(self, op: Op, x: Atom, indices: Atom) -> Atom:
        b, numbers, shape = self.b, op.params["dimension_numbers"], op.output.shape
        lanes = [dim for dim in range(len(shape)) if dim not in numbers.offset_dims]
        starts, inside = self.starts(x, indices, numbers.start_index_map, op.params["slice_sizes"])
        along = {d: lanes[i] for d, i in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)}
        windows = [d for d in range(len(x.shape)) if d not in along and d not in numbers.collapsed_slice_dims]
        along.update(zip(windows, numbers.offset_dims))
        zero = const(0, INT, shape)
        offsets = [b.iota(shape, along[dim]) if dim in along else zero for dim in range(len(x.shape))]
        result = self.take(
            x, [b.add(o, b.broadcast(starts[d], shape, lanes)) if d in starts else o for d, o in enumerate(offsets)]
        )
        if op.params["mode"] != GatherScatterMode.FILL_OR_DROP:
            return result
        return b.select(b.broadcast(inside, shape, lanes), result, const(op.params["fill_value"], x.dtype))

    def on_bitcast(self, op: Op, x: Atom) -> Atom:
        """As on a TPU, neighbouring rows share a word."""
        return self.repacked(x, op.output, len(x.shape) - 2)

    def on_bitcast_convert_type(self, op: Op, x: Atom) -> Atom:
        return self.repacked(x, op.output, max(len(x.shape), len(op.output.shape)) - 1)

    def repacked(self, x: Atom, out: Var, axis: int) -> Atom:
        """Joins neighbours along the axis into wider elements, the first lowest, or splits them."""
        b, old, new = self.b, x.dtype.itemsize, out.dtype.itemsize
        if old == new:
            return sorting.reinterpret(b, x, out.dtype)
        narrow, ratio = min(x.shape, out.shape, key=lambda shape: -math.prod(shape)), max(old, new) // min(old, new)
        parts, word = (*narrow[:axis], narrow[axis] // ratio, ratio, *narrow[axis + 1 :]), f"u{max(4, old, new)}"
        shifts = b.convert(b.mul(b.iota(parts, axis + 1), 8 * min(old, new)), word)
        bits = b.convert(sorting.reinterpret(b, x, f"u{old}"), word)
        if new > old:
            bits = b.reduce("or", b.apply("shift_left", b.reshape(bits, parts), shifts), [axis + 1])
        else:
            words = b.reshape(bits, (*parts[: axis + 1], 1, *parts[axis + 2 :]))
            bits = b.apply("shift_right_logical", words, shifts)
        return sorting.reinterpret(b, b.convert(b.reshape(bits, out.shape), f"u{new}"), out.dtype)

    # Combining

    def on_reduce(self, op: Op, x: Atom) -> Atom:
        b, kind = self.b, op.params["kind"]
        return b.convert(
            b.reduce(kind, x if x.dtype == BOOL else b.convert(x, wide(x.dtype)), op.params["axes"]), x.dtype
        )

    def on_arg_reduce(self, op: Op, x: Atom) -> Atom:
        b, (axis,) = self.b, op.params["axes"]
        x = b.convert(x, wide(x.dtype))
        extreme = b.broadcast(b.reduce(op.params["kind"], x, [axis]), x.shape, set(range(len(x.shape))) - {axis})
        hit = b.any_of(b.equal(x, extreme), b.apply("ne", x, x))  # a NaN is the extreme, and equals nothing
        return b.convert(b.reduce("min", b.select(hit, b.iota(x.shape, axis), x.shape[axis]), [axis]), op.output.dtype)

    def on_cumulate(self, op: Op, x: Atom) -> Atom:
        """Doubles the reach of each lane at every step. Placement decides which steps go through shared memory."""
        b, kind, axis = self.b, op.params["kind"], op.params["axis"]
        x = b.convert(x, wide(x.dtype))
        for bit in range((x.shape[axis] - 1).bit_length()):
            shift = -(1 << bit) if op.params["reverse"] else 1 << bit
            config = tuple((shift, -shift, 0) if dim == axis else (0, 0, 0) for dim in range(len(x.shape)))
            other = b.emit("pad", [x, identity(kind, x.dtype)], x.shape, x.dtype, config=config)
            if kind == "logsumexp":
                gap = b.select(b.equal(x, other), 0, b.apply("neg", b.apply("abs", b.sub(x, other))))
                x = b.add(b.apply("max", x, other), b.apply("log1p", b.apply("exp", gap)))
            else:
                x = b.apply(COMBINERS[kind], x, other)
        return b.convert(x, op.output.dtype)

    def on_sort(self, op: Op, *operands: Atom) -> list[Atom]:
        keys = [sorting.sort_key(self.b, x) for x in operands[: op.params["keys"]]]
        positions = sorting.order(self.b, keys, op.params["axis"], op.output.shape)
        return [self.take(x, positions) for x in operands]

    def on_top_k(self, op: Op, x: Atom) -> list[Atom]:
        b, axis = self.b, op.params["axis"]
        positions = sorting.order(b, [b.apply("not", sorting.total_order(b, x))], axis, op.output.shape)
        return [self.take(x, positions), b.convert(positions[axis], op.outputs[1].dtype)]

    def on_dot(self, op: Op, x: Atom, y: Atom) -> Atom:
        b, out, (contracted, batch) = self.b, op.output, op.params["dimension_numbers"]
        free = [[d for d in range(len(z.shape)) if d not in (*contracted[i], *batch[i])] for i, z in enumerate((x, y))]
        size = lambda z, dims: math.prod(z.shape[dim] for dim in dims)
        count, m, n, k = size(x, batch[0]), size(x, free[0]), size(y, free[1]), size(x, contracted[0])
        leading = (count,) if count > 1 else ()
        x = b.reshape(b.transpose(x, [*batch[0], *free[0], *contracted[0]]), (*leading, m, k))
        y = b.reshape(b.transpose(y, [*batch[1], *contracted[1], *free[1]]), (*leading, k, n))
        dtype, rank = _multiplied_as(x.dtype, y.dtype), len(leading)
        if dtype is not None and min(m, n) > 1 and m * n >= 128 and k >= 8 and out.dtype.itemsize <= 4:
            start = const(0, _FLOAT if is_float(dtype) else INT, (*leading, m, n))
            precision = op.params["precision"]
            rounded = isinstance(precision, tuple) and all(p in _ONE_PASS for p in precision)
            inputs = [b.convert(x, dtype), b.convert(y, dtype), start]
            total = b.emit("matmul", inputs, start.shape, start.dtype, split=dtype == _FLOAT and not rounded)
        else:  # the dimension that comes last is the one that threads share
            depth = rank + (1 if n >= 32 and len(op.inputs[1].shape) - 1 in free[1] else 2)
            shape = (*leading, m, k, n) if depth == rank + 1 else (*leading, m, n, k)
            dtype = wide(out.dtype if is_float(out.dtype) or not is_float(x.dtype) else x.dtype)
            x = b.broadcast(b.convert(x, dtype), shape, [*range(rank + 1), depth])
            y = b.broadcast(b.convert(y, dtype), shape, [*range(rank), depth, 2 * rank + 3 - depth])
            total = b.reduce("sum", b.mul(x, y), [depth])
        return b.convert(b.reshape(total, out.shape), out.dtype)

    def on_add(self, op: Op, x: Atom, y: Atom) -> Any:
        """The tensor cores add to their accumulator for free."""
        for old, product, other in zip(op.inputs, (x, y), (y, x)):
            maker = self.b.definitions.get(product)  # type: ignore[arg-type]
            direct = maker and maker.name == "matmul" and self.program.definitions[old].name == "dot"  # type: ignore[index]
            if maker and direct and is_const(maker.inputs[2], 0) and self.uses[old] == 1 and maker in self.b.ops:
                return self.b.emit("matmul", [*maker.inputs[:2], other], product.shape, product.dtype, **maker.params)
        return self.copy(op, [x, y])
