"""An int8 matmul in which each row of `a` and column of `b` has one scale for every 128 steps of `K`."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int8

import safepallas as sp
from safepallas import In, Out

GROUP = 128
THIS_GROUP = {"groups": lambda K, block: K * block["K"] // GROUP}


@sp.safe_kernel(
    block={"M": 128, "N": 128, "K": GROUP}, window={"a_scale": THIS_GROUP, "b_scale": THIS_GROUP}, init={"c": 0}
)
def quantized_matmul(
    a: Int8[In, "M K"],
    a_scale: Float[In, "groups=(K+127)//128 M"],
    b: Int8[In, "K N"],
    b_scale: Float[In, "groups=(K+127)//128 N"],
    c: Float32[Out, "M N"],
):
    assert GROUP % len(b) == 0, "a block of K must lie within one group"
    c[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.int32) * a_scale[...][:, None] * b_scale[...]


def reference(a, a_scale, b, b_scale):
    a_scale, b_scale = (jnp.repeat(scale, GROUP, axis=0)[: len(b)] for scale in (a_scale, b_scale))
    return (a * a_scale.T) @ (b * b_scale)


def example():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in [(131, 300), (300, 77)])
    return a, rng.random((3, 131), np.float32) / 128, b, rng.random((3, 77), np.float32) / 128


if __name__ == "__main__":
    np.testing.assert_allclose(quantized_matmul(*example()), reference(*example()), atol=1e-4)
    print("quantized_matmul matches jnp on 131x300 @ 300x77")
