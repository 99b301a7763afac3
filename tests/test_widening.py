"""The CPU runtime widens a block only where that changes nothing."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers
from jax import lax
from jaxtyping import Float

import safepallas as sp
from safepallas import In, Out, Scratch

X = numbers(19)
BLOCKS = X[:8], X[8:16], X[16:]


@pytest.mark.parametrize(
    "step",
    [
        lambda xp, o, x: o + x.sum() + 1,
        lambda xp, o, x: o / 2 + x.sum(),
        lambda xp, o, x: o + x.max(),
        lambda xp, o, x: o + x.sum() * x.sum(),
        lambda xp, o, x: x.sum() - o,
        lambda xp, o, x: o + (x - o).sum(),
        lambda xp, o, x: xp.maximum(o, -x.max()),
        lambda xp, o, x: o + (x * xp.arange(len(x))).sum(),
        lambda xp, o, x: o + (x - x.min()).sum(),
    ],
)
def test_steps_that_do_more_than_reduce_stay_apart(step):
    @sp.safe_kernel(block={"N": 8}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] = step(jnp, o[...], x[...])

    wanted = 0.0
    for block in BLOCKS:
        wanted = step(np, wanted, block)
    assert_close(kernel.on("cpu")(X), wanted)


def test_a_last_step_that_looks_at_its_own_block_stays_apart():
    @sp.safe_kernel(block={"N": 8}, init={"o": 0, "acc": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], acc: Float[Scratch, ""]):
        acc[...] += x[...].sum()

        @sp.when(sp.is_last("N") & (x[...] > -0.1).any())
        def _():
            o[...] = acc[...]

    assert BLOCKS[-1].max() < -0.1 < X.max()
    assert_close(kernel.on("cpu")(X), 0)


def test_a_fill_is_counted_in_every_lane_of_the_block():
    @sp.safe_kernel(block={"N": 8}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] += x.load(other=1.0).sum()

    assert_close(kernel.on("cpu")(X), X.sum() + 5)
    assert_close(kernel.on("cpu")(X[:5]), X[:5].sum() + 3)


def test_a_narrow_position_does_not_wrap_round():
    @sp.safe_kernel(block={"N": 100})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = x[...] + (lax.iota(np.int8, 100).astype(np.int32) + sp.program_id("N") * 100)

    assert_close(kernel.on("cpu")(np.zeros(250, np.float32)), np.arange(250))


def test_a_single_window_that_hangs_over_the_front_keeps_its_last_lane():
    shifted = {"N": lambda N: sp.ds(N * 8 - 1, 8)}

    @sp.safe_kernel(block={"N": 8}, window={"x": shifted, "o": shifted})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = x[...] * 2

    assert_close(kernel.on("cpu")(X[:5]), X[:5] * 2)
