"""What makes a large product fast: steps that overlap, programs launched in bands, and padded rows.

Every value is a small integer, so all results are exact.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import best_ways, emulate, integers, needs_compiler, run
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out
from safepallas.backends.gpu import pipeline

BLOCK = {"M": 64, "N": 64, "K": 64}


def operands(m, k, n, *batch):
    a, b = integers(-3, 4, *batch, m, k, dtype="f4"), integers(-3, 4, *batch, k, n, dtype="f4", seed=1)
    return a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), a @ b


def product(a, b):
    return jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)


@sp.safe_kernel(block=BLOCK, init={"c": 0})
def matmul(a: Float[In, "*B M K"], b: Float[In, "*B K N"], c: Float32[Out, "*B M N"]):
    c[...] += product(a, b)


@sp.safe_kernel(block=BLOCK, init={"c": 0, "seen": 0})
def watched(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"], seen: Float32[Out, "M N"]):
    c[...] += product(a, b)

    @sp.when(sp.program_id("K") == 2)
    def _():
        seen[...] = c[...]
        c[...] *= 2


@sp.safe_kernel(block=BLOCK, init={"c": 0})
def every_other(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"]):
    @sp.when(sp.program_id("K") % 2 == 0)
    def _():
        c[...] += product(a, b)


@needs_compiler
def test_a_step_does_not_wait_for_its_product():
    a, b, want = operands(70, 456, 72)
    got, compiled = emulate(matmul, a, b)
    np.testing.assert_array_equal(got, want)
    assert "wgmma.wait_group.sync.aligned 1" in compiled.ptx
    assert "injected" not in compiled.report and "serialized" not in compiled.report


@best_ways
def test_an_accumulator_can_be_read_and_changed_between_steps(way):
    a, b, want = operands(70, 456, 72)
    early = a[:, :192].astype("f4") @ b[:192].astype("f4")
    np.testing.assert_array_equal(run(way, watched, a, b), (want + early, early))


@best_ways
def test_steps_that_skip_their_product_keep_their_blocks(way):
    a, b, _ = operands(70, 456, 72)
    np.testing.assert_array_equal(run(way, every_other, a, b), (a * (np.arange(456) // 64 % 2 == 0)).astype("f4") @ b)


@best_ways
def test_bands_reach_every_block(way):
    a, b, want = operands(18 * 16 - 3, 16, 16 * 8)
    np.testing.assert_array_equal(run(way, matmul.replace(block={"M": 16, "N": 8}), a, b), want)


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
