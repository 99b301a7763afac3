"""RMSNorm over the last axis of an array of any rank, with its backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out

EPSILON = 1e-6


def inverse_rms(x):
    return jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + EPSILON)


@sp.safe_kernel(block={"*rows": 64})
def forward(x: Float[In, "*rows D"], gain: Float[In, "D"], y: Float[Out, "*rows D"]):
    wide = x[...].astype(jnp.float32)
    y[...] = wide * inverse_rms(wide) * gain[...]


# `dgain` lacks `*rows`, so that axis runs in order.
@sp.safe_kernel(block={"*rows": 64}, init={"dgain": 0})
def backward(
    x: Float[In, "*rows D"],
    gain: Float[In, "D"],
    dy: Float[In, "*rows D"],
    dx: Float[Out, "*rows D"],
    dgain: Float32[Out, "D"],
):
    wide = x[...].astype(jnp.float32)
    scale = inverse_rms(wide)
    unit, dunit = wide * scale, dy[...].astype(jnp.float32) * gain[...]
    dx[...] = scale * (dunit - unit * jnp.mean(dunit * unit, axis=1, keepdims=True))
    dgain[...] += (dy[...] * unit).sum(0)


@jax.custom_vjp
def rms_norm(x, gain):
    return forward(x, gain)


def _pull_back(saved, dy):
    dx, dgain = backward(*saved, dy)
    return dx, dgain.astype(saved[1].dtype)


rms_norm.defvjp(lambda x, gain: (forward(x, gain), (x, gain)), _pull_back)


def reference(x, gain):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * gain


def example():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in [(3, 47, 200), (200,), (3, 47, 200)]]


if __name__ == "__main__":
    x, gain, dy = example()
    (y, pull), (wanted, wanted_pull) = (jax.vjp(f, x, gain) for f in (rms_norm, reference))
    for ours, theirs in zip((y, *pull(dy)), (wanted, *wanted_pull(dy))):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    print("rms_norm and its gradient match jnp on", x.shape)
