"""Kernels whose blocks a table places are still proved free of padding, so a device keeps no guard for them."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_everywhere, ints, numbers, refused
from jaxtyping import Float, Int

import safepallas as sp
from safepallas import In, Out, Scratch, SmemIn

RANGED = {"block": {"N": 8}, "steps": {"N": lambda stop: (0, stop[0])}, "init": {"o": 0}}


def guards(kernel, *arguments):
    return kernel.explain(*arguments, target="tpu").checks


@pytest.mark.parametrize("combine", [lambda old, x: 2 * x, lambda old, x: old + jnp.where(x < -0.5, x, 0)])
def test_padding_that_stays_in_an_outputs_overhang_needs_no_guard(combine):
    @sp.safe_kernel(**RANGED)
    def kernel(x: Float[In, "N D"], stop: Int[SmemIn, "1"], o: Float[Out, "N D"]):
        o[...] = combine(o[...], x[...])

    x = numbers(21, 128)
    assert not guards(kernel, x, ints(3))
    assert_everywhere(kernel, (x, ints(3)), combine(0, x))


def test_padding_that_moves_out_of_the_overhang_is_still_found():
    @sp.safe_kernel(**RANGED)
    def kernel(x: Float[In, "N D"], stop: Int[SmemIn, "1"], o: Float[Out, "N D"]):
        o[...] = x[...]
        o[:4] = o[4:]

    x = numbers(21, 128)
    assert guards(kernel, x, ints(2))
    assert_everywhere(kernel, (x, ints(1)), np.concatenate([x[4:8], x[4:8], 0 * x[8:]]))
    with refused(sp.PaddingError, "`o[17, 0]`"):
        kernel(x, ints(3))


def test_a_softmax_over_a_range_of_steps_needs_no_guard():
    @sp.safe_kernel(
        block={"Q": 8, "S": 128}, steps={"S": lambda n: (0, sp.cdiv(n[0], 128))}, init={"o": 0, "top": -np.inf}
    )
    def log_sum_exp(x: Float[In, "Q S"], n: Int[SmemIn, "1"], o: Float[Out, "Q 1"], top: Float[Scratch, "Q 1"]):
        scores = jnp.where(sp.index("S") < n[0], x[...], -jnp.inf)
        new = jnp.maximum(top[...], scores.max(1, keepdims=True))
        o[...] = o[...] * jnp.exp(top[...] - new) + jnp.exp(scores - new).sum(1, keepdims=True)
        top[...] = new

        @sp.when(sp.is_last("S"))
        def _():
            o[...] = jnp.log(o[...]) + top[...]

    x = numbers(11, 300)
    assert not guards(log_sum_exp, x, ints(290))
    assert_everywhere(log_sum_exp, (x, ints(290)), np.log(np.exp(x[:, :290]).sum(1, keepdims=True)))
