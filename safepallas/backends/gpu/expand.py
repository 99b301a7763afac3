"""Rewrites a Program in the few kinds of op that the GPU lowering knows.

Those are elementwise ops, moves, `reduce`, accesses and control flow, and two of its own:

- `take(x, *positions)`: each lane of the output is the lane of `x` at those positions.
- `matmul(a, b, start)`: `start + a @ b` on the tensor cores, for matrices with at most one batch dimension.
"""

import math
from collections import Counter
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from safepallas.backends.gpu import sorting
from safepallas.backends.gpu.indexing import Indexing
from safepallas.backends.supplied.moves import wide
from safepallas.errors import TargetError
from safepallas.ir.dims import ELEMENTWISE, MOVES
from safepallas.ir.numerics import COMBINERS, identity, is_float
from safepallas.ir.program import BOOL, INT, Atom, Op, Program, const, is_const, walk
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


class _Expansion(Indexing):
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
        if op.name in _KEPT or op.name.startswith(("scatter", "`bitcast_convert_type`")):
            return super().default(op, *inputs)
        remedy = "Compute it outside the kernel, or write it with elementwise ops, reductions and contractions."
        raise TargetError(f"the GPU back end cannot lower `{op.name.strip('`')}`.", op.source.line, remedy)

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

    def on_lt_to(self, op: Op, *operands: Atom) -> Atom:
        return self.b.apply(op.name.removesuffix("_to"), *(sorting.total_order(self.b, x) for x in operands))

    on_le_to = on_eq_to = on_lt_to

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
