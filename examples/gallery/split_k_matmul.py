"""A matmul for a small output and a long `K`. Blocks of `K` run in parallel, and meet in an atomic add."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import GmemOut, In


# A blocked `Out` would lack `K`, and make it sequential.
@sp.safe_kernel(block={"M": 64, "N": 128, "K": 128}, init={"c": 0})
def split_k_matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[GmemOut, "M N"]):
    part = jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
    rows, columns = part.shape
    c.at[sp.ds(sp.program_id("M") * rows, rows), sp.ds(sp.program_id("N") * columns, columns)].atomic_add(part)


reference = jnp.matmul


def example():
    rng = np.random.default_rng(0)
    return rng.standard_normal((70, 601), np.float32), rng.standard_normal((601, 77), np.float32)


if __name__ == "__main__":
    np.testing.assert_allclose(split_k_matmul(*example()), reference(*example()), atol=1e-3)
    print("split_k_matmul matches jnp on 70x601 @ 601x77")
