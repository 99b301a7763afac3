"""Rules 1 to 3: `jax.numpy` on a block with absent lanes gives what NumPy gives on the real ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, plainly
from jax import lax
from jaxtyping import Float32, Shaped
from kernels import np_softmax

import safepallas as sp
from safepallas import In, Out

X = numbers(6, 5)


def typed(function, wanted, rows=4, columns=8):
    """A kernel whose blocks hang over both dimensions. It has two programs, and sees whole rows."""

    def per_row(x: Shaped[In, "M N"], o: Float32[Out, "M"]):
        o[...] = function(x[...]).astype(np.float32)

    def per_lane(x: Shaped[In, "M N"], o: Float32[Out, "M N"]):
        o[...] = function(x[...]).astype(np.float32)

    return sp.safe_kernel(block={"M": rows, "N": columns})(per_row if wanted.ndim == 1 else per_lane)


def raw(function, wanted):
    def body(x, o):
        o[...] = function(x[...]).astype(np.float32).reshape(o.shape)

    columns, block = (1, 1) if wanted.ndim == 1 else (5, 8)
    call = sp.pallas_call(
        body,
        jax.ShapeDtypeStruct((6, columns), np.float32),
        grid=(2,),
        in_specs=[sp.BlockSpec((4, 8), lambda i: (i, 0))],
        out_specs=sp.BlockSpec((4, block), lambda i: (i, 0)),
        interpret=True,
    )
    return lambda x: np.asarray(call(x)).reshape(wanted.shape)


def same(function):
    return lambda x: function(jnp, x), lambda x: function(np, x)


def ranked(x):
    return np.argsort(-x, 1, kind="stable")


def reversed_sums(x):
    return x[:, ::-1].cumsum(1)[:, ::-1]


def recurrence(x, reverse=False):
    """`h = h / 2 + x`, whose operator does not commute, and has a constant among its operands."""
    combine = lambda old, new: (old[0] * new[0], old[1] * new[0] + new[1])
    return lax.associative_scan(combine, (jnp.full(x.shape, 0.5), x), reverse, 1)[1]


def np_recurrence(x):
    return (x * 2.0 ** np.arange(x.shape[1])).cumsum(1) / 2.0 ** np.arange(x.shape[1])


def gathered_from_padding(xp, x):
    column = x[:, 6:7]
    return x.sum(1) + (xp.take_along_axis(column, xp.zeros_like(column, int) + (column > 0), 0).sum(1) + 1)


def by_rows(x):
    return lax.scan(lambda total, column: (total + column, total + column), jnp.zeros(len(x)), x.T)


COMBINING = {
    "exp_sum": same(lambda xp, x: xp.exp(x).sum(1)),
    "prod": same(lambda xp, x: (x + 2).prod(1)),
    "max_and_min": same(lambda xp, x: x.max(1) - (-x).min(1) / 2),
    "any_and_all": same(lambda xp, x: (x >= 0).any(1) * 2 + (x < 0).all(1)),
    "count_nonzero": same(lambda xp, x: xp.count_nonzero(x + 5, axis=1)),
    "mean": same(lambda xp, x: x.mean(1)),
    "mean_keepdims": same(lambda xp, x: x - x.mean(1, keepdims=True)),
    "mean_of_bools": same(lambda xp, x: (x < -0.5).mean(1)),
    "mean_where_data": same(lambda xp, x: x.mean(1, where=x > x.min(1, keepdims=True))),
    "mean_where_position": same(lambda xp, x: x.mean(1, where=xp.arange(x.shape[1]) % 2 == 0)),
    "average": same(lambda xp, x: xp.average(x, axis=1)),
    "weighted_average": same(lambda xp, x: xp.average(x, axis=1, weights=x * x)),
    "average_by_position": same(lambda xp, x: xp.average(x, axis=1, weights=xp.arange(x.shape[1]) + 1.0)),
    "nanmean": same(lambda xp, x: xp.nanmean(x, 1) + xp.nanvar(x, 1) + xp.nanmax(x, 1)),
    "var": same(lambda xp, x: x.var(1)),
    "var_ddof": same(lambda xp, x: x.var(1, ddof=1)),
    "var_where_position": same(lambda xp, x: x.var(1, ddof=1, where=xp.arange(x.shape[1]) > 0)),
    "std_ddof_keepdims": same(lambda xp, x: x / x.std(1, ddof=2, keepdims=True)),
    "standardize": (
        lambda x: jax.nn.standardize(x, axis=1, epsilon=0.1),
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1),
    ),
    "norm": same(lambda xp, x: xp.linalg.norm(x, axis=1)),
    "softmax": (lambda x: jax.nn.softmax(x, 1), np_softmax),
    "log_softmax": (lambda x: jax.nn.log_softmax(x, 1), lambda x: np.log(np_softmax(x))),
    "logsumexp": (lambda x: jax.nn.logsumexp(x, 1), lambda x: np.log(np.exp(x).sum(1))),
    "argmax_and_argmin": same(lambda xp, x: x.argmax(1) * 10 + (-x * x).argmin(1)),
    "cumsum": same(lambda xp, x: xp.exp(x).cumsum(1)),
    "cumprod": same(lambda xp, x: (x + 2).cumprod(1)),
    "cumsum_reverse": (lambda x: lax.cumsum(x + 1, 1, reverse=True), lambda x: reversed_sums(x + 1)),
    "cummax_reverse": (
        lambda x: lax.cummax(x, 1, reverse=True),
        lambda x: np.maximum.accumulate(x[:, ::-1], 1)[:, ::-1],
    ),
    "cumlogsumexp": (lambda x: lax.cumlogsumexp(x, 1), lambda x: np.log(np.exp(x).cumsum(1))),
    "cumlogsumexp_reversed": (lambda x: lax.cumlogsumexp(x, 1, True), lambda x: np.log(reversed_sums(np.exp(x)))),
    "running_total": same(lambda xp, x: (x + 1).cumsum(1)[:, -1]),
    "associative_scan": (lambda x: lax.associative_scan(jnp.add, x, axis=1), lambda x: x.cumsum(1)),
    "associative_scan_reversed": (lambda x: lax.associative_scan(jnp.add, x, True, 1), reversed_sums),
    "associative_scan_then_mean": (lambda x: recurrence(x).mean(1), lambda x: np_recurrence(x).mean(1)),
    "associative_scan_total": (lambda x: recurrence(x)[:, -1], lambda x: np_recurrence(x)[:, -1]),
    "associative_scan_of_pairs_reversed": (lambda x: recurrence(x, True), lambda x: np_recurrence(x[:, ::-1])[:, ::-1]),
    "associative_scan_twice": (lambda x: recurrence(recurrence(x)), lambda x: np_recurrence(np_recurrence(x))),
    "associative_scan_over_a_gap": (
        lambda x: recurrence(jnp.tile(x, 2))[:, 8:],
        lambda x: np_recurrence(np.tile(x, 2))[:, 5:],
    ),
    "associative_scan_of_bools": (
        lambda x: lax.associative_scan(jnp.logical_xor, x < -0.5, True, 1).sum(1),
        lambda x: (reversed_sums(x < -0.5) % 2).sum(1),
    ),
    "associative_scan_in_vmap": (jax.vmap(lambda row: lax.associative_scan(jnp.add, row, True)), reversed_sums),
    "sort": same(lambda xp, x: xp.sort(-x, 1)),
    "sort_descending": (lambda x: jnp.sort(x, 1, descending=True), lambda x: -np.sort(-x, 1)),
    "argsort": same(lambda xp, x: xp.argsort(-x, 1)),
    "argsort_descending_ties": (
        lambda x: jnp.argsort(jnp.round(x * 2), 1, descending=True),
        lambda x: ranked(np.round(x * 2)),
    ),
    "sort_key_val": (lambda x: lax.sort_key_val(-x, x * x, 1)[1], lambda x: np.take_along_axis(x * x, ranked(x), 1)),
    "top_k": (lambda x: lax.top_k(x, 3)[0].sum(1), lambda x: np.sort(x, 1)[:, -3:].sum(1)),
    "top_k_of_too_few": (lambda x: lax.top_k(x, 7)[0].mean(1), lambda x: x.mean(1)),
    "top_k_indices": (lambda x: lax.top_k(x, 2)[1][:, 1], lambda x: ranked(x)[:, 1]),
    "top_k_after_flip": (lambda x: lax.top_k(x[:, ::-1], 2)[0][:, 1], lambda x: np.sort(x, 1)[:, -2]),
    "einsum": same(lambda xp, x: xp.einsum("mn,mn->m", x + 1, xp.exp(x))),
    "einsum_of_three": same(lambda xp, x: xp.einsum("mn,mk,mk->mn", x, x + 1, x - 1)),
    "dot_with_ones": same(lambda xp, x: (x + 1) @ xp.ones(x.shape[1])),
    "dot_with_positions": same(lambda xp, x: (x + 1) @ xp.arange(x.shape[1], dtype=np.float32)),
    "vmap": (jax.vmap(lambda row: row @ (row + 1) + row.mean()), lambda x: (x * (x + 1)).sum(1) + x.mean(1)),
    "grad": (jax.grad(lambda x: jax.nn.logsumexp(x, 1).sum()), np_softmax),
    "lax_reduce": (lambda x: lax.reduce(x, -np.inf, lax.max, [1]), lambda x: x.max(1)),
}

MOVING = {
    "flip": same(lambda xp, x: xp.flip(xp.flip(x + 1, 1).cumsum(1), 1)),
    "flip_then_argmax": same(lambda xp, x: x.shape[1] - x[:, ::-1].argmax(1)),
    "flip_then_argmax_of_ties": (lambda x: 7 - (x[:, ::-1] - np.inf).argmax(1), lambda x: np.full(6, 4)),
    "flip_then_sort": same(lambda xp, x: xp.sort(x[:, ::-1], 1)),
    "roll": same(lambda xp, x: xp.roll(x, 2, 1).mean(1)),
    "roll_and_back": same(lambda xp, x: xp.roll(xp.roll(x, 6, 1) * 2, -6, 1)),
    "roll_by_data": (lambda x: jnp.roll(x, x[0].argmax(), 1).mean(1), lambda x: x.mean(1)),
    "transpose": same(lambda xp, x: (x.T - x.T.max(0)).T),
    "split_rows": (lambda x: x.reshape(4, 2, 4).max(2).min(1), lambda x: np.minimum(x[:, :4].max(1), x[:, 4])),
    "split_rows_across": (lambda x: jnp.exp(x).reshape(4, 4, 2).sum(1).sum(1), lambda x: np.exp(x).sum(1)),
    "split_then_mean": (lambda x: x.reshape(len(x), 2, -1).mean((1, 2)), lambda x: x.mean(1)),
    "flatten_and_back": same(lambda xp, x: xp.exp(x.ravel()).reshape(x.shape).mean(1)),
    "flatten_and_back_then_pad": same(
        lambda xp, x: x.sum(1) + xp.pad(x.ravel().reshape(x.shape), ((1, 0), (0, 0)), constant_values=3)[0].sum()
    ),
    "flatten_and_back_then_slice": same(lambda xp, x: x.sum(1) + x.ravel().reshape(x.shape)[:, 6:].sum(1) + 1),
    "concatenate": same(lambda xp, x: xp.concatenate([x, x * x], 1).mean(1)),
    "concatenate_a_constant": same(lambda xp, x: xp.concatenate([x, xp.ones((len(x), 2))], 1).var(1)),
    "stack": same(lambda xp, x: xp.stack([x, x * x], 2).mean((1, 2))),
    "tile_and_repeat": same(lambda xp, x: xp.tile(x, (1, 2)).var(1) + xp.repeat(x, 3, 1).mean(1)),
    "pad": same(lambda xp, x: xp.pad(x, ((0, 0), (1, 2)), constant_values=3).mean(1)),
    "pad_each_row": same(lambda xp, x: x.sum(1) + xp.pad(x.T, ((0, 0), (1, 2)), constant_values=3).max(1).sum()),
    "pad_both_ways": same(lambda xp, x: x.sum(1) + xp.pad(x.T, 1, constant_values=3)[:, 0].sum()),
    "concatenate_a_constant_to_each_row": same(
        lambda xp, x: x.sum(1) + xp.concatenate([xp.ones((x.shape[1], 2)), x.T], 1).max(1).sum()
    ),
    "slices": same(lambda xp, x: x[:, 1:].mean(1) + x[:, :6].max(1) + x[:, 2]),
    "strided_slices": same(lambda xp, x: x[:, ::2].mean(1) + x[:, 1::3].var(1)),
    "slice_of_padding_alone": same(lambda xp, x: x[:, 5:].sum(1) + x[:, 6:].prod(1)),
    "gather_in_a_column_of_padding": same(gathered_from_padding),
    "reshape_a_column_of_padding": same(lambda xp, x: x.sum(1) + x[:, 6:7].reshape(-1).sum() + 1),
    "stack_columns_of_padding": same(lambda xp, x: x.sum(1) + xp.stack([x[:, 6:7]] * 2).sum((0, 2)) + 1),
    "dynamic_slice": (
        lambda x: lax.dynamic_slice_in_dim(x, (x[0, 0] < 0) * 3, 4, 1).mean(1),
        lambda x: x[:, 3:].mean(1),
    ),
    "dynamic_update_slice": (
        lambda x: lax.dynamic_update_slice_in_dim(x, x[:, :1] * 0, (x[0, 0] < 0) * 6, 1).mean(1),
        lambda x: x.sum(1) / 6,
    ),
    "shift_right": same(lambda xp, x: x - xp.concatenate([x[:, :1], x[:, :-1]], 1)),
    "take_the_maximum": same(lambda xp, x: xp.take_along_axis(x, x.argmax(1)[:, None], 1)[:, 0]),
    "take_in_order": same(lambda xp, x: xp.take_along_axis(x, xp.argsort(x, 1), 1)),
    "take_in_order_then_mean": same(lambda xp, x: xp.take_along_axis(x, xp.argsort(x, 1), 1).mean(1)),
    "take_columns": (lambda x: x[:, jnp.arange(3) * 3].mean(1), lambda x: x[:, [0, 3]].mean(1)),
    "at_set": (lambda x: x.at[:, 0].set(1.0).mean(1), lambda x: (x[:, 1:].sum(1) + 1) / 5),
    "at_set_lanes": (lambda x: x.at[:, 1].set(x.max(1)), lambda x: np.where(np.arange(5) == 1, x.max(1)[:, None], x)),
    "at_apply": (lambda x: x.at[:, 1].apply(jnp.abs).sum(1), lambda x: x.sum(1) - 2 * x[:, 1]),
    "at_add": (lambda x: x.at[:, :2].add(1.0).mean(1), lambda x: x.mean(1) + 2 / 5),
    "at_add_by_data": (
        lambda x: jnp.zeros((4, 3)).at[jnp.arange(4)[:, None], (x * -2).astype(int)].add(x + 3).max(1),
        lambda x: np.max([np.where((x * -2).astype(int) == k, x + 3, 0).sum(1) for k in range(3)], 0),
    ),
    "at_add_a_constant_by_data": (
        lambda x: jnp.zeros((4, 3)).at[jnp.arange(4)[:, None], (x * -2).astype(int)].add(1.0)[:, 0],
        lambda x: (x > -0.5).sum(1),
    ),
    "at_set_by_data": (
        lambda x: x.at[jnp.arange(4), x.argmax(1)].set(-9.0).max(1),
        lambda x: np.sort(x, 1)[:, -2],
    ),
    "invert_a_permutation": (
        lambda x: jnp.zeros(x.shape).at[jnp.arange(4)[:, None], x.argsort(1)].set(jnp.sort(x, 1)),
        lambda x: x,
    ),
    "one_hot": (lambda x: (jax.nn.one_hot(x.argmin(1), 8) * x).sum(1), lambda x: x.min(1)),
    "integers_that_cancel": same(lambda xp, x: (x.astype(int) * 0 + (x.argsort(1) == x.argsort(1))).sum(1)),
    "where_between_equals": same(lambda xp, x: xp.where(x < 0, 2, 2).sum(1) + x.sum(1)),
    "where_on_data": same(lambda xp, x: xp.where(x < -0.5, x, 1.0).mean(1)),
    "triangle_of_data": same(lambda xp, x: xp.exp(x[:, :, None] * x[:, None, :]).mean((1, 2))),
}

CONTROL = {
    "cond": (lambda x: lax.cond(x.max() < 0, jnp.exp, jnp.sin, x).mean(1), lambda x: np.exp(x).mean(1)),
    "cond_with_a_constant_branch": (
        lambda x: lax.cond(x.max() < 0, jnp.exp, jnp.zeros_like, x).sum(1),
        lambda x: np.exp(x).sum(1),
    ),
    "switch": (lambda x: lax.switch((x < 0).all() * 2, [jnp.sin, jnp.cos, jnp.abs], x).min(1), lambda x: -x.max(1)),
    "fori_loop": (
        lambda x: lax.fori_loop(0, 3, lambda i, v: v - v.max(1)[:, None] + i, x).mean(1),
        lambda x: x.mean(1) - x.max(1) + 2,
    ),
    "fori_loop_from_a_constant": (
        lambda x: lax.fori_loop(0, 3, lambda i, v: v + x, jnp.ones(x.shape)).mean(1),
        lambda x: 3 * x.mean(1) + 1,
    ),
    "fori_loop_over_columns": (
        lambda x: lax.fori_loop(0, 8, lambda i, v: v + lax.dynamic_index_in_dim(x, i, 1, False), jnp.zeros(4)),
        lambda x: x.sum(1),
    ),
    "fori_loop_that_rolls": (
        lambda x: lax.fori_loop(0, 3, lambda i, v: jnp.roll(v, 2, 1), x).mean(1),
        lambda x: x.mean(1),
    ),
    "fori_loop_that_swaps": (
        lambda x: lax.fori_loop(0, 3, lambda i, v: v[::-1], (x, jnp.ones(x.shape)))[1].mean(1),
        lambda x: x.mean(1),
    ),
    "scan_carry": (lambda x: by_rows(x)[0], lambda x: x.sum(1)),
    "scan_results": (lambda x: by_rows(x)[1].T, lambda x: x.cumsum(1)),
    "scan_results_reduced": (lambda x: by_rows(x)[1].mean(0), lambda x: x.cumsum(1).mean(1)),
    "scan_in_reverse": (
        lambda x: lax.scan(lambda h, v: (h / 2 + v, None), jnp.zeros(4), x.T, reverse=True)[0],
        lambda x: x @ 0.5 ** np.arange(5),
    ),
    "scan_results_in_reverse": (
        lambda x: lax.scan(lambda h, v: (h + v,) * 2, jnp.zeros(4), x.T, reverse=True)[1].mean(0),
        lambda x: reversed_sums(x).mean(1),
    ),
    "scan_over_a_sort": (lambda x: by_rows(jnp.sort(x[:, ::-1], 1))[0], lambda x: x.sum(1)),
    "loop_over_a_sorted_row": (
        lambda x: lax.map(lambda row: lax.fori_loop(0, 2, lambda i, v: v * 2, jnp.sort(row[::-1])).sum(), x),
        lambda x: 4 * x.sum(1),
    ),
    "map": (lambda x: lax.map(lambda row: row.mean(), x), lambda x: x.mean(1)),
    "while": (
        lambda x: lax.while_loop(lambda v: v.max() < 2, lambda v: v + 1, x / 2).mean(1),
        lambda x: x.mean(1) / 2 + 3,
    ),
}
CASES = COMBINING | MOVING | CONTROL
ON_TPU = (
    "var_ddof mean_where_position softmax cumsum_reverse top_k_after_flip einsum_of_three "
    "flip_then_argmax roll split_then_mean take_the_maximum fori_loop_that_rolls scan_results_reduced while"
)


@pytest.mark.parametrize("name", CASES)
def test_a_typed_kernel_sees_only_real_lanes_in_the_plain_loop(name):
    function, reference = CASES[name]
    wanted = reference(X.astype(np.float64))
    assert_close(plainly(typed(function, wanted))(X), wanted)


@pytest.mark.parametrize("name", CASES)
def test_a_pallas_call_sees_only_real_lanes_with_the_fast_strategies(name):
    function, reference = CASES[name]
    wanted = reference(X.astype(np.float64))
    assert_close(raw(function, wanted)(X), wanted)


@pytest.mark.parametrize("name", ON_TPU.split())
def test_the_derived_masks_run_on_tpu(name):
    function, reference = CASES[name]
    wanted = reference(X.astype(np.float64))
    kernel = typed(function, wanted, 8, 128)
    assert_close(kernel.on("tpu-interpret")(X), wanted)
    assert "tpu_custom_call" in kernel.lower(X, target="tpu").as_text()


def summary(xp, x):
    parts = x.max(1), x.min(1), x.argmax(1), x.argmin(1), x.sum(1), xp.sort(x, 1)[:, 1], x.astype(np.float32).mean(1)
    return sum(part.astype(np.float32) * 2**n for n, part in enumerate(parts))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int16", "int32", "uint8", "uint32", "float16", "bfloat16", "float8_e4m3fn"]
)
def test_each_dtype_has_its_own_identities(dtype):
    x = np.random.default_rng(0).integers(1, 4, (6, 5)) * (1 if dtype[0] == "u" else -1)
    x = (x < -1 if dtype == "bool" else x).astype(jnp.dtype(dtype))
    wanted = summary(np, x.astype(np.float64))
    assert_close(plainly(typed(lambda x: summary(jnp, x), wanted))(x), wanted)


def test_bitwise_reductions_skip_absent_lanes():
    x = numbers(6, 5, dtype=np.int32)
    function = lambda xp, x: sum(f.reduce(x, 1) for f in (xp.bitwise_and, xp.bitwise_or, xp.bitwise_xor))
    assert_close(plainly(typed(lambda x: function(jnp, x), x[:, 0]))(x), function(np, x))


def test_complex_lanes_are_masked():
    x = (X + 1j * X[::-1]).astype(np.complex64)
    function = lambda x: abs((x + 1).sum(1) + (x + 1).prod(1) + x.mean(1) + x.var(1))
    assert_close(plainly(typed(function, X[:, 0]))(x), function(x))


@pytest.mark.parametrize("name", ["exp_sum", "max_and_min", "mean", "cumsum", "sort", "einsum", "argmax_and_argmin"])
def test_a_nan_or_infinity_in_real_data_survives(name):
    x = X.copy()
    x[0, 1], x[5, 4], x[2] = np.nan, np.nan, -np.inf
    function, reference = CASES[name]
    with np.errstate(invalid="ignore"):
        wanted = reference(x.astype(np.float64))
    assert_close(plainly(typed(function, wanted))(x), wanted)
