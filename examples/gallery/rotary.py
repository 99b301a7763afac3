"""Rotary position embedding, which turns each pair of features `(i, i + D/2)`. Positions default to 0, 1, 2, ..."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

import safepallas as sp
from safepallas import In, Out


@sp.safe_kernel(block={"B": None, "S": 128, "H": None})
def rotary(
    x: Float[In, "B H S D"], positions: Int[In, "#B S"] | None, o: Float[Out, "B H S D"], *, base: float = 10_000
):
    half = sp.size("D") // 2
    position = sp.index("S") if positions is None else positions[...]
    angle = position[:, None] * jnp.exp(jnp.arange(half) * (-np.log(base) / half))
    cos, sin, first, second = jnp.cos(angle), jnp.sin(angle), x[:, :half], x[:, half:]
    o[...] = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1)


def reference(x, positions=None):
    half = x.shape[-1] // 2
    positions = jnp.arange(x.shape[2])[None] if positions is None else positions
    angle = positions[:, None, :, None] * 10_000 ** (-jnp.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * jnp.exp(1j * angle)
    return jnp.concatenate([turned.real, turned.imag], axis=-1)


def example():
    rng = np.random.default_rng(0)
    return rng.standard_normal((2, 2, 150, 64), np.float32), rng.integers(0, 200, (2, 150), np.int32)


if __name__ == "__main__":
    x, positions = example()
    np.testing.assert_allclose(rotary(x, positions), reference(x, positions), atol=1e-3)
    np.testing.assert_allclose(rotary(x), reference(x), atol=1e-3)
    print("rotary matches jnp on", x.shape)
