"""What the GPU target refuses, and what it does with blocks that are too large for the chip."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

import safepallas as sp
from safepallas import In, Out, Scratch
from safepallas.backends import gpu
from safepallas.plan import plan

X = jax.ShapeDtypeStruct((1000, 512), jnp.float32)


@sp.safe_kernel(block={"M": 256})
def staged(x: Float[In, "M N"], y: Float[Out, "M N"], stage: Float[Scratch, "M N"]):
    stage[...] = x[...]
    y[...] = stage[...][:, ::-1]


def budget(kernel, *args):
    return gpu.budget(plan(kernel.prepared(args, {})[0].program, on_device=True).program)


def test_the_budget_names_each_ref():
    assert budget(staged, X).refs == (("stage", 256 * 512 * 4),)
    assert str(budget(staged.replace(block={"M": 8}), X)) == "16,384 of 232,448 bytes of shared memory (stage 16,384)"


def test_scratch_over_budget_is_refused_with_a_remedy_that_works():
    message = r"(?s)more shared memory.*test_gpu_limits.py:.*524,288 of 232,448 bytes.*stage 524,288.*4 times smaller"
    with pytest.raises(sp.TargetError, match=message):
        staged.lower(X, target="gpu")
    assert "mosaic_gpu" in staged.replace(block={"M": 64}).lower(X, target="gpu").as_text()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (pltpu.prng_seed(1), x + pltpu.prng_random_bits(x.shape))[1], "sp.random_bits"),
        (lambda x: lax.complex(x, x).real, "real and imaginary parts"),
        (lambda x: lax.igamma(x, x), "no `igamma` of float32"),
        (lambda x: jnp.linalg.cholesky(x), "cannot lower `cholesky`"),
        (lambda x: x.at[jnp.arange(2)].apply(jnp.sin), r"`.at\[\].apply`"),
    ],
)
def test_an_op_that_cannot_be_lowered_is_refused_at_its_line(function, message):
    def body(x, out):
        out[...] = function(x[...])

    x = np.ones((8, 8), np.float32)
    with pytest.raises(sp.TargetError, match=message) as caught:
        sp.pallas_call(body, x).lower(x, target="gpu")
    assert "lambda x:" in str(caught.value.line)
