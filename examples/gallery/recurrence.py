"""The reverse linear recurrence `h[t] = a[t] * h[t + 1] + b[t]`: discounted returns, or a scan's backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out, Scratch


@sp.safe_kernel(block={"D": 128, "T": 32}, steps={"T": reversed}, init={"state": 0})
def recurrence(a: Float[In, "T D"], b: Float[In, "T D"], h: Float[Out, "T D"], state: Float32[Scratch, "D"]):
    count = a.valid_shape[0]

    @sp.loop(0, count)
    def _(i):
        t = count - 1 - i
        state[...] = a[t] * state[...] + b[t]
        h[t] = state[...]


def reference(a, b):
    def step(state, row):
        return (row[0] * state + row[1],) * 2

    return jax.lax.scan(step, jnp.zeros_like(b[0]), (a, b), reverse=True)[1]


def example():
    rng = np.random.default_rng(0)
    return rng.random((75, 203), np.float32), rng.standard_normal((75, 203), np.float32)


if __name__ == "__main__":
    np.testing.assert_allclose(recurrence(*example()), reference(*example()), atol=1e-5)
    print("recurrence matches jnp on", example()[0].shape)
