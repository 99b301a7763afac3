"""The five-point Laplacian of a grid, with zeros beyond its border."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

import safepallas as sp
from safepallas import In, Out

HALO = {
    "H": lambda H, block: sp.ds(H * block["H"] - 1, block["H"] + 2),
    "W": lambda W, block: sp.ds(W * block["W"] - 1, block["W"] + 2),
}


def five_points(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


@sp.safe_kernel(block={"H": 64, "W": 128}, window={"u": HALO})
def laplacian(u: Float[In, "H W"], o: Float[Out, "H W"]):
    o[...] = five_points(u.load(other=0))  # `other` is the boundary condition


def reference(u):
    return five_points(jnp.pad(u, 1))


def example():
    return (np.random.default_rng(0).standard_normal((131, 203), np.float32),)


if __name__ == "__main__":
    np.testing.assert_allclose(laplacian(*example()), reference(*example()), atol=1e-5)
    print("laplacian matches jnp on", example()[0].shape)
