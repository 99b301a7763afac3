"""Six ragged kernels, each written three ways: typed, as hand-masked raw Pallas, and in `jnp`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out, Scratch

B = 128
F32 = jnp.float32


class Benchmark(NamedTuple):
    shapes: list[tuple[int, ...]]
    typed: sp.Kernel
    raw: Callable
    """Takes a `pallas_call`, the arrays, and the `rows` of a block, whose other sides are 128."""
    plain: Callable

    def with_rows(self, rows):
        """The typed kernel with blocks of this many rows."""
        return self.typed.replace(block={axis: rows for axis in self.typed.options.block if axis in "MQ"})

    def arguments(self):
        rng = np.random.default_rng(0)
        return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in self.shapes]


def below(size, step, shape, dim):
    """The hand-written edge mask."""
    return step * shape[dim] + lax.broadcasted_iota(jnp.int32, shape, dim) < size


def blocks(rows, height, *others):
    return pl.cdiv(height, rows), *(pl.cdiv(size, B) for size in others)


def result(*shape):
    return jax.ShapeDtypeStruct(shape, F32)


def tile(rows):
    return pl.BlockSpec((rows, B), lambda i, j: (i, j))


@sp.safe_kernel(block={"M": B, "N": B})
def axpy(x: Float[In, "M N"], y: Float[In, "M N"], o: Float[Out, "M N"]):
    o[...] = 2 * x[...] + y[...]


def raw_axpy(call, x, y, rows=B):
    return call(
        axpy.function,
        result(*x.shape),
        grid=blocks(rows, *x.shape),
        in_specs=[tile(rows), tile(rows)],
        out_specs=tile(rows),
    )(x, y)


@sp.safe_kernel(block={"M": B, "N": B}, init={"o": 0})
def exp_row_sum(x: Float[In, "M N"], o: Float[Out, "M 1"]):
    o[...] += jnp.exp(x[...]).sum(1, keepdims=True)


def raw_exp_row_sum(call, x, rows=B):
    def body(x_ref, o):
        j = pl.program_id(1)

        @pl.when(j == 0)
        def _():
            o[...] = jnp.zeros_like(o)

        o[...] += jnp.where(below(x.shape[1], j, x_ref.shape, 1), jnp.exp(x_ref[...]), 0).sum(1, keepdims=True)

    column = pl.BlockSpec((rows, 1), lambda i, j: (i, 0))
    return call(body, result(len(x), 1), grid=blocks(rows, *x.shape), in_specs=[tile(rows)], out_specs=column)(x)


@sp.safe_kernel(block={"M": B})
def softmax(x: Float[In, "M N"], o: Float[Out, "M N"]):
    o[...] = jax.nn.softmax(x[...], axis=1)


def raw_softmax(call, x, rows=B):
    def body(x_ref, o):
        o[...] = jax.nn.softmax(jnp.where(below(x.shape[1], 0, o.shape, 1), x_ref[...], -jnp.inf), axis=1)

    strip = pl.BlockSpec((rows, B * pl.cdiv(x.shape[1], B)), lambda i: (i, 0))
    return call(body, result(*x.shape), grid=blocks(rows, len(x)), in_specs=[strip], out_specs=strip)(x)


@sp.safe_kernel(block={"M": B, "N": B, "K": B}, init={"c": 0})
def matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"]):
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=F32)


def raw_matmul(call, a, b, rows=B):
    (m, k), n = a.shape, b.shape[1]

    def body(a, b, c):
        step = pl.program_id(2)

        @pl.when(step == 0)
        def _():
            c[...] = jnp.zeros_like(c)

        c[...] += jnp.where(below(k, step, a.shape, 1), a[...], 0) @ jnp.where(below(k, step, b.shape, 0), b[...], 0)

    specs = [pl.BlockSpec((rows, B), lambda i, j, k: (i, k)), pl.BlockSpec((B, B), lambda i, j, k: (k, j))]
    product = pl.BlockSpec((rows, B), lambda i, j, k: (i, j))
    return call(body, result(m, n), grid=blocks(rows, m, n, k), in_specs=specs, out_specs=product)(a, b)


@sp.safe_kernel(block={"M": B, "N": B})
def transpose(x: Float[In, "M N"], o: Float[Out, "N M"]):
    o[...] = x[...].T


def raw_transpose(call, x, rows=B):
    mirrored = pl.BlockSpec((B, rows), lambda i, j: (j, i))
    shape = result(*x.shape[::-1])
    return call(transpose.function, shape, grid=blocks(rows, *x.shape), in_specs=[tile(rows)], out_specs=mirrored)(x)


def attend(scores, values, top, weight, acc):
    """One step of an online softmax."""
    new_top = jnp.maximum(top[...], scores.max(1, keepdims=True))
    p, decay = jnp.exp(scores - new_top), jnp.exp(top[...] - new_top)
    weight[...] = weight[...] * decay + p.sum(1, keepdims=True)
    acc[...] = acc[...] * decay + p @ values
    top[...] = new_top


@sp.safe_kernel(block={"H": None, "Q": B, "S": B}, init={"top": -np.inf, "weight": 0, "acc": 0})
def attention(
    q: Float[In, "H Q D"],
    k: Float[In, "H S D"],
    v: Float[In, "H S D"],
    o: Float[Out, "H Q D"],
    top: Float32[Scratch, "Q 1"],
    weight: Float32[Scratch, "Q 1"],
    acc: Float32[Scratch, "Q D"],
):
    @sp.when(sp.program_id("S") * len(k) < (sp.program_id("Q") + 1) * len(q))
    def _():
        visible = sp.index("S")[None, :] <= sp.index("Q")[:, None]
        attend(jnp.where(visible, q[...] @ k[...].T * sp.size("D") ** -0.5, -jnp.inf), v[...], top, weight, acc)

    @sp.when(sp.is_last("S"))
    def _():
        o[...] = acc[...] / weight[...]


def raw_attention(call, q, k, v, rows=B):
    heads, length, depth = q.shape

    def body(q, k, v, o, top, weight, acc):
        i, j = pl.program_id(1), pl.program_id(2)

        @pl.when(j == 0)
        def _():
            top[...], weight[...], acc[...] = jnp.full_like(top, -jnp.inf), jnp.zeros_like(weight), jnp.zeros_like(acc)

        @pl.when(j * B < (i + 1) * rows)
        def _():
            row, column = (
                start + lax.broadcasted_iota(jnp.int32, (rows, B), dim) for dim, start in enumerate((i * rows, j * B))
            )
            scores = jnp.where((column <= row) & (column < length), q[...] @ k[...].T * depth**-0.5, -jnp.inf)
            attend(scores, jnp.where(below(length, j, v.shape, 0), v[...], 0), top, weight, acc)

        @pl.when(j == pl.cdiv(length, B) - 1)
        def _():
            o[...] = acc[...] / weight[...]

    queries = pl.BlockSpec((None, rows, depth), lambda h, i, j: (h, i, 0))
    keys = pl.BlockSpec((None, B, depth), lambda h, i, j: (h, j, 0))
    scratch = [pltpu.VMEM((rows, width), F32) for width in (1, 1, depth)]
    options = dict(in_specs=[queries, keys, keys], out_specs=queries, scratch_shapes=scratch)
    return call(body, result(*q.shape), grid=(heads, *blocks(rows, length, length)), **options)(q, k, v)


def plain_attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)) @ v


WIDE = (2001, 1999)
BENCHMARKS = {
    "axpy": Benchmark([WIDE, WIDE], axpy, raw_axpy, lambda x, y: 2 * x + y),
    "exp, row sum": Benchmark([WIDE], exp_row_sum, raw_exp_row_sum, lambda x: jnp.exp(x).sum(1, keepdims=True)),
    "softmax": Benchmark([(4001, 1000)], softmax, raw_softmax, jax.nn.softmax),
    "matmul": Benchmark([(1000, 1100), (1100, 900)], matmul, raw_matmul, jnp.matmul),
    "transpose": Benchmark([WIDE], transpose, raw_transpose, jnp.transpose),
    "causal attention": Benchmark([(4, 1000, 64)] * 3, attention, raw_attention, plain_attention),
}
