"""Rules 4 to 7: absence in scratch, accumulators, windows and atomics, and the fills that end it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, emitted, numbers, plainly, refused
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int, Int32

import safepallas as sp
from safepallas import GmemInOut, In, InOut, Out, Scratch, SmemIn

each_size = pytest.mark.parametrize("n", [5, 19])


def check(kernel, arguments, wanted, tpu=False):
    for run in (plainly(kernel), kernel.on("cpu"), *([kernel.on("tpu-interpret")] if tpu else [])):
        assert_close(run(*arguments), wanted)
    if tpu:
        assert "tpu_custom_call" in kernel.lower(*arguments, target="tpu").as_text()


def blocks(x, size=8):
    return [x[start : start + size] for start in range(0, len(x), size)]


# Memory


@each_size
def test_scratch_holds_absence(n):
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"], stage: Float[Scratch, "N"]):
        stage[...] = jnp.exp(x[...])
        o[...] = stage[...] - stage[...].mean()

    x = numbers(n)
    check(kernel, [x], np.concatenate([np.exp(b) - np.exp(b).mean() for b in blocks(x)]))


def test_scratch_holds_the_absence_of_the_step_that_stored_it():
    @sp.safe_kernel(block={"N": 8}, steps={"N": reversed}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], previous: Float[Scratch, "N"]):
        @sp.when(~sp.is_first("N"))
        def _():
            o[...] += (previous[...] + 3).sum()

        previous[...] = x[...]

    x = numbers(19)
    check(kernel, [x], (x[8:] + 3).sum(), tpu=True)


def test_a_later_store_makes_lanes_real_again():
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], stage: Float[Scratch, "N"]):
        stage[...] = x[...]
        stage[6:] = jnp.full(2, 4.0)
        o[...] = stage[...].mean()

    x = numbers(5)
    check(kernel, [x], (x.sum() + 8) / 7)


@each_size
def test_an_output_block_holds_absence(n):
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = jnp.exp(x[...])
        o[...] /= o[...].sum()

    x = numbers(n)
    check(kernel, [x], np.concatenate([np.exp(b) / np.exp(b).sum() for b in blocks(x)]))


@each_size
def test_an_in_out_block_starts_with_absent_lanes(n):
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[InOut, "N"]):
        x[...] -= x[...].max()
        x[...] += x[...].mean()

    x = numbers(n)
    check(kernel, [x], np.concatenate([b + b.mean() - 2 * b.max() for b in blocks(x)]))


def test_atomics_skip_absent_values_and_indices():
    @sp.safe_kernel(block={"N": 8})
    def kernel(bins: Int[In, "N"], weight: Int[In, "N"], o: Int32[GmemInOut, "B"]):
        o.at[bins[...]].atomic_add(1)
        o.at[jnp.zeros(8, np.int32)].atomic_add(weight[...])

    bins, weight = np.arange(19, dtype=np.int32) % 3, numbers(19, dtype=np.int32)
    check(kernel, [bins, weight, np.zeros(3, np.int32)], [7 + weight.sum(), 6, 6])


def test_a_store_to_global_memory_skips_absent_lanes():
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[GmemInOut, "L"]):
        o[sp.ds(sp.program_id("N") * 8, 8)] = x[...]

    x = numbers(19)
    check(kernel, [x, np.ones(24, np.float32)], [*x, 1, 1, 1, 1, 1], tpu=True)


# Updates


def wide(update, start, finish):
    @sp.safe_kernel(block={"N": 8}, init={"acc": start})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], acc: Float[Scratch, "N"]):
        acc[...] = update(acc[...], x[...])

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = finish(acc[...])

    return kernel


@each_size
@pytest.mark.parametrize(
    ("update", "start", "finish"),
    [
        (lambda acc, x: acc + x, 1, lambda acc: acc.sum()),
        (lambda acc, x: acc / 2 + x * x, 3, lambda acc: acc.mean()),
        (lambda acc, x: (x > acc) * x + (x <= acc) * acc, -5, lambda acc: acc.min()),
        (lambda acc, x: acc + x + 1, 0, lambda acc: acc.var()),
    ],
)
def test_an_update_keeps_the_old_value_and_a_lane_only_ever_skipped_is_absent(update, start, finish, n):
    x, acc = numbers(n), np.full(min(n, 8), float(start))
    for block in blocks(x):
        acc[: len(block)] = update(acc[: len(block)], block)
    check(wide(update, start, finish), [x], finish(acc), tpu=start == 3)


def test_a_wide_accumulator_needs_no_record_when_every_lane_is_touched():
    names = emitted(wide(jnp.add, 0, jnp.sum), numbers(19))
    assert names.count("select_n") == 1


def test_a_wide_accumulator_may_be_skipped_along_two_axes():
    @sp.safe_kernel(block={"M": 4, "N": 8}, init={"acc": 1})
    def kernel(x: Float[In, "M N"], o: Float[Out, ""], acc: Float[Scratch, "M N"]):
        acc[...] += x[...]

        @sp.when(sp.is_last("M") & sp.is_last("N"))
        def _():
            o[...] = acc[...].mean()

    for m, n in [(3, 19), (9, 5), (9, 19)]:
        x = numbers(m, n)
        check(kernel, [x], x.sum() / min(m, 4) / min(n, 8) + 1)


def test_an_update_of_several_accumulators_keeps_them_all():
    @sp.safe_kernel(block={"N": 8}, init={"top": -np.inf, "weight": 0})
    def logsumexp(x: Float[In, "N"], o: Float[Out, ""], top: Float[Scratch, "N"], weight: Float[Scratch, "N"]):
        new_top = jnp.maximum(top[...], x[...])
        weight[...] = weight[...] * jnp.exp(top[...] - new_top) + jnp.exp(x[...] - new_top)
        top[...] = new_top

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = jnp.log((weight[...] * jnp.exp(top[...])).sum())

    for n in (5, 19):
        check(logsumexp, [numbers(n)], np.log(np.exp(numbers(n)).sum()))


def test_a_lane_that_was_skipped_is_real_once_an_update_reaches_it():
    @sp.safe_kernel(block={"N": 8}, steps={"N": reversed}, init={"acc": 1})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], acc: Float[Scratch, "N"]):
        acc[...] += acc[...] * x[...]

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = acc[...].sum()

    x = numbers(19)
    check(kernel, [x], sum((1 + x[lane::8]).prod() for lane in range(8)))


def test_an_update_does_not_revive_a_lane_that_was_stored_absent():
    @sp.safe_kernel(block={"N": 8, "L": 8})
    def kernel(x: Float[In, "N"], y: Float[In, "L"], o: Float[Out, ""], acc: Float[Scratch, "N"]):
        acc[...] = x[...]
        acc[...] += y.load(other=1.0)
        o[...] = acc[...].sum()

    check(kernel, [numbers(5), numbers(3)], numbers(5).sum() + numbers(3).sum() + 2)


def test_an_update_in_a_branch_keeps_the_old_value():
    update = lambda acc, x: lax.cond(x.max() < 0, lambda: acc + x, lambda: acc - x)
    check(wide(update, 0, jnp.sum), [numbers(19)], numbers(19).sum())


def test_an_update_in_a_loop_keeps_the_old_value():
    update = lambda acc, x: lax.fori_loop(0, 3, lambda i, total: total + x, acc)
    check(wide(update, 0, jnp.sum), [numbers(19)], 3 * numbers(19).sum())


def test_an_accumulator_may_start_as_the_first_block():
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], acc: Float[Scratch, "N"]):
        acc[...] = jnp.where(sp.is_first("N"), x[...], acc[...] + x[...])

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = acc[...].sum()

    for n in (5, 19):
        check(kernel, [numbers(n)], numbers(n).sum())


def test_an_output_keeps_its_init_where_it_was_only_ever_skipped():
    @sp.safe_kernel(block={"N": 8}, init={"o": 7})
    def kernel(x: Float[In, "N"], o: Float[Out, "8"]):
        o[...] += x[...]

    x = numbers(5)
    check(kernel, [x], [*(x + 7), 7, 7, 7])


@each_size
def test_a_loop_carry_may_be_wider_than_the_last_window(n):
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        step = lambda i, best: jnp.maximum(best, x[sp.ds(i * 4, 4)])
        o[...] = lax.fori_loop(0, sp.cdiv(n, 4), step, jnp.full(4, -9.0)).mean()

    x = numbers(n)
    check(kernel, [x], np.mean([x[lane::4].max() for lane in range(4)]), tpu=n == 19)


def test_a_recurrence_over_rows_stops_at_the_last_real_one():
    @sp.safe_kernel(block={"T": 8}, init={"h": 0})
    def kernel(x: Float[In, "T D"], h: Float[Out, "D"]):
        @sp.loop(0, 8)
        def _(t):
            h[...] = h[...] / 2 + x[t]

    x = numbers(11, 3)
    check(kernel, [x], 0.5 ** np.arange(11)[::-1] @ x)


# Windows


def test_a_window_that_hangs_over_the_ref_reads_absent_lanes():
    @sp.safe_kernel(block={})
    def kernel(start: Int[SmemIn, ""], x: Float[In, "N"], o: Float[Out, ""]):
        o[...] = x[sp.ds(start[...], 4)].mean()

    x = numbers(10)
    for start in (2, 8):
        check(kernel, [np.int32(start), x], x[start : start + 4].mean())


def staged(rows):
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], stage: Float[Scratch, "{rows}"], *, rows):
        stage[sp.ds(sp.program_id("N") * 8, 8)] = x[...]

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = stage[...].mean()

    return kernel(numbers(19), rows=rows)


@pytest.mark.parametrize("rows", [19, 21, 24])
def test_a_write_may_hang_over_the_ref_by_absent_lanes(rows):
    assert_close(staged(rows), numbers(19).mean())


def test_a_write_may_not_hang_over_the_ref_by_real_lanes():
    with refused(sp.OutOfBoundsError, "`stage`", "N=2", at="= x[...]"):
        staged(18)


# Fills


@pytest.mark.parametrize("fill", [lambda x: x.load(other=2.0), lambda x: jnp.where(x.mask, x[...], 2.0)])
def test_a_fill_is_ordinary_data(fill):
    @sp.safe_kernel(block={"N": 8}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        v = fill(x)
        o[...] += v.sum() + v[-1] + (v[:4] * v[4:]).sum()

    filled = np.append(numbers(13), [2, 2, 2]).reshape(2, 8)
    check(kernel, [numbers(13)], filled.sum() + filled[:, -1].sum() + (filled[:, :4] * filled[:, 4:]).sum())


def test_a_where_on_a_mask_may_take_a_longer_operand():
    @sp.safe_kernel(block={"N": 8, "L": 8})
    def kernel(x: Float[In, "N"], y: Float[In, "L"], o: Float[Out, ""]):
        o[...] = jnp.where(x.mask, x[...], y[...]).sum()

    x, y = numbers(3), numbers(6)
    check(kernel, [x, y], x.sum() + y[3:].sum())


def test_another_where_leaves_absent_lanes_absent():
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] = jnp.where(jnp.arange(8) < 2, x[...], 1.0).mean()

    check(kernel, [numbers(5)], (numbers(5)[:2].sum() + 3) / 5)


def test_a_masked_load_gives_absent_lanes():
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] = x.load(mask=x[...] < -0.3).mean() + x.load(mask=sp.index("N") > 1).max()

    x = numbers(5)
    check(kernel, [x], x[x < -0.3].mean() + x[2:].max())


def summed(term, x, *tables):
    """A `pallas_call` that adds up `term(block, positions, *tables)`."""

    def body(*refs):
        *tables, x, o = refs

        @sp.when(sp.program_id(0) == 0)
        def _():
            o[...] = jnp.zeros(1)

        o[...] += term(x[...], sp.program_id(0) * 8 + jnp.arange(8), *(table[0] for table in tables))

    spec = pltpu.PrefetchScalarGridSpec(
        len(tables), (sp.cdiv(len(x), 8),), [sp.BlockSpec((8,), lambda i, *_: i)], sp.BlockSpec((1,), lambda *_: 0)
    )
    call = sp.pallas_call(body, jax.ShapeDtypeStruct((1,), np.float32), grid_spec=spec, interpret=True)
    return call(*(np.array([table], np.int32) for table in tables), x)[0]


@pytest.mark.parametrize(
    "term",
    [
        lambda xp, x, at: xp.exp(xp.where(at < 19, x, 0.0)).sum(),
        lambda xp, x, at: xp.where(at >= 19, 1.0, x).mean(),
        lambda xp, x, at: xp.where(at < 17, x, 1.0).sum() / 8,
        lambda xp, x, at: xp.where(at // 19 == 0, x, 3.0).max(),
        lambda xp, x, at: xp.where(at < 19, x, 2.0)[-1],
        lambda xp, x, at: xp.sort(xp.where(at < 19, x, -7.0))[0],
        lambda xp, x, at: xp.where(at < 19, x, 0.0).sum() + xp.where(at < 19, 0, 1).sum(),
    ],
)
def test_a_hand_mask_in_a_pallas_call_keeps_its_meaning(term):
    x, at = numbers(19), np.arange(24)
    wanted = sum(term(np, *pair) for pair in zip(blocks(np.pad(x, (0, 5))), blocks(at)))
    assert_close(summed(lambda x, at: term(jnp, x, at), x), wanted)


def test_a_mask_by_multiplying_is_made_right():
    assert_close(summed(lambda x, at: (jnp.exp(x) * (at < 19)).sum(), numbers(19)), np.exp(numbers(19)).sum())


def test_a_hand_mask_beside_a_missing_one_still_fills():
    term = lambda x, at: jnp.exp(jnp.where(at < 19, x, 0.0)).sum() + (x + 1).sum()
    assert_close(summed(term, numbers(19)), np.exp(numbers(19)).sum() + 5 + numbers(19).sum() + 19)


def test_a_where_that_misses_some_padding_does_not_fill():
    term = lambda x, at: jnp.where(at % 2 == 0, x, 1.0).sum()
    assert_close(summed(term, numbers(19)), numbers(19)[::2].sum() + 9)


@pytest.mark.parametrize(("length", "ones"), [(0, 24), (11, 13), (19, 5), (21, 0)])
def test_a_length_known_at_run_time_fills_if_it_covers_the_padding(length, ones):
    term = lambda x, at, length: jnp.where(at < length, x, 1.0).sum()
    assert_close(summed(term, numbers(19), length), numbers(19)[:length].sum() + ones)


def test_a_hand_mask_of_one_axis_leaves_the_other_to_the_library():
    def body(x, o):
        columns = lax.broadcasted_iota(np.int32, (4, 8), 1)
        o[...] = jnp.where(columns < 5, x[...], 1.0).sum(keepdims=True)

    spec = sp.BlockSpec((4, 8), lambda: (0, 0))
    call = sp.pallas_call(body, jax.ShapeDtypeStruct((1, 1), np.float32), in_specs=[spec], interpret=True)
    assert_close(call(numbers(3, 5))[0, 0], numbers(3, 5).sum() + 9)
