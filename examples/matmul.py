"""A matrix product on ragged shapes, with no grid, index map or mask."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out


@sp.safe_kernel(block={"M": 128, "N": 128, "K": 128}, init={"c": 0})
def matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float32[Out, "M N"]) -> None:
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (1000, 300)).astype(np.float32), rng.integers(-4, 5, (300, 77)).astype(np.float32)
    np.testing.assert_array_equal(matmul(a, b), a @ b)  # small integers multiply exactly on every target
    print(matmul.explain(a, b))
    print("\n1000x300 @ 300x77 matches NumPy.")


if __name__ == "__main__":
    main()
