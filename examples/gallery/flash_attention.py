"""Causal grouped-query attention over sequences of different lengths. Rows past a sequence's length are 0.

No block above the diagonal or past a sequence's end is fetched or computed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import In, Out, Scratch, SmemIn

SHARED_HEAD = {"G": lambda H: H * sp.size("G") // sp.size("H")}


@sp.safe_kernel(
    block={"B": None, "H": None, "Q": 128, "S": 128},
    window={"k": SHARED_HEAD, "v": SHARED_HEAD},
    steps={
        "Q": lambda B, lengths, block: (0, sp.cdiv(lengths[B], block["Q"])),
        "S": lambda B, Q, lengths, block: (0, sp.cdiv(jnp.minimum(lengths[B], (Q + 1) * block["Q"]), block["S"])),
    },
    init={"o": 0},
)
def flash_attention(
    q: Float[In, "B H Q D"],
    k: Float[In, "B G S D"],
    v: Float[In, "B G S D"],
    lengths: Int[SmemIn, "B"],
    o: Float[Out, "B H Q D"],
    top: Float32[Scratch, "Q"],
    weight: Float32[Scratch, "Q"],
    acc: Float32[Scratch, "Q D"],
):
    @sp.when(sp.is_first("S"))
    def _():
        top[...], weight[...], acc[...] = -jnp.inf, 0, 0

    length, rows, columns = lengths[sp.program_id("B")], sp.index("Q")[:, None], sp.index("S")
    scores = jnp.dot(q[...], k[...].T, preferred_element_type=jnp.float32) * sp.size("D") ** -0.5
    scores = jnp.where(columns <= rows, scores, -jnp.inf)
    new_top = jnp.maximum(top[...], scores.max(1))
    p, decay = jnp.exp(scores - new_top[:, None]), jnp.exp(top[...] - new_top)
    values = v.load(mask=columns[:, None] < length, other=0)  # what follows a sequence may be NaN
    acc[...] = acc[...] * decay[:, None] + jnp.dot(p.astype(v.dtype), values, preferred_element_type=jnp.float32)
    top[...], weight[...] = new_top, weight[...] * decay + p.sum(1)

    @sp.when(sp.is_last("S"))
    def _():
        o[...] = jnp.where(rows < length, acc[...] / weight[...][:, None], 0)


def reference(q, k, v, lengths):
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    o = jax.nn.softmax(jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)) @ v
    return jnp.where(jnp.arange(q.shape[2])[:, None] < lengths[:, None, None, None], o, 0)


def example():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, heads, 150, 64), np.float32) for heads in (2, 1, 1))
    return q, k, v, np.array([150, 37], np.int32)


if __name__ == "__main__":
    np.testing.assert_allclose(flash_attention(*example()), reference(*example()), atol=1e-4)
    print("flash_attention matches jnp on", example()[0].shape)
