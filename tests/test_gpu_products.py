"""Operands of products whose rows are padded to whole cache lines. Every value is a small integer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import best_ways, integers, run
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out
from safepallas.backends.gpu import pipeline

BLOCK = {"M": 64, "N": 64, "K": 64}


def operands(m, k, n, *batch):
    a, b = integers(-3, 4, *batch, m, k, dtype="f4"), integers(-3, 4, *batch, k, n, dtype="f4", seed=1)
    return a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), a @ b


@sp.safe_kernel(block=BLOCK, init={"c": 0})
def matmul(a: Float[In, "*B M K"], b: Float[In, "*B K N"], c: Float32[Out, "*B M N"]):
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)


@best_ways
def test_rows_of_any_length_are_right_when_padded(way, monkeypatch):
    monkeypatch.setattr(pipeline, "_LEAST_PADDED_BYTES", 0)
    monkeypatch.setattr(pipeline, "_LEAST_REUSE", 1)
    a, b, want = operands(67, 131, 77, 2)
    np.testing.assert_array_equal(run(way, matmul.replace(), a, b), want)


@pytest.mark.parametrize(
    ("m", "k", "n", "pads"), [(4095, 4093, 4091, 2), (4095, 4096, 4096, 0), (4095, 4093, 64, 0), (500, 501, 502, 0)]
)
def test_only_a_large_operand_that_is_read_often_is_padded(m, k, n, pads):
    a, b = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    assert matmul.lower(a, b, target="gpu").as_text().count("stablehlo.pad") == pads
