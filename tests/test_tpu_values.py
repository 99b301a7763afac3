"""The ops that the TPU back end supplies: each lowers, and gives NumPy's answer in JAX's TPU interpreter."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from test_tpu_calls import both

import safepallas as sp

BF16 = np.dtype(jnp.bfloat16)


def on_tpu(function, *arrays):
    """Runs a function that returns a dict of values as a kernel with one block."""
    shapes = jax.eval_shape(function, *arrays)

    def kernel(*refs):
        for name, value in function(*(ref[...] for ref in refs[:-1])).items():
            refs[-1][name][...] = value

    return both(kernel, *arrays, out_shape=[shapes])[0]


def agree(results, expected, **tolerance):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        wanted = np.asarray(expected[name])
        assert result.shape == wanted.shape, name
        np.testing.assert_allclose(np.asarray(result, float), wanted.astype(float), err_msg=name, **tolerance)


def random(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (rng.integers(-3, 4, shape) > 0 if dtype.kind == "b" else rng.integers(-3, 4, shape)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_lanes_move(dtype):
    def moves(x, xp=jnp):
        return {
            "flip": xp.flip(x),
            "strided": x[1::2, 2::3],
            "pad": xp.pad(x, ((1, 2), (3, 0))),
            "roll": xp.roll(x, 5, 1),
            "mask": (x > 0).T[::-1],
            "iota": xp.arange(7, dtype=np.float32),
        }

    x = random((5, 37), dtype)
    agree(on_tpu(moves, x), moves(x, np))


@pytest.mark.parametrize("dtype", [np.uint32, np.int8, bool, BF16])
def test_every_dtype_reduces(dtype):
    def reductions(x, xp=jnp):
        results = {"max": x.max(1), "min": x.min(), "argmax": x.argmax(1), "argmin": x.argmin(0), "all": x.all(0)}
        if dtype is not bool:
            results |= {"sum": x.sum(1, x.dtype), "prod": x.prod(0, x.dtype), "cumsum": xp.cumsum(x, 1, x.dtype)}
        if np.dtype(dtype).kind in "iu":
            results |= {"xor": xp.bitwise_xor.reduce(x, 1), "cummax": xp.maximum.accumulate(x, 0)}
        return results

    x = random((5, 37), dtype)
    agree(on_tpu(lambda x: reductions(x), x), reductions(x, np))


def test_sorts_are_stable_and_put_nan_last():
    x = random((3, 21), np.float32)
    x[1, 4], x[2, 7], x[0, 0] = np.nan, np.inf, -np.inf

    def sorts(x):
        few, many = lax.top_k(x[::2], 2), lax.top_k(x[::2], 10)
        return {"order": jnp.argsort(x), "argmax": x.argmax(1), "few": few[1], "values": few[0], "many": many[1]}

    falling = np.argsort(-x[::2], stable=True)
    expected = {"order": np.argsort(x, stable=True), "argmax": x.argmax(1), "few": falling[:, :2]}
    agree(on_tpu(sorts, x), expected | {"values": -np.sort(-x[::2])[:, :2], "many": falling[:, :10]})


def test_values_are_gathered_and_scattered():
    x, index = random((8, 20), np.float32), np.random.default_rng(1).integers(-20, 20, (8, 20), np.int32)
    rows = np.array([3, 3, 9, 0], np.int32)

    def indexed(x, index, rows):
        return {
            "lanes": jnp.take_along_axis(x, index, 1),
            "sublanes": jnp.take_along_axis(x, index & 7, 0),
            "filled": jnp.take(x, rows, 0, fill_value=-9),
            "added": x.at[rows].add(x[:4]),
            "rolled": pltpu.roll(x, rows[0], 1),
        }

    added = x.copy()
    np.add.at(added, [3, 3, 0], x[[0, 1, 3]])
    expected = {
        "lanes": np.take_along_axis(x, index, 1),
        "sublanes": np.take_along_axis(x, index & 7, 0),
        "filled": np.stack([x[3], x[3], np.full(20, -9), x[0]]),
    }
    agree(on_tpu(indexed, x, index, rows), expected | {"added": added, "rolled": np.roll(x, 3, 1)})


def test_missing_functions_are_accurate():
    references = {
        **{name: getattr(np, "arc" + name[1:]) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
        **{name: getattr(np, name) for name in ("cbrt", "cosh", "expm1", "sinh")},
        "erfc": np.vectorize(math.erfc),
        "bessel_i0e": lax.bessel_i0e,
        "bessel_i1e": lax.bessel_i1e,
    }
    gammas = {"lgamma": np.vectorize(math.lgamma), "digamma": lax.digamma}
    tiny_to_huge = 10 ** np.linspace(-20, 30, 51)
    x = np.array([*np.linspace(-9.01, 9, 181), *tiny_to_huge, *-tiny_to_huge[:20], 1, 89, np.inf, np.nan], np.float32)
    results = on_tpu(lambda x: {name: getattr(lax, name)(x) for name in references | gammas}, x)
    for group, absolute in ((references, 1e-37), (gammas, 5e-6)):  # the gammas have zeros away from the origin
        with np.errstate(all="ignore"):
            expected = {name: np.asarray(f(x.astype(float)), np.float32) for name, f in group.items()}
        agree({name: results[name] for name in group}, expected, rtol=2e-5, atol=absolute)


def test_narrow_integers_wrap():
    def arithmetic(x, y, xp=jnp):
        joined = lax.bitcast_convert_type(x[:, :4], np.int32) if xp is jnp else x[:, :4].copy().view(np.int32)[:, 0]
        shifts = {"right": x >> (y & 7), "unsigned": x.view(np.uint8) >> 3, "count": xp.bitwise_count(x)}
        return {"sum": x + y, "product": x * y, "scalar": x[0, 0] - y[1, 1], "joined": joined, **shifts}

    x, y = random((4, 9), np.int8), random((4, 9), np.int8, 1)
    with np.errstate(over="ignore"):
        agree(on_tpu(arithmetic, x, y), arithmetic(x, y, np))


@pytest.mark.parametrize("dtype", [BF16, np.int32, np.uint8])
def test_any_contraction_becomes_a_matrix_product(dtype):
    specs = ["abk,abk->ab", "abk,cbk->ac", "abk,acj->bkcj"] if dtype is BF16 else ["abk,cbk->ac"]
    x, y = (random((2, 3, 5 if dtype is BF16 else 100), dtype, seed) for seed in range(2))
    exact = np.float32 if dtype is BF16 else dtype
    expected = {spec: np.einsum(spec, x.astype(exact), y.astype(exact)) for spec in specs}
    agree(on_tpu(lambda x, y: {spec: jnp.einsum(spec, x, y) for spec in specs}, x, y), expected)


def test_an_op_that_nothing_supplies_is_named_at_its_line():
    with pytest.raises(sp.TargetError, match=r"(?s)cannot compute `igamma`.*lax\.igamma.*outside the kernel"):
        on_tpu(lambda x: {"y": lax.igamma(x, x)}, np.ones((8, 128), np.float32))
