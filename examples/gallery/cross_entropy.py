"""Cross-entropy over a vocabulary that is too large for one block, by a running log-sum-exp."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import In, Out, Scratch

LOWEST = np.finfo(np.float32).min  # finite, so that a block of -inf logits gives no NaN


@sp.safe_kernel(block={"T": 64, "V": 256}, init={"top": LOWEST, "total": 0, "picked": 0})
def cross_entropy(
    logits: Float[In, "T V"],
    labels: Int[In, "T"],
    loss: Float32[Out, "T"],
    top: Float32[Scratch, "T"],
    total: Float32[Scratch, "T"],
    picked: Float32[Scratch, "T"],
):
    z = logits[...].astype(jnp.float32)
    new_top = jnp.maximum(top[...], z.max(1))
    total[...] = total[...] * jnp.exp(top[...] - new_top) + jnp.exp(z - new_top[:, None]).sum(1)
    top[...] = new_top
    picked[...] += jnp.where(sp.index("V") == labels[...][:, None], z, 0).sum(1)

    @sp.when(sp.is_last("V"))
    def _():
        loss[...] = top[...] + jnp.log(total[...]) - picked[...]


def reference(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]


def example():
    rng = np.random.default_rng(0)
    return 3 * rng.standard_normal((75, 601), np.float32), rng.integers(0, 601, 75, np.int32)


if __name__ == "__main__":
    np.testing.assert_allclose(cross_entropy(*example()), reference(*example()), atol=1e-4)
    print("cross_entropy matches jnp on", example()[0].shape)
