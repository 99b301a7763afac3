"""Functions that JAX builds from an operand's shape give what NumPy gives on the real lanes, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, refused
from jax import lax
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out

V = np.float32([0.7, 1.2, -0.8, 2.3, 0.6])
X = np.outer(V, np.float32([1, -2, 3]))


def typed(term, x=V):
    """Applies `term` to a block of eight rows."""

    def vector(x: Float[In, "N"], o: Float32[Out, ""]):
        o[...] = jnp.float32(term(x[...]))

    def matrix(x: Float[In, "N D"], o: Float32[Out, ""]):
        o[...] = jnp.float32(term(x[...]))

    return sp.safe_kernel(block={"N": 8})(vector if x.ndim == 1 else matrix)(x)


def raw(term, x=V):
    def body(x, o):
        o[...] = jnp.float32(term(x[...]))[None]

    spec = sp.BlockSpec((8, *x.shape[1:]), lambda i: (0,) * x.ndim)
    return sp.pallas_call(body, jax.ShapeDtypeStruct((1,), np.float32), grid=(1,), in_specs=[spec], interpret=True)(x)[
        0
    ]


both_ways_in = pytest.mark.parametrize("run", [typed, raw])
TERMS = {
    "diag": lambda xp, v: xp.diag(v).mean(),
    "diag above": lambda xp, v: xp.exp(xp.diag(v, 2)).sum(),
    "diag below": lambda xp, v: xp.exp(xp.diag(v, -1)).sum(),
    "diagflat": lambda xp, v: xp.diagflat(v).mean(),
    "diagflat above": lambda xp, v: xp.exp(xp.diagflat(v, 2)).sum(),
    "diagflat below": lambda xp, v: xp.exp(xp.diagflat(v, -1)).sum(),
    "increasing powers": lambda xp, v: xp.vander(v, increasing=True).sum(),
    "three powers": lambda xp, v: xp.vander(v, 3).sum(),
    "search of an edge": lambda xp, v: xp.searchsorted(xp.sort(v), xp.arange(4.0)).mean(),
    "search of a flipped edge": lambda xp, v: xp.searchsorted(-xp.sort(v)[::-1], xp.arange(-3.0, 2)).mean(),
    "search for NaN": lambda xp, v: xp.searchsorted(xp.sort(v), np.nan, side="right"),
}


@both_ways_in
@pytest.mark.parametrize("name", TERMS)
def test_a_result_is_sized_by_the_real_lanes(run, name):
    assert_close(run(lambda v: TERMS[name](jnp, v)), TERMS[name](np, V))


@both_ways_in
def test_filling_a_diagonal_stops_at_the_edge(run):
    got = run(lambda v: jnp.fill_diagonal(jnp.outer(v, v), 3.0, inplace=False).sum())
    assert_close(got, V.sum() ** 2 - (V**2).sum() + 15)


@both_ways_in
def test_a_search_by_sorting_leaves_absent_queries_absent(run):
    got = run(lambda v: (jnp.searchsorted(jnp.arange(4.0), v, method="sort") + 1).sum())
    assert got == (np.searchsorted(np.arange(4), V) + 1).sum()


def test_a_zeroth_power_is_an_identity_of_the_real_size():
    assert typed(lambda v: jnp.linalg.matrix_power(jnp.outer(v, v), 0).sum()) == 5


def test_the_gradient_of_a_diagonal_matrix_is_its_diagonal():
    assert_close(typed(lambda v: jax.grad(lambda u: (jnp.diag(u) ** 2).sum())(v).sum()), 2 * V.sum())


def test_mapped_functions_are_sized_by_the_real_lanes():
    assert_close(typed(lambda x: jax.vmap(jnp.diag, 1)(x).mean(), X), X.sum() / 75)
    assert_close(typed(lambda x: jax.vmap(jnp.polyder)(x).sum(), X), (X @ [2, 1, 0]).sum())
    search = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), 3.0))
    assert typed(lambda x: search(x.T).sum(), X) == (X < 3).sum()
    assert typed(lambda x: search(x).sum(), X) == (X < 3).sum()


@both_ways_in
@pytest.mark.parametrize("function", [jnp.vander, jnp.polyder, jnp.polyint])
def test_powers_may_not_be_counted_from_the_end_of_the_block(run, function):
    with refused(sp.PaddingError, f"`{function.__name__}`", "count of powers", "`x`", at="function(v)"):
        run(lambda v: function(v).sum())


@pytest.mark.parametrize("increasing", [False, True])
def test_as_many_powers_as_the_block_is_wide_may_be_asked_for(increasing):
    assert_close(typed(lambda v: jnp.vander(v, 8, increasing).sum()), np.vander(V, 8).sum())


@both_ways_in
def test_a_product_with_an_absent_row_may_not_drop_the_real_ones(run):
    with refused(sp.PaddingError, "would drop real data", at="lambda x"):
        run(lambda x: (x @ x[-1]).sum(), X)


def test_a_key_that_is_absent_at_the_edge_may_not_drop_the_others():
    @sp.safe_kernel(block={"N": 4}, init={"o": 0})
    def kernel(x: Float[In, "N D"], o: Float32[Out, ""]):
        o[...] += jnp.float32(jnp.lexsort((x[...][0], x[...][-1])).sum())

    with refused(sp.PaddingError, "would drop real data", at="lexsort"):
        kernel(X)


@both_ways_in
def test_a_mapped_while_loop_runs_until_each_real_lane_is_done(run):
    def doublings(x):
        return lax.while_loop(lambda c: c[0] < 9, lambda c: (c[0] * 2, c[1] + 1), (abs(x), 0.0))[1]

    assert_close(run(lambda v: jax.vmap(doublings)(v).mean()), np.ceil(np.log2(9 / abs(V))).mean())


@both_ways_in
def test_nonzero_gives_positions_in_the_block(run):
    rows, columns = np.nonzero(X.T > 2)
    assert run(lambda x: jnp.stack(jnp.nonzero(x.T > 2, size=8)).sum(), X) == rows.sum() + columns.sum()
    assert run(lambda v: jnp.flatnonzero(v[::-1] > 2, size=1)[0]) == 4
    assert run(lambda x: jax.vmap(lambda row: jnp.argwhere(row > 0, size=1) + 1)(x).sum(), X) == 6


def test_a_running_sum_and_a_reshape_are_ordinary_after_functions_that_use_them():
    typed(lambda v: jnp.nonzero(v > 0, size=8)[0].sum() + jnp.diagflat(v).sum())
    assert typed(lambda v: jnp.cumsum(v > 0).sum()) == np.cumsum(V > 0).sum()
    assert_close(typed(lambda v: jnp.ones(64).at[jnp.arange(8)].set(v).reshape(8, 8).sum()), 56 + V.sum())


@pytest.mark.parametrize(
    "term",
    [
        lambda x: jnp.full_like(x, x.max()).sum(),
        lambda x: (jnp.ones_like(x) * x[0]).sum(),
        lambda x: jnp.meshgrid(x[:, 0], x[:, 1])[0].sum(),
    ],
)
def test_a_broadcast_may_not_be_summed_over_the_width(term):
    with refused(sp.PaddingError, "width is not a count", "sums a broadcast value over all 8", at="lambda x"):
        typed(term, X)


def test_a_broadcast_may_be_averaged_or_summed_over_a_size_of_its_own():
    assert_close(typed(lambda x: jnp.broadcast_to(x[0], x.shape).var(), X), X[0].var())
    assert_close(typed(lambda x: jnp.broadcast_to(x[0], (8, 3)).sum(), X), 8 * X[0].sum())


@both_ways_in
def test_a_scatter_into_a_constant_leaves_absent_rows_and_columns_absent(run):
    assert_close(run(lambda x: jax.vmap(lambda row: jnp.bincount(jnp.int32(row > 0), length=2))(x).mean(), X), 1.5)
    assert_close(run(lambda x: jax.ops.segment_sum(x.T, jnp.arange(3) // 2, 2).mean(), X), X.sum() / 10)


@both_ways_in
@pytest.mark.parametrize("term", [lambda x: (2 * (x[0] + x[-1])).sum(), lambda x: jnp.lexsort((x[0], x[-1])).sum()])
def test_lost_data_is_followed_into_a_sum_that_skips_every_lane(run, term):
    with refused(sp.PaddingError, "would drop real data", at="lambda x"):
        run(term, X)
