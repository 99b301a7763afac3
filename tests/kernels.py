"""The conformance kernels, each with a NumPy reference and the shapes that every target is tried on."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import BFloat16, Bool, Float, Float32, Int, Int8, Int32

import safepallas as sp
from safepallas import In, InOut, Out, Scratch

CASES = {}
FORMS = ("even", "ragged", "small")
_RAGGED = {"M": 131, "K": 301, "N": 203, "Q": 131, "S": 203}
_SMALL = {"M": 5, "K": 37, "N": 19, "Q": 5, "S": 19}


@dataclass(frozen=True)
class Case:
    kernel: sp.Kernel
    reference: Callable
    dtype: object = np.float32
    """Of the inputs whose annotation leaves it open."""
    tolerance: float = 1e-4
    fixed: dict = field(default_factory=dict)
    """Sizes that are the same in every form."""

    def sizes(self, form):
        block = self.kernel.options.block or {}
        axes = [axis for axis in self.kernel.signature.axes if axis not in self.fixed]
        even = {axis: 2 * (block.get(axis) or 64) for axis in axes}
        return {axis: {"even": even, "ragged": _RAGGED, "small": _SMALL}[form][axis] for axis in axes} | self.fixed

    def arguments(self, sizes, seed=0):
        """Mostly negative values, so that padding read as zero would change a maximum or a comparison."""
        rng, arrays = np.random.default_rng(seed), []
        for ref in self.kernel.signature.inputs:
            shape = [sizes[axis] for axis in ref.axes]
            values = (
                rng.uniform(-2, 0.25, shape)
                if jnp.issubdtype(self.dtype, jnp.floating)
                else rng.integers(-100, -1, shape)
            )
            arrays.append(values.astype(self.dtype))
        return arrays

    def expected(self, arguments):
        wide = [x.astype(np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else np.int64) for x in arguments]
        return self.reference(*wide)

    def check(self, got, arguments):
        for one, wanted in zip(
            *(x if isinstance(x, tuple) else (x,) for x in (got, self.expected(arguments))), strict=True
        ):
            assert one.shape == np.shape(wanted)
            np.testing.assert_allclose(np.asarray(one, np.float64), wanted, rtol=self.tolerance, atol=self.tolerance)


def case(reference, **options):
    def register(kernel):
        CASES[kernel.__name__] = Case(kernel, reference, **options)
        return kernel

    return register


TILES, ROWS = {"M": 64, "N": 128}, {"M": 64}
CUBE = {"M": 128, "N": 128, "K": 128}


def np_softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@case(lambda x, y: 2 * x + y)
@sp.safe_kernel(block=TILES)
def axpy(x: Float[In, "M N"], y: Float[In, "M N"], o: Float[Out, "M N"]):
    o[...] = 2 * x[...] + y[...]


@case(lambda x, b: np.maximum(x + b + 2, 0))
@sp.safe_kernel(block=TILES)
def bias_relu(x: Float[In, "M N"], b: Float[In, "N"], o: Float[Out, "M N"]):
    o[...] = jax.nn.relu(x[...] + b[...] + 2)


@case(lambda x, y: y + np.tanh(x))
@sp.safe_kernel(block=TILES)
def in_place(x: Float[In, "M N"], y: Float[InOut, "M N"]):
    y[...] += jnp.tanh(x[...])


@case(lambda x: x.sum(1))
@sp.safe_kernel(block=TILES, init={"o": 0})
def row_sum(x: Float[In, "M N"], o: Float[Out, "M"]):
    o[...] += x[...].sum(1)


@case(lambda x: np.exp(x).sum(1))
@sp.safe_kernel(block=TILES, init={"o": 0})
def exp_row_sum(x: Float[In, "M N"], o: Float[Out, "M"]):
    o[...] += jnp.exp(x[...]).sum(1)


@case(lambda x: x.max(0), dtype=np.int32, tolerance=0)
@sp.safe_kernel(block=TILES, init={"o": np.iinfo(np.int32).min})
def int_column_max(x: Int[In, "M N"], o: Int[Out, "N"]):
    o[...] = jnp.maximum(o[...], x[...].max(0))


@case(lambda x: (x <= 0).sum(0), tolerance=0)
@sp.safe_kernel(block=TILES, init={"o": 0})
def count_not_positive(x: Float[In, "M N"], o: Int32[Out, "N"]):
    o[...] += (x[...] <= 0).sum(0, dtype=jnp.int32)


@case(lambda x: (x < 0.24).all(1), tolerance=0)
@sp.safe_kernel(block=TILES, init={"o": True})
def row_all(x: Float[In, "M N"], o: Bool[Out, "M"]):
    o[...] &= (x[...] < 0.24).all(1)


@case(lambda x: x.sum(), tolerance=1e-3)
@sp.safe_kernel(block=TILES, init={"wide": 0})
def total(x: Float[In, "M N"], o: Float[Out, ""], wide: Float[Scratch, "M N"]):
    wide[...] += x[...]

    @sp.when(sp.is_last("M") & sp.is_last("N"))
    def _():
        o[...] = wide[...].sum()


@case(lambda x: (x.mean(1), x.var(1)))
@sp.safe_kernel(block={"M": 64, "N": 256}, sequential=("N",))
def moments(x: Float[In, "M N"], mean: Float[Out, "M"], variance: Float[Out, "M"]):
    @sp.when(sp.is_first("N"))
    def _():
        mean[...] = variance[...] = 0

    mean[...] += x[...].sum(1) / sp.size("N")
    variance[...] += (x[...] ** 2).sum(1) / sp.size("N")

    @sp.when(sp.is_last("N"))
    def _():
        variance[...] -= mean[...] ** 2


@case(np_softmax)
@sp.safe_kernel(block=ROWS)
def softmax(x: Float[In, "M N"], o: Float[Out, "M N"]):
    o[...] = jax.nn.softmax(x[...], axis=1)


@case(lambda x, g, b: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-2) * g + b)
@sp.safe_kernel(block=ROWS)
def layer_norm(x: Float[In, "M N"], gain: Float[In, "N"], bias: Float[In, "N"], o: Float[Out, "M N"]):
    v = x[...]
    o[...] = (v - v.mean(1, keepdims=True)) * lax.rsqrt(v.var(1, keepdims=True) + 1e-2) * gain[...] + bias[...]


@case(lambda x: x.argmax(1), tolerance=0)
@sp.safe_kernel(block=TILES, init={"best": -np.inf, "o": 0})
def row_argmax(x: Float[In, "M N"], o: Int32[Out, "M"], best: Float[Scratch, "M"]):
    top = x[...].max(1)
    o[...] = jnp.where(top > best[...], x[...].argmax(1).astype(jnp.int32) + sp.program_id("N") * x.shape[1], o[...])
    best[...] = jnp.maximum(best[...], top)


@case(lambda a, b: a @ b)
@sp.safe_kernel(block=CUBE, init={"c": 0})
def matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"]):
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)


@case(lambda a, b: a @ b, dtype=jnp.bfloat16, tolerance=1e-2)
@sp.safe_kernel(block=CUBE, init={"acc": 0})
def matmul_bf16(a: BFloat16[In, "M K"], b: BFloat16[In, "K N"], c: BFloat16[Out, "M N"], acc: Float32[Scratch, "M N"]):
    acc[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)

    @sp.when(sp.is_last("K"))
    def _():
        c[...] = acc[...]


@case(lambda a, b: a @ b, dtype=np.int8, tolerance=0)
@sp.safe_kernel(block=CUBE, init={"c": 0})
def matmul_int8(a: Int8[In, "M K"], b: Int8[In, "K N"], c: Int32[Out, "M N"]):
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.int32)


@case(lambda a, b: (a + 1) @ (b + 1))
@sp.safe_kernel(block=CUBE, init={"c": 0})
def shifted_matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"]):
    c[...] += (a[...] + 1) @ (b[...] + 1)


@case(lambda x: x.T, tolerance=0)
@sp.safe_kernel(block={"M": 128, "N": 128})
def transpose(x: Float[In, "M N"], o: Float[Out, "N M"]):
    o[...] = x[...].T


@case(lambda x: x.cumsum(1))
@sp.safe_kernel(block=TILES, sequential=("N",), init={"carry": 0})
def running_sum(x: Float[In, "M N"], o: Float[Out, "M N"], carry: Float[Scratch, "M"]):
    o[...] = jnp.cumsum(x[...], axis=1) + carry[...][:, None]
    carry[...] += x[...].sum(1)


def np_attention(q, k, v, causal=False):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return np_softmax(np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf)) @ v


def attend(scores, v, top, weight, acc):
    """One step of an online softmax."""
    new_top = jnp.maximum(top[...], scores.max(1))
    p, decay = jnp.exp(scores - new_top[:, None]), jnp.exp(top[...] - new_top)
    weight[...] = weight[...] * decay + p.sum(1)
    acc[...] = acc[...] * decay[:, None] + p @ v[...]
    top[...] = new_top


ONLINE = {"block": {"H": None, "Q": 128, "S": 128}, "init": {"top": -np.inf, "weight": 0, "acc": 0}}


@case(np_attention, fixed={"H": 2, "D": 64})
@sp.safe_kernel(**ONLINE)
def flash_attention(
    q: Float[In, "H Q D"],
    k: Float[In, "H S D"],
    v: Float[In, "H S D"],
    o: Float[Out, "H Q D"],
    top: Float32[Scratch, "Q"],
    weight: Float32[Scratch, "Q"],
    acc: Float32[Scratch, "Q D"],
):
    attend(q[...] @ k[...].T * sp.size("D") ** -0.5, v, top, weight, acc)

    @sp.when(sp.is_last("S"))
    def _():
        o[...] = acc[...] / weight[...][:, None]


@case(lambda q, k, v: np_attention(q, k, v, causal=True), fixed={"H": 2, "D": 64})
@sp.safe_kernel(**ONLINE)
def causal_attention(
    q: Float[In, "H Q D"],
    k: Float[In, "H S D"],
    v: Float[In, "H S D"],
    o: Float[Out, "H Q D"],
    top: Float32[Scratch, "Q"],
    weight: Float32[Scratch, "Q"],
    acc: Float32[Scratch, "Q D"],
):
    @sp.when(sp.program_id("S") * len(k) < (sp.program_id("Q") + 1) * len(q))
    def _():
        visible = sp.index("S")[None, :] <= sp.index("Q")[:, None]
        attend(jnp.where(visible, q[...] @ k[...].T * sp.size("D") ** -0.5, -jnp.inf), v, top, weight, acc)

    @sp.when(sp.is_last("S"))
    def _():
        o[...] = acc[...] / weight[...][:, None]
