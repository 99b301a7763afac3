"""`steps=`: axes that run only some of their blocks, or run backwards."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TARGETS, assert_close, assert_everywhere, ints, numbers, refused
from jaxtyping import Float, Int, Int32

import safepallas as sp
from benchmarks.skipping import fetches
from safepallas import In, InOut, Out, Scratch, SmemIn

each_target = pytest.mark.parametrize("target", TARGETS)
BETWEEN = {"N": lambda B, ranges: (ranges[B, 0], ranges[B, 1])}
RANGES = np.array([(0, 3), (1, 2), (2, 3), (0, 0), (3, 3), (2, 1), (-5, 2), (1, 99), (2**31 - 1, -(2**31))], np.int32)
RUNS = (RANGES[:, :1] <= np.arange(10) // 4) & (np.arange(10) // 4 < RANGES[:, 1:])


@sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"o": 1})
def partial_sum(x: Float[In, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "B"]):
    o[...] += x[...].sum()


def test_a_range_is_clipped_to_the_grid_and_an_empty_one_leaves_the_init():
    x = np.where(RUNS, numbers(*RUNS.shape), np.float32(np.nan))
    assert_everywhere(partial_sum, (x, RANGES), 1 + np.nansum(x, 1))


def test_ranges_are_mapped_by_vmap():
    x = numbers(*RUNS.shape)
    got = jax.vmap(partial_sum, (None, 0))(x, np.stack([RANGES, RANGES[::-1]]))
    assert_close(got, [1 + x.sum(1, where=runs) for runs in (RUNS, RUNS[::-1])])


def test_first_and_last_are_of_the_steps_that_run():
    @sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"first": -1, "last": -1})
    def kernel(ranges: Int[SmemIn, "B 2"], x: Float[In, "N"], first: Int32[Out, "B"], last: Int32[Out, "B"]):
        first.store(sp.program_id("N"), mask=sp.is_first("N"))
        last.store(sp.index("N").max(), mask=sp.is_last("N"))

    wanted = (np.where(RUNS.any(1), x, -1) for x in (RUNS.argmax(1) // 4, 9 - RUNS[:, ::-1].argmax(1)))
    assert_everywhere(kernel, (RANGES, numbers(10)), tuple(wanted))


def test_skipped_blocks_of_an_output_hold_their_init_or_their_input():
    @sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"o": 7})
    def kernel(x: Float[InOut, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "B N"]):
        o[...] += x[...]
        x[...] *= 2

    x = numbers(*RUNS.shape)
    assert_everywhere(kernel, (x, RANGES), (np.where(RUNS, 2 * x, x), np.where(RUNS, 7 + x, 7)))


def test_a_skipped_block_with_no_init_is_never_written():
    @sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN)
    def kernel(x: Float[In, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "B N"]):
        o[...] = x[...]

    x = numbers(1, 10)
    assert_close(kernel(x, ints(0, 3)[None]), x)
    for short in ((0, 2), (0, 0)):
        with refused(sp.CoverageError, "`o`", "never written"):
            kernel(x, ints(*short)[None])


def test_an_empty_range_with_no_init_is_never_written():
    @sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"acc": 0})
    def kernel(x: Float[In, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "B"], acc: Float[Scratch, ""]):
        acc[...] += x[...].sum()

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = acc[...]

    x = numbers(len(RUNS), 10)
    assert_close(kernel(x[:3], RANGES[:3]), x[:3].sum(1, where=RUNS[:3]))
    with refused(sp.CoverageError, "`o`", "B=3", "init="):
        kernel(x, RANGES)


def test_a_scratch_that_only_a_skipped_step_would_fill_is_uninitialized():
    @sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"o": 0})
    def kernel(x: Float[In, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "B"], acc: Float[Scratch, ""]):
        acc.store(0, mask=sp.program_id("N") == 0)
        acc[...] += x[...].sum()
        o[...] = acc[...]

    with refused(sp.UninitializedError, "`acc`", "B=1"):
        kernel(numbers(2, 10), RANGES[:2])


def test_a_plain_store_races_only_if_a_second_step_runs():
    @sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"o": 0})
    def kernel(x: Float[In, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "B"]):
        o[...] = x[...].sum()

    x = numbers(2, 10)
    assert_close(kernel(x, RANGES[1:3]), [x[0, 4:8].sum(), x[1, 8:].sum()])
    with refused(sp.RaceError, "`N`", "overwrites", "B=0, N=1", at="o[...] = x"):
        kernel(x, RANGES[:2])


def test_a_range_from_program_ids_gives_a_triangle():
    @sp.safe_kernel(block={"M": 4, "N": 4}, steps={"N": lambda M: (0, M + 1)}, init={"o": 0})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = jnp.where(sp.index("N") <= sp.index("M")[:, None], x[...], 0)

    x = numbers(10, 10)
    assert_everywhere(kernel, (x,), np.tril(x))


@pytest.mark.parametrize("size", [1, 8, 10])
def test_reversed_steps_start_at_the_ragged_edge(size):
    @sp.safe_kernel(block={"N": 4}, steps={"N": reversed}, init={"carry": 0, "order": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"], order: Int32[Out, ""], carry: Float[Scratch, ""]):
        o[...] = jax.lax.cumsum(x[...], reverse=True) + carry[...]
        carry[...] += x[...].sum()
        order[...] = jnp.where(sp.is_first("N"), 9, order[...]) * 10 + sp.program_id("N")

    x = numbers(size)
    assert_everywhere(kernel, (x,), (x[::-1].cumsum()[::-1], {1: 90, 8: 910, 10: 9210}[size]))


# With tables that place blocks

PAGE = {"P": lambda B, J, table: table[B, J]}
USED = {"J": lambda B, counts: (0, counts[B])}
JUNK = 2**30


@sp.safe_kernel(block={"B": None, "J": None}, window={"x": PAGE}, steps=USED, init={"o": 0})
def page_sum(x: Float[In, "P D"], table: Int[SmemIn, "B J"], counts: Int[SmemIn, "B"], o: Float[Out, "B D"]):
    o[...] += x[...]


def test_junk_in_an_entry_that_no_step_reads_is_fine():
    x, table = numbers(5, 7), ints(4, -1, JUNK, -JUNK, JUNK, 9, 1, 0, 1).reshape(3, 3)
    assert_everywhere(page_sum, (x, table, ints(1, 0, 3)), np.stack([x[4], 0 * x[0], 2 * x[1] + x[0]]))


@each_target
def test_a_bad_entry_that_a_step_reads_is_named(target):
    with refused(sp.OutOfBoundsError, "`x`", "B=1, J=1", "`table[1, 1]`, which holds 9"):
        page_sum.on(target)(numbers(5, 7), ints(4, JUNK, JUNK, 0, 9, JUNK).reshape(2, 3), ints(1, 2))


@sp.safe_kernel(block={"B": None, "J": None}, window={"cache": PAGE}, steps=USED)
def store_pages(x: Float[In, "B J D"], table: Int[SmemIn, "B J"], counts: Int[SmemIn, "B"], cache: Float[InOut, "P D"]):
    cache[...] += x[...]


@pytest.mark.parametrize("counts", [(1, 0, 2, 0), (0, 0, 2, 1), (0, 0, 0, 0)])
def test_an_empty_range_does_not_visit_a_block_of_an_output(counts):
    x, cache, used = numbers(4, 2, 7), numbers(6, 7, seed=1), np.arange(2) < ints(*counts)[:, None]
    table, wanted = np.where(used, ints(3, 0, 0, 0, 0, 5, 1, 0).reshape(4, 2), JUNK), cache.copy()
    wanted[table[used]] += x[used]
    assert_everywhere(store_pages, (x, table, ints(*counts), cache), wanted)


@sp.safe_kernel(block={"B": None, "N": 4}, steps=BETWEEN, init={"o": 0, "count": 0})
def spread(x: Float[In, "B N"], ranges: Int[SmemIn, "B 2"], o: Float[Out, "N"], count: Int32[Out, "B"]):
    o[...] += x[...]
    count[...] += x.valid_shape[0]


def test_empty_ranges_may_lie_between_those_that_share_an_output():
    ranges = ints(2, 2, 0, 2, 0, 0, 3, 3, 1, 3, 1, 0).reshape(6, 2)
    x, runs = numbers(6, 10), (ranges[:, :1] <= np.arange(10) // 4) & (np.arange(10) // 4 < ranges[:, 1:])
    assert_everywhere(spread, (x, ranges), (x.sum(0, where=runs), runs.sum(1)))
    assert_close(jax.vmap(spread, (None, 0))(x, np.stack([ranges, 0 * ranges]))[0], [x.sum(0, where=runs), 0 * x[0]])


def test_ranges_work_in_x64_mode():
    with jax.enable_x64(True):
        assert_close(spread(np.ones((3, 4), np.float32), ints(0, 1, 0, 0, 0, 1).reshape(3, 2))[1], [4, 0, 4])


def test_empty_ranges_may_come_from_program_ids():
    x, kernel = (
        numbers(5, 3),
        spread.replace(block={"N": 1}, steps={"N": lambda B: (B // 2, (B // 2 + 1) * (1 - B % 2))}),
    )
    assert_close(kernel(x, RANGES[:5])[0], x[::2].diagonal())


def test_ranges_that_come_back_to_a_block_race():
    with refused(sp.RaceError, "`o`", "out of turn"):
        spread(numbers(2, 10), ints(0, 2, 0, 1).reshape(2, 2))


@pytest.mark.parametrize("kernel", [partial_sum, spread], ids=["plain", "resting"])
def test_a_range_that_reads_past_its_table_is_out_of_bounds(kernel):
    with refused(sp.OutOfBoundsError, "`ranges`", "B=1", at="ranges[B + 1, 1]"):
        kernel.replace(steps={"N": lambda B, ranges: (0, ranges[B + 1, 1])})(numbers(2, 10), np.zeros((2, 2), np.int32))


def nested(function):
    steps = {"M": lambda ends: (ends[0], ends[1]), "N": lambda M, ends: (ends[2] * M, ends[3])}
    return sp.safe_kernel(function, block={"M": 8, "N": 128}, steps=steps, init={"o": 0})


@nested
def nested_copy(x: Float[In, "M N"], ends: Int[SmemIn, "4"], o: Float[Out, "M N"]):
    o[...] += x[...]


@nested
def nested_sum(x: Float[In, "M N"], ends: Int[SmemIn, "4"], o: Float[Out, "M"]):
    o[...] += x[...].sum(1)


def test_nested_ranges_run_each_block_once():
    x, (m, n) = numbers(27, 300), np.ogrid[:27, :300]
    for ends in itertools.product((0, 1), (0, 3, 4), (0, 1), (1, 3)):
        runs = (ends[0] <= m // 8) & (m // 8 < ends[1]) & (ends[2] * (m // 8) <= n // 128) & (n // 128 < ends[3])
        assert_close(nested_copy(x, ints(*ends)), np.where(runs, x, 0))
        assert_close(nested_sum(x, ints(*ends)), x.sum(1, where=runs), 1e-4)


@pytest.mark.parametrize("kernel", [nested_copy, nested_sum], ids=["copy", "sum"])
def test_the_tpu_pipeline_fetches_only_the_blocks_of_steps_that_run(kernel):
    assert fetches(kernel, numbers(40, 384), ints(1, 3, 1, 3))[0] == [(1, 1), (1, 2), (2, 2)]


def test_an_axis_inside_a_skipped_one_fetches_nothing():
    kernel = nested_sum.replace(steps={"M": lambda ends: (ends[0], ends[1])})
    assert fetches(kernel, numbers(40, 256), ints(2, 3, 0, 0))[0] == [(2, 0), (2, 1)]


# Bad input


@pytest.mark.parametrize("function", [lambda B: 3, lambda B: (0, 1, 2), lambda B: (0, B / 2), lambda B: (None, 2)])
def test_a_function_that_returns_no_range_is_refused(function):
    with refused(sp.ShapeError, "`(start, stop)`", at="lambda B"):
        partial_sum.replace(steps={"N": function})(numbers(2, 10), RANGES[:2])


@pytest.mark.parametrize(
    ("steps", "phrase"),
    [
        ({"K": reversed}, "`K`, which `block` does not tile"),
        ({"N": (0, 2)}, "is (0, 2)"),
        ({"N": lambda N: (0, N)}, "takes `N`"),
        ({"N": lambda x: (0, x[0])}, "takes `x`"),
        (reversed, "is a dict"),
    ],
)
def test_malformed_steps_are_refused(steps, phrase):
    with refused(sp.ShapeError, phrase, at="partial_sum.replace"):
        partial_sum.replace(steps=steps)


def test_a_range_cannot_depend_on_an_axis_inside_it():
    with refused(sp.ShapeError, "Put `N` earlier", at="lambda N"):
        nested_sum.replace(steps={"M": lambda N: (0, N)})(numbers(27, 300), ints(0, 0, 0, 0))


def test_an_empty_axis_has_no_steps():
    assert_everywhere(partial_sum, (numbers(2, 0), RANGES[:2]), np.ones(2))
    assert_close(page_sum(numbers(5, 7), ints().reshape(1, 0), ints(3)), np.zeros((1, 7)))
