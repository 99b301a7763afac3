"""Every kind of op on values, on awkward shapes, against what XLA computes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import best_ways, check_functions, integers, normal, run
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.random import threefry2x32_p

import safepallas as sp

SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, 2.5, -1.5, 3e9, -3e9, 1e-30], np.float32)


def of_first(name):
    return lambda x, y: getattr(lax, name)(x)


@best_ways
def test_moves(way):
    functions = {
        "transpose": lambda x, i: x.transpose(2, 0, 1),
        "reshape": lambda x, i: x.reshape(21, 2, 5).transpose(1, 0, 2).reshape(-1),
        "unit dimensions": lambda x, i: x[None, :, 2:3].reshape(5, 7, 1),
        "slice": lambda x, i: x[1:, ::2, 6:0:-3],
        "concatenate": lambda x, i: jnp.concatenate([x[..., 4:], 2 * x, x[..., :1]], -1),
        "stack": lambda x, i: jnp.stack([x[0], x[3]], 1),
        "pad": lambda x, i: lax.pad(x, 9.0, [(1, 0, 0), (-1, 2, 1), (3, -2, 2)]),
        "roll": lambda x, i: jnp.roll(x, 3, 2) + jnp.roll(x, i[0], 1),
        "broadcast": lambda x, i: jnp.broadcast_to(x[:, :1, 2, None], (3, 5, 6, 4)),
        "scalar": lambda x, i: x[1, 2, 3] * x.sum(),
        "dynamic slice": lambda x, i: lax.dynamic_slice(x, (i[1], i[2], 1), (2, 3, 4)),
        "dynamic update": lambda x, i: lax.dynamic_update_slice(x, x[:2, :1, :3] + 1, (i[3], i[1], i[2])),
        "take": lambda x, i: jnp.take(x, i + 2, 1, fill_value=7),
        "take along": lambda x, i: jnp.take_along_axis(x[0], i[:6, None], 1),
        "scatter add": lambda x, i: x[0].at[i].add(x[1, 0]),
        "scatter": lambda x, i: x[0].at[i[0], 2:4].set(5.0),
        "scatter product": lambda x, i: x[0, 0].at[i + 3].mul(x[1, 0, 0] + i),
        "scatter max": lambda x, i: x.at[i[:3], 1:3, i[3:6] + 4].max(x[0, :3, :2]),
        "tril": lambda x, i: jnp.tril(x[0]),
    }
    check_functions(way, functions, normal(5, 6, 7), integers(0, 5, 9))


@best_ways
@pytest.mark.parametrize("shape", [(3, 5, 300), (150, 1, 2)])
def test_reductions(way, shape):
    functions = {f"sum {axis}": partial(jnp.sum, axis=axis) for axis in (0, 1, 2, (0, 2), None)} | {
        "max": lambda x: x.max(0, keepdims=True),
        "prod": lambda x: (1 + x / 64).prod(2),
        "any": lambda x: (x > 2).any((1, 2)),
        "all": lambda x: (x > -9).all(),
        "xor": lambda x: lax.reduce_xor((x * 99).astype(np.int8), (0,)),
        "narrow min": lambda x: x.astype(jnp.bfloat16).min(2),
        "var": lambda x: x.var(-1),
        "argmax": lambda x: jnp.round(x).argmax(2),
        "argmin of NaN": lambda x: jnp.log(x + 1).argmin(0),
    }
    check_functions(way, functions, normal(*shape), tolerance=1e-4)


@best_ways
def test_running_reductions_and_sorts(way):
    functions = {
        "cumsum": lambda x: jnp.cumsum(x, 1),
        "reverse cummax": lambda x: lax.cummax((x * 9).astype(np.int32), 0, reverse=True),
        "cumlogsumexp": lambda x: lax.cumlogsumexp(x[:, :7], 1),
        "sort": lambda x: jnp.sort(jnp.log(x[:, :13] + 1), 1),
        "stable argsort": lambda x: jnp.argsort(jnp.round(x), 0),
        "search": lambda x: jnp.searchsorted(x[0, :6], jnp.log(x[1, :9]), method="compare_all"),
        "top values": lambda x: lax.top_k(x[0, :20], 3)[0],
        "top indices": lambda x: lax.top_k(jnp.round(x[:, :6]), 4)[1],
    }
    check_functions(way, functions, normal(5, 75), tolerance=1e-4)


@best_ways
def test_functions_of_floats(way):
    names = "exp exp2 log log1p expm1 sqrt rsqrt cbrt sin cos tan tanh sinh cosh asin acos atan asinh acosh atanh erf"
    names += " erfc erf_inv lgamma digamma logistic bessel_i0e bessel_i1e square reciprocal"
    functions = {name: of_first(name) for name in names.split()} | {
        "atan2": lax.atan2,
        "pow": lambda x, y: abs(x) ** y,
        "integer powers": lambda x, y: x**5 + y**-2,
        "gelu": lambda x, y: jax.nn.gelu(x) + jax.nn.relu(y),
    }
    check_functions(way, functions, normal(50), normal(50, seed=1), tolerance=1e-4)


@best_ways
def test_exact_ops_on_special_floats(way):
    x, y = (grid.reshape(-1) for grid in np.meshgrid(SPECIAL, SPECIAL))
    functions = {name: getattr(lax, name) for name in ("max", "min", "rem", "lt", "ge", "ne", "eq")}
    functions |= {name: of_first(name) for name in ("floor", "ceil", "sign", "round", "is_finite")}
    functions |= {
        str(t): lambda x, y, t=t: x.astype(t) for t in ("int32", "uint32", "int8", "uint16", "bool", "float16")
    }
    functions |= {
        "to even": lambda x, y: jnp.round(x),
        "nextafter": lambda x, y: lax.nextafter(x + 4, y),
        "reduce precision": lambda x, y: lax.reduce_precision(x * 1.001, 5, 4),
    }
    check_functions(way, functions, x, y, tolerance=0)


@best_ways
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16"])
def test_integers_mean_what_they_do_in_xla(way, dtype):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, -1, 2, 7, -7, 8, 31, 32, 100, limits.min, limits.max]).astype(dtype)
    x, y = (grid.reshape(-1) for grid in np.meshgrid(values, values))
    names = "add mul div rem max lt shift_left shift_right_logical bitwise_xor"
    names += " shift_right_arithmetic" * (limits.min < 0)
    functions = {name: getattr(lax, name) for name in names.split()}
    functions |= {name: of_first(name) for name in ("neg", "sign", "clz", "population_count")}
    functions |= {"select": lambda x, y: jnp.where(x > y, ~x, y), "to float": lambda x, y: x.astype(jnp.bfloat16)}
    check_functions(way, functions, x, y, tolerance=0)


@best_ways
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_8_bit_float_converts_exactly(way, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        values = every.astype(np.float32)
        between = np.concatenate([values, (values + np.roll(values, 1)) / 2, values * 1.01, values * 1.3, SPECIAL])
    functions = {
        "up": lambda x, y: x.astype(np.float32),
        "down": lambda x, y: y.astype(dtype),
        "add": lambda x, y: x + x,
    }
    check_functions(way, functions, every, between, tolerance=0)


@best_ways
def test_bits(way):
    functions = {
        "split": lambda x, flags: lax.bitcast_convert_type(x, np.uint8),
        "join": lambda x, flags: lax.bitcast_convert_type(x.astype(np.int16).reshape(5, 4, 2), np.int32),
        "bools": lambda x, flags: (flags ^ (x > 0)) == ~flags[::-1],
        "threefry": lambda x, flags: sum(threefry2x32_p.bind(*x[:4].astype(np.uint32))),
        "int4": lambda x, flags: (x.astype(jnp.int4) * 3).astype(np.float32),
        "nibbles": lambda x, flags: lax.bitcast_convert_type(x.astype(np.int8), jnp.int4).astype(np.int32),
    }
    check_functions(way, functions, integers(-(2**31), 2**31, 5, 8), normal(5, 8) > 0)


@best_ways
def test_64_bit_types(way):
    functions = {
        "sum": lambda x, i: jnp.exp(x).sum(1),
        "integers": lambda x, i: (i * i // 7).max(0),
        "product": lambda x, i: x @ x.T,
    }
    jax.config.update("jax_enable_x64", True)  # for every thread: callbacks do not see a context manager
    try:
        check_functions(
            way, functions, normal(5, 40, dtype="f8"), integers(0, 2**31, 5, 40, dtype="i8"), tolerance=1e-12
        )
    finally:
        jax.config.update("jax_enable_x64", False)


@best_ways
def test_contractions(way):
    half, byte = partial(jnp.asarray, dtype=jnp.bfloat16), lambda x: (x * 9).astype(np.int8)
    wide = partial(jnp.einsum, preferred_element_type=np.float32)
    functions = {
        "float32": lambda x: x[0] @ x[1].T,
        "transposed left": lambda x: wide("km,kn->mn", half(x[0]), half(x[1])),
        "batched": lambda x: wide("bmk,bnk->bmn", half(x), half(x[:, :9])),
        "two free dimensions": lambda x: wide("bmk,kn->nbm", x.astype(np.float16), x[0].T.astype(np.float16)),
        "int8": lambda x: jnp.dot(byte(x[0].T), byte(x[1]), preferred_element_type=np.int32),
        "int32": lambda x: (x[0] * 1e5).astype(np.int32) @ (x[1].T * 1e5).astype(np.int32),
        "matrix by vector": lambda x: x[0] @ x[1, 0],
        "vector by matrix": lambda x: x[0, :, 0] @ x[1],
        "outer": lambda x: jnp.einsum("m,n->mn", x[0, 0], x[1, 1]),
        "chained": lambda x: jnp.tanh(wide("mk,nk->mn", half(x[0]), half(x[1])) / 9) @ x[1],
    }
    check_functions(way, functions, normal(2, 21, 35), tolerance=1e-4)


@best_ways
def test_a_float32_product_keeps_its_infinities_and_exact_integers(way):
    x, y = integers(1, 9, 16, 24, dtype="f4"), integers(-9, 9, 24, 16, dtype="f4")
    x[0, 0], x[1, 1], x[2, 2] = np.inf, -np.inf, np.nan
    check_functions(way, {"product": jnp.dot}, x, y, tolerance=0)


@best_ways
def test_a_scalar_that_is_known_when_emitting_can_be_negated(way):
    def body(x, y, flag):
        flag[...] = True
        y[...] = jnp.where(~flag[...], 0, x[...])

    x = normal(3, 5)
    call = sp.pallas_call(body, x, scratch_shapes=[pltpu.SMEM((), np.bool_)])
    np.testing.assert_array_equal(run(way, call, x), x)
