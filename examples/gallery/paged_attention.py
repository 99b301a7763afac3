"""One step of decoding against a paged cache, several pages a step. `R` query heads share each of `G` cached heads.

Entries of `table` past a sequence's last page are never read, and neither is the unused part of that page.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import In, Out, Scratch, SmemIn


def pages(B, J, table, lengths, block):
    slots = [J * block["J"] + i for i in range(block["J"])]
    return [table.at[B, slot].load(mask=slot * sp.size("T") < lengths[B]) for slot in slots]


@sp.safe_kernel(
    block={"B": None, "G": None, "J": 4},
    window={"k": {"P": pages}, "v": {"P": pages}},
    steps={"J": lambda B, lengths, block: (0, sp.cdiv(lengths[B], block["J"] * sp.size("T")))},
    init={"o": 0, "top": -np.inf, "weight": 0, "acc": 0},
)
def paged_attention(
    q: Float[In, "B G R D"],
    k: Float[In, "G P T D"],
    v: Float[In, "G P T D"],
    table: Int[SmemIn, "B J"],
    lengths: Int[SmemIn, "B"],
    o: Float[Out, "B G R D"],
    top: Float32[Scratch, "R"],
    weight: Float32[Scratch, "R"],
    acc: Float32[Scratch, "R D"],
):
    keys, values = (ref[...].reshape(-1, sp.size("D")) for ref in (k, v))
    cached = sp.program_id("J") * len(keys) + jnp.arange(len(keys)) < lengths[sp.program_id("B")]
    scores = jnp.dot(q[...], keys.T, preferred_element_type=jnp.float32) * sp.size("D") ** -0.5
    scores, values = jnp.where(cached, scores, -jnp.inf), jnp.where(cached[:, None], values, 0)
    new_top = jnp.maximum(top[...], scores.max(1))
    p, decay = jnp.exp(scores - new_top[:, None]), jnp.exp(top[...] - new_top)
    acc[...] = acc[...] * decay[:, None] + jnp.dot(p.astype(v.dtype), values, preferred_element_type=jnp.float32)
    top[...], weight[...] = new_top, weight[...] * decay + p.sum(1)

    @sp.when(sp.is_last("J"))
    def _():
        o[...] = acc[...] / weight[...][:, None]


def reference(q, k, v, table, lengths):
    k, v = (jnp.take(x, table, axis=1, mode="clip").reshape(len(x), len(q), -1, x.shape[-1]) for x in (k, v))
    cached = jnp.arange(k.shape[2]) < lengths[:, None, None, None]
    p = jax.nn.softmax(jnp.einsum("bgrd,gbsd->bgrs", q, k) * q.shape[-1] ** -0.5, where=cached)
    return jnp.einsum("bgrs,gbsd->bgrd", p, v)


def example():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in [(3, 1, 3, 64), (1, 19, 16, 64), (1, 19, 16, 64)])
    lengths, table = np.array([91, 0, 21], np.int32), rng.permutation(18).reshape(3, 6).astype(np.int32)
    table[16 * np.arange(6) >= lengths[:, None]] = -1
    return q, k, v, table, lengths


if __name__ == "__main__":
    np.testing.assert_allclose(paged_attention(*example()), reference(*example()), atol=1e-4)
    print("paged_attention matches jnp on lengths", example()[-1])
