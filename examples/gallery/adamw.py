"""One step of AdamW, in place, on a parameter of any rank. A new learning rate or step compiles nothing."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import In, InOut, SmemIn


@sp.safe_kernel(block={"*shape": 4096})
def adamw(
    p: Float[InOut, "*shape"],
    m: Float32[InOut, "*shape"],
    v: Float32[InOut, "*shape"],
    grad: Float[In, "*shape"],
    rate: Float32[SmemIn, ""],
    step: Int[SmemIn, ""],
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    epsilon: float = 1e-8,
    decay: float = 0.01,
):
    g, t = grad[...].astype(jnp.float32), step[...].astype(jnp.float32)
    m[...] = b1 * m[...] + (1 - b1) * g
    v[...] = b2 * v[...] + (1 - b2) * g * g
    mean, variance = m[...] / (1 - b1**t), v[...] / (1 - b2**t)
    p[...] -= rate[...] * (mean / (jnp.sqrt(variance) + epsilon) + decay * p[...])


def reference(p, m, v, grad, rate, step):
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
    return p - rate * (m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8) + 0.01 * p), m, v


def example():
    p, m, v, grad = np.random.default_rng(0).standard_normal((4, 3, 37, 50), np.float32)
    return p, m, v**2 + 0.1, grad, 0.1, 7


if __name__ == "__main__":
    np.testing.assert_allclose(adamw(*example()), reference(*example()), atol=1e-5)
    print("adamw matches jnp on", example()[0].shape)
