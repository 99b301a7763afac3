"""Random kernels, to find what placement, layouts and barriers get wrong in combinations that nobody thought of.

Every value is a small integer, so all results are exact.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import THOROUGH, best_ways, integers, run
from jax import lax
from jax.experimental.pallas import tpu as pltpu

import safepallas as sp

SIZES = [1, 2, 3, 8, 17, 24, 32, 64, 70, 128]


def fitted(x, shape):
    """Any array, moved into this shape."""
    if x.ndim != len(shape):
        return jnp.resize(x, shape)
    x = x[tuple(slice(size) for size in shape)]
    return jnp.pad(x, [(size - old, 0) for old, size in zip(x.shape, shape)], constant_values=1)


def small(x):
    return jnp.clip(x, -9, 9).astype(np.float32)


def step(rng, x, y):
    """One random op on two matrices."""
    axis, dtype = rng.randrange(2), rng.choice([jnp.bfloat16, jnp.bfloat16, jnp.float32, jnp.int8])
    wide = np.int32 if dtype == jnp.int8 else np.float32
    product = lambda a, b: jnp.dot(a.astype(dtype), b.astype(dtype), preferred_element_type=wide).astype(np.float32)
    right = lambda: fitted(y, (x.shape[1], rng.choice(SIZES)))
    ops = [
        lambda: x + fitted(y, x.shape),
        lambda: x - x.max(axis, keepdims=True),
        lambda: x.sum(axis, keepdims=True) % 7 + x,
        lambda: x.T,
        lambda: jnp.flip(x, axis) + x,
        lambda: jnp.roll(x, rng.randrange(9), axis),
        lambda: x.reshape(x.shape[::-1]),
        lambda: jnp.cumsum(x, axis) % 5,
        lambda: jnp.concatenate([x[:64, :64], fitted(y, x[:64, :64].shape)], axis),
        lambda: jnp.where(lax.broadcasted_iota(np.int32, x.shape, axis) < y[0, 0] + 9, x, y.min()),
        lambda: product(x, right()) % 7,
        lambda: product(x, x.T) % 7,
        lambda: x + product(fitted(y, (x.shape[0], 32)), fitted(x, (32, x.shape[1]))),
    ]
    return small(rng.choice(ops)())


def play(seed, x, y, out, scratch, number):
    """One step of a random kernel. The refs may be real ones or JAX's own, which are the reference."""
    rng, values = random.Random(seed), [x[...], y[...]]

    def block(values, depth):
        for _ in range(rng.randrange(2, 6 - depth)):
            ref, value, choice = rng.choice([out, scratch]), step(rng, values[-1], rng.choice(values)), rng.random()
            sizes = [rng.randrange(1, size + 1) if choice < 0.5 else size for size in ref.shape]
            where = tuple(sp.ds(rng.randrange(size - part + 1), part) for size, part in zip(ref.shape, sizes))
            values = [*values, ref[where]]
            if rng.random() < 0.7:
                ref[where] = small(fitted(value, tuple(sizes)) + rng.choice([0, 1]) * values[-1])
            values.insert(rng.choice([len(values) - 1, len(values)]), value)
            if depth < 1 and rng.random() < 0.3:
                inner = lambda *_, values=values: block(values, depth + 1) and None
                lax.fori_loop(0, 2, inner, None) if rng.random() < 0.5 else sp.when(number != 1)(inner)
        return values

    out[...] = small(out[...] + fitted(block(values, 0)[-1], out.shape))


@best_ways
@pytest.mark.parametrize("seed", range(200 if THOROUGH else 4))
def test_a_random_kernel_agrees_with_jax(way, seed):
    rng = random.Random(-seed)
    (m, k), (_, n), spare = shapes = [(rng.choice(SIZES), rng.choice(SIZES)) for _ in range(3)]
    shapes[1] = k, n
    x, y = integers(-3, 4, m, 3 * k, dtype="f4"), integers(-3, 4, 3 * k, n, dtype="f4")

    def body(x, y, out, scratch):
        @sp.when(sp.program_id(0) == 0)
        def _():
            out[...], scratch[...] = jnp.zeros(out.shape), jnp.ones(scratch.shape)

        play(seed, x, y, out, scratch, sp.program_id(0))

    @jax.jit
    def reference(x, y):
        out, scratch = jax.new_ref(jnp.zeros((m, n))), jax.new_ref(jnp.ones(spare))
        blocks = lambda i: (lax.dynamic_slice_in_dim(x, i * k, k, 1), lax.dynamic_slice_in_dim(y, i * k, k, 0))
        lax.fori_loop(0, 3, lambda i, _: play(seed, *blocks(i), out, scratch, i), None)
        return out[...]

    specs = [sp.BlockSpec((m, k), lambda i: (0, i)), sp.BlockSpec((k, n), lambda i: (i, 0))]
    out, scratch = jax.ShapeDtypeStruct((m, n), "f4"), [pltpu.VMEM(spare, np.float32)]
    call = sp.pallas_call(body, out, grid=3, in_specs=specs, scratch_shapes=scratch)
    np.testing.assert_array_equal(run(way, call, x, y), reference(x, y))
