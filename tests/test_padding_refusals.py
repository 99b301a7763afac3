"""Rules 7 to 11: the kernels whose answer padding would decide, and their near neighbours that are fine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax import lax
from jaxtyping import Float, Int

import safepallas as sp
from safepallas import In, Out, Scratch, SmemIn

X = numbers(21)


def typed(term, x=X):
    """Adds up `term(block)` over blocks of 16."""

    @sp.safe_kernel(block={"N": 16}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] += term(x)

    return kernel(x)


def raw(term, x=X):
    def body(x, o):
        o[...] = jnp.where(sp.program_id(0) == 0, 0, o[...]) + term(x)

    specs = {"in_specs": [sp.BlockSpec((16,), lambda i: i)], "out_specs": sp.BlockSpec((1,), lambda i: 0)}
    shape = jax.ShapeDtypeStruct((1,), np.float32)
    return sp.pallas_call(body, shape, grid=(sp.cdiv(len(x), 16),), interpret=True, **specs)(x)[0]


both_ways_in = pytest.mark.parametrize("run", [typed, raw])


def paired(term, n, m):
    @sp.safe_kernel(block={"N": 8, "L": 8})
    def kernel(x: Float[In, "N"], y: Float[In, "L"], o: Float[Out, ""]):
        o[...] = term(x, y)

    return kernel(numbers(n), numbers(m))


# Absent values


@both_ways_in
def test_an_absent_value_that_goes_nowhere_is_harmless(run):
    assert_close(run(lambda x: jnp.where(sp.program_id(0) == 0, x[-1], 0.0)), X[15])


@pytest.mark.parametrize(
    "term",
    [
        lambda x, y: x[-1],
        lambda x, y: jnp.sort(x[...])[-1],
        lambda x, y: lax.top_k(x[...], 6)[0][-1],
        lambda x, y: (x[...].cumsum() / (jnp.arange(8) + 1))[-1],
        lambda x, y: x[...].cumsum()[-2],
    ],
)
def test_an_absent_value_may_not_reach_an_output(term):
    with refused(sp.PaddingError, "a real lane of `o`", "padding of `", "load(other=)", at="o[...] = term"):
        paired(term, 5, 5)


def test_an_absent_value_may_not_reach_the_output_of_a_pallas_call():
    def body(x, o):
        o[...] = x[...][::-1]

    spec = sp.BlockSpec((16,), lambda i: i)
    call = sp.pallas_call(body, jax.ShapeDtypeStruct((21,), np.float32), grid=(2,), in_specs=[spec], out_specs=spec)
    with refused(sp.PaddingError, "padding of `x`", "`o[16]`", "(21,)", at="[::-1]"):
        call(X)


def test_a_last_value_carried_to_no_further_step_is_harmless():
    @sp.safe_kernel(block={"N": 8}, sequential=("N",), init={"last": 0})
    def differences(x: Float[In, "N"], o: Float[Out, "N"], last: Float[Scratch, "1"]):
        o[...] = x[...] - jnp.concatenate([last[...], x[:-1]])
        last[...] = x[-1:]

    assert_close(differences(X), np.diff(X, prepend=0))


def test_a_short_operand_may_not_reach_an_output():
    @sp.safe_kernel(block={"N": 8, "L": 8})
    def kernel(x: Float[In, "N"], y: Float[In, "L"], o: Float[Out, "N"]):
        o[...] = x[...] * y[...]

    with refused(sp.PaddingError, "padding of `y`", "`o[3]`", "load(other=)", at="o[...] ="):
        kernel(numbers(6), numbers(3))


@both_ways_in
def test_an_absent_value_may_not_decide_a_branch(run):
    with refused(sp.PaddingError, "`x` decides a branch", at="lax.cond"):
        run(lambda x: lax.cond(x[9] > 0, lambda: 1.0, lambda: 2.0))


def test_an_absent_value_may_not_decide_when_a_loop_ends():
    with refused(sp.PaddingError, "`x` decides", at="lax.while_loop"):
        typed(lambda x: lax.while_loop(lambda v: v < x[9], lambda v: v + 1, -3.0))


def test_an_absent_value_may_not_decide_a_scalar_index():
    with refused(sp.PaddingError, "`x` decides an index", at="astype"):
        typed(lambda x: x[(x[9] > 0).astype(np.int32)])


def test_an_absent_value_that_data_picks_is_found_at_run_time():
    @sp.safe_kernel(block={"N": 8})
    def kernel(at: Int[SmemIn, ""], x: Float[In, "N"], o: Float[Out, ""]):
        o[...] = x[at[...]]

    assert_close(kernel(np.int32(4), X[:5]), X[4])
    with refused(sp.PaddingError, "padding of `x`", at="o[...] ="):
        kernel(np.int32(5), X[:5])


# Lost lanes


@both_ways_in
def test_folding_a_block_in_half_would_drop_data(run):
    def fold(x):
        halves = x[:8] + x[8:]
        return halves.sum()

    with refused(sp.PaddingError, "drop real data", "halves = x[:8] + x[8:]", at="halves.sum()"):
        run(fold)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, y: (x[...] * y[...]).sum(),
        lambda x, y: x[...] @ y[...],
        lambda x, y: jnp.exp(x[...] - y[...]).cumsum().max(),
        lambda x, y: jnp.sort(x[...] + y[...])[0],
        lambda x, y: (x[...] + y[...]).argmax().astype(np.float32),
        lambda x, y: lax.fori_loop(0, 2, lambda i, v: v * 2, x[...] + y[...]).sum(),
        lambda x, y: jnp.einsum("bi,bi->b", x[...].reshape(8, 1), y[...].reshape(8, 1)).sum(),
        lambda x, y: jnp.zeros(2).at[jnp.arange(8) % 2].add(x[...] * y[...])[0],
    ],
)
def test_an_operand_that_is_too_short_would_drop_data(term):
    with refused(sp.PaddingError, "drop real data", "`y`", at="lambda x, y"):
        paired(term, 6, 3)


def test_operands_of_equal_length_drop_nothing():
    assert_close(paired(lambda x, y: x[...] @ y[...] + (x[...] * y[...]).sum(), 5, 5), 2 * (numbers(5) ** 2).sum())


@pytest.mark.parametrize(
    "term",
    [
        lambda x, y: jnp.where(y.mask, x[...] * y[...], 0.0).sum(),
        lambda x, y: jnp.where(jnp.arange(8) < 3, x[...] * y[...], 0.0).sum(),
        lambda x, y: x[...] @ y.load(other=0.0),
        lambda x, y: (x[...] * y[...])[:3].sum(),
    ],
)
def test_a_lost_lane_that_is_replaced_or_left_out_is_harmless(term):
    assert_close(paired(term, 6, 3), numbers(6)[:3] @ numbers(3))


def test_a_constant_a_position_a_fill_and_a_broadcast_are_not_lost():
    term = lambda x, y: (y[...] * x[0] + jnp.arange(8) + jnp.ones(8) + y.load(other=5.0)).sum()
    assert_close(paired(term, 6, 3), (numbers(3) * (numbers(6)[0] + 1)).sum() + 3 + 3)


# Counts


@both_ways_in
@pytest.mark.parametrize(
    "term",
    [
        lambda x: x[...].sum() / x.shape[0],
        lambda x: x[...].sum() * (1 / x.shape[0]),
        lambda x: x[...] @ x[...] / x.shape[0],
        lambda x: jnp.ones_like(x[...]).sum(),
        lambda x: jnp.median(x[...]),
        lambda x: jnp.quantile(x[...], 0.3),
    ],
)
def test_the_width_is_not_a_count(run, term):
    with refused(sp.PaddingError, "count", "`jnp.mean`", "`valid_shape`", at="lambda x"):
        run(term)
    assert_close(run(term, numbers(16)), term(numbers(16)))


@both_ways_in
@pytest.mark.parametrize(
    "term",
    [
        lambda x: jnp.cov(x[...]),
        lambda x: jax.scipy.stats.sem(x[...]),
        lambda x: jax.nn.logmeanexp(x[...]),
        lambda x: jax.grad(lambda v: jnp.mean(v**2))(x[...]).sum(),
        lambda x: jax.grad(lambda v: jnp.mean(v**2) * v.max())(x[...]).sum(),
        lambda x: jax.grad(jnp.var)(x[...]).max(),
    ],
)
def test_jax_may_not_take_the_width_for_a_count(run, term):
    with refused(sp.PaddingError, "width is not a count", "Write it as a sum", at="lambda x"):
        run(term)


@both_ways_in
def test_the_gradient_of_a_sum_may_not_be_added_up_over_the_padding(run):
    with refused(sp.PaddingError, "gradient of this sum", "`jnp.where(ref.mask, x, 0)`", at="lambda bias"):
        run(lambda x: jax.grad(lambda bias: (x[...] + bias).sum() ** 2)(0.0))
    assert_close(run(lambda x: jax.grad(lambda scale: (x[...] * scale).sum() ** 2)(1.0), X[:5]), 2 * X[:5].sum() ** 2)


def test_the_gradient_of_a_masked_sum_counts_the_real_lanes():
    term = lambda x: jax.grad(lambda bias: jnp.where(x.mask, x[...] + bias, 0).sum() ** 2)(0.0)
    assert_close(typed(term, X[:5]), 2 * X[:5].sum() * 5)


def test_the_gradient_of_a_mean_along_a_whole_axis_is_fine():
    @sp.safe_kernel(block={"M": 4})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = jax.grad(lambda v: v.var(1).sum())(x[...])

    x = numbers(6, 7)
    assert_close(kernel(x), 2 * (x - x.mean(1, keepdims=True)) / 7)


def test_a_partition_takes_the_width_for_a_count():
    with refused(sp.PaddingError, "a partition", "`x`", "`jnp.sort`", at="jnp.partition"):
        typed(lambda x: jnp.partition(x[...], 2).sum())


def test_the_width_may_not_be_added_to_a_count():
    with refused(sp.PaddingError, "block's width", "`valid_shape`", at="+= term(x)"):
        typed(len)


@pytest.mark.parametrize("term", [lambda x: (x[...] ** 2).sum() / (len(x) - 1), lambda x: (x[...] / len(x)).sum()])
def test_a_typed_kernel_knows_which_constants_come_from_the_width(term):
    with refused(sp.PaddingError, "block's width", at="len(x)"):
        typed(term)


def test_real_counts_are_fine():
    term = lambda x: x[...].sum() / sp.size("N") + x.valid_shape[0] + x.mask.sum()
    assert_close(typed(term), X.mean() + 42)


@both_ways_in
def test_means_may_not_be_accumulated(run):
    with refused(sp.PaddingError, "accumulates means", "`valid_shape`", at="term(x)"):
        run(lambda x: x[...].mean())


def test_means_weighted_by_their_counts_may_be_accumulated():
    assert_close(typed(lambda x: x[...].mean() * x.valid_shape[0]), X.sum())


def test_the_mean_of_each_row_may_be_added_to_that_row():
    @sp.safe_kernel(block={"M": 4, "N": 8}, init={"o": 1})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M"]):
        @sp.loop(0, 4)
        def _(row):
            o[row] += x[row].mean()

    assert_close(kernel(numbers(6, 5)), numbers(6, 5).mean(1) + 1)


def test_a_mean_may_centre_what_is_accumulated():
    assert_close(typed(lambda x: ((x[...] - x[...].mean()) ** 2).sum()), X[:16].var() * 16 + X[16:].var() * 5)


@pytest.mark.parametrize("fill", [lambda x: x.load(other=0.0), lambda x: jnp.where(x.mask, x[...], 0.0)])
def test_a_mean_may_not_count_a_fill(fill):
    with refused(sp.PaddingError, "count the fill", "`valid_shape`", at=".var()"):
        typed(lambda x: jnp.exp(fill(x)).var(), X[:5])


def test_a_mean_may_use_a_fill_in_lanes_that_another_operand_makes_real():
    wanted = (numbers(6) + np.append(numbers(3), [1, 1, 1])).mean()
    assert_close(paired(lambda x, y: (x[...] + y.load(other=1.0)).mean(), 6, 3), wanted)


def test_a_mean_may_not_count_a_fill_that_went_through_memory():
    with refused(sp.PaddingError, "count the fill", at=".mean()"):
        typed(lambda x: lax.fori_loop(0, 2, lambda i, v: v * 2, x.load(other=0.0)).mean(), X[:5])


# Ops with no rule


@both_ways_in
@pytest.mark.parametrize(
    ("term", "name"),
    [
        (lambda x: jnp.fft.fft(x[...])[0].real, "`fft`"),
        (lambda x: jnp.convolve(x[...], jnp.ones(3), "same")[0], "`conv_general_dilated`"),
        (lambda x: lax.reduce_window(x[...], -np.inf, lax.max, (2,), (2,), "VALID")[0], "`reduce_window_max`"),
    ],
)
def test_an_op_with_no_rule_is_not_guessed_at(run, term, name):
    with refused(sp.PaddingError, name, "`x`", "load(other=)", at="lambda x"):
        run(term)


def test_an_op_with_no_rule_takes_filled_lanes():
    assert_close(typed(lambda x: jnp.fft.fft(x.load(other=0.0))[0].real), X.sum())
