"""Dropout. The mask depends on the seed and the position alone, so the same call on `dy` is the backward pass."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

import safepallas as sp
from safepallas import In, Out, SmemIn


@sp.safe_kernel(block={"M": 64, "N": 128})
def dropout(x: Float[In, "M N"], seed: Int[SmemIn, ""], o: Float[Out, "M N"], *, rate: float = 0.25):
    bits = sp.random_bits(seed[...], sp.index("M")[:, None], sp.index("N"))
    o[...] = jnp.where(bits >= np.uint32(rate * 2**32), x[...] / (1 - rate), 0)


def reference(x, seed):
    return jnp.where(sp.random_bits(seed, *jnp.indices(x.shape)) / 2.0**32 >= 0.25, x / 0.75, 0)


def example():
    return np.random.default_rng(0).standard_normal((131, 203), np.float32), 42


if __name__ == "__main__":
    o = dropout(*example())
    np.testing.assert_allclose(o, reference(*example()), atol=1e-6)
    print(f"dropout matches jnp on {o.shape}, and drops {(o == 0).mean():.1%}")
