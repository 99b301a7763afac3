"""A matmul in which each run of rows has its own weights, as in a mixture of experts. Sizes are run-time values.

Group `g` owns rows `offsets[g]:offsets[g + 1]`, and visits only the blocks that hold them. Rows in no group are 0.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import In, Out, SmemIn


@sp.safe_kernel(
    block={"N": 128, "G": None, "M": 128, "K": 128},
    steps={"M": lambda G, offsets, block: (offsets[G] // block["M"], sp.cdiv(offsets[G + 1], block["M"]))},
    init={"o": 0},
)
def by_offsets(x: Float[In, "M K"], w: Float[In, "G K N"], offsets: Int[SmemIn, "G+1"], o: Float32[Out, "M N"]):
    group, rows = sp.program_id("G"), sp.index("M")[:, None]
    in_group = (offsets[group] <= rows) & (rows < offsets[group + 1])
    o[...] += jnp.where(in_group, jnp.dot(x[...], w[...], preferred_element_type=jnp.float32), 0)


def grouped_matmul(x, w, sizes):
    return by_offsets(x, w, jnp.cumulative_sum(sizes, include_initial=True))


def reference(x, w, sizes):
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    return jnp.einsum("mk,gkn,mg->mn", x, w, (group[:, None] == jnp.arange(len(w))).astype(x.dtype))


def example():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((301, 150), np.float32), rng.standard_normal((4, 150, 77), np.float32)
    return x, w, np.array([128, 0, 5, 160], np.int32)


if __name__ == "__main__":
    np.testing.assert_allclose(grouped_matmul(*example()), reference(*example()), atol=1e-3)
    print("grouped_matmul matches jnp on group sizes", example()[-1])
