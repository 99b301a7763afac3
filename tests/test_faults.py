"""Each fault at the user's line, beside a repaired twin. `docs/errors.md` runs more of them."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TARGETS, assert_close, emitted, numbers, refused
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int
from kernels import matmul

import safepallas as sp
from safepallas import GmemIn, GmemOut, In, InOut, Out, Scratch, SmemIn

X = numbers(20, 128)


def make(body, **options):
    """A kernel on blocks of 8 rows, whose body is `body(x, o, s, n)`."""

    @sp.safe_kernel(block={"M": 8}, **options)
    def kernel(x: Float[In, "M N"], n: Int[SmemIn, ""], o: Float[Out, "M N"], s: Float[Scratch, "M N"]):
        body(x, o, s, n)

    return kernel


def index_past_the_end(x, o, s, n, row=8):
    o[...] = x[...] + 0 * x[row]


def index_from_the_program_id(x, o, s, n, step=4):
    s[...] = 0
    o[...] = x[...] + s[sp.program_id("M") * step]


def traced_negative_index(x, o, s, n, back=1):
    s[...] = 0
    o[...] = x[...] + s[sp.program_id("M") - back]


def folded_negative_index(x, o, s, n, back=1):
    s[...] = 0
    o[...] = x[...] + s[0 * n[...] - back]


def ref_compared(x, o, s, n, loaded=False):
    o[...] = x[...] * ((x[...] if loaded else x) != 0)


def ref_copied(x, o, s, n, by_hand=False):
    o[...] = 0
    o.store(x[...]) if by_hand else pltpu.sync_copy(x, o)


def window_at_a_float(x, o, s, n, start=0.5):
    o[...] = x[sp.ds(start, 8)]


def axis_that_jax_refuses(x, o, s, n, axis=2):
    o[...] = lax.rev(x[...], [axis])[:, ::-1]


def loop_one_too_far(x, o, s, n, stop=9):
    @sp.loop(0, stop)
    def _(i):
        o[i] = x[i]


def false_multiple(x, o, s, n, factor=4):
    s[...] = 0
    o[...] = x[...] + s[sp.multiple_of(sp.program_id("M") * 2, factor)]


def static_write_past_the_end(x, o, s, n, start=4):
    s[start : start + 8] = jnp.zeros((8, 128))
    o[...] = x[...]


def half_written(x, o, s, n, rows=4):
    o[:rows] = x[:rows]


def written_by_some_programs(x, o, s, n, skipped=1):
    @sp.when(sp.program_id("M") != skipped)
    def _():
        o[...] = x[...]


def half_initialised(x, o, s, n, rows=4):
    s[:rows] = 0
    o[...] = x[...] + s[...]


def unwritten_branch(x, o, s, n, rows=1):
    o[...], s[:rows] = x[...], 0
    sp.when(s[1, 0] > 0)(lambda: o.store(1))


def unwritten_index(x, o, s, n, rows=1):
    s[:rows] = 0
    o[...] = x[...] + 0 * x[s[1, 0].astype(int)]


def unwritten_times_zero(x, o, s, n, select=False):
    o[...] = x[...] + (jnp.where(x[...] > 0, s[...], 0) if select else s[...] * 0)


def absent_branch(x, o, s, n, row=7):
    o[...] = x[...]
    sp.when(x[row, 0] > 0)(lambda: o.store(1))


def absent_loop_condition(x, o, s, n, row=7):
    o[...] = x[...] + lax.while_loop(lambda v: v < x[row, 0], lambda v: v + 1, 0.0)


def store_to_a_value(x, o, s, n, loaded=True):
    target = o[...] if loaded else o
    target.store(x[...])


def ref_in_jnp(x, o, s, n, loaded=False):
    o[...] = -jnp.abs(x[...] if loaded else x)


def mask_of_ints(x, o, s, n, dtype=jnp.int32):
    o.store(x[...], mask=jnp.ones((8, 1), dtype))


def float_index(x, o, s, n, row=1.0):
    o[...] = x[...] + 0 * x[row]


def too_many_indices(x, o, s, n, index=(0, 0, 0)):
    o[...] = x[...] + 0 * x[index]


STATIC = [
    (index_past_the_end, sp.OutOfBoundsError, ["is 8, and `x` has 8"], "x[row]", -8),
    (index_from_the_program_id, sp.OutOfBoundsError, ["program M=2", "is 8, and `s` has 8"], "* step", 3),
    (traced_negative_index, sp.OutOfBoundsError, ["program M=0", "is -1", "does not wrap"], "- back", 0),
    (folded_negative_index, sp.OutOfBoundsError, ["is -1", "does not wrap"], "- back", 0),
    (ref_compared, sp.RefTypeError, ["`x` is a ref"], "!= 0", True),
    (ref_copied, sp.RefTypeError, ["`pltpu.sync_copy` does not take"], "sync_copy", True),
    (window_at_a_float, sp.RefTypeError, ["starts at", "one integer"], "sp.ds", 0),
    (axis_that_jax_refuses, sp.SafetyError, ["rev"], "lax.rev", 1),
    (loop_one_too_far, sp.OutOfBoundsError, ["is 8"], "o[i] = x[i]", 8),
    (false_multiple, sp.OutOfBoundsError, ["M=1", "2, which is not a multiple of 4"], "multiple_of", 2),
    (static_write_past_the_end, sp.OutOfBoundsError, ["lose 4 real rows of `s`", "rows 4:12"], "s[start", 0),
    (half_written, sp.CoverageError, ["M=0", "`o[4, 0]`", 'init={"o"'], "o[:rows]", 8),
    (written_by_some_programs, sp.CoverageError, ["M=1", "`o[8, 0]`"], "o[...] = x[...]", 3),
    (half_initialised, sp.UninitializedError, ["unwritten lanes of `s`", "`o[4, 0]`", 'init={"s"'], "+ s[...]", 8),
    (unwritten_branch, sp.UninitializedError, ["`s` decides a branch"], "sp.when(s[1, 0]", 2),
    (unwritten_index, sp.UninitializedError, ["`s` decides an index"], "x[s[1, 0]", 2),
    (unwritten_times_zero, sp.UninitializedError, ["`s`"], "s[...] * 0", True),
    (absent_branch, sp.PaddingError, ["absent lane of `x` decides a branch", "M=2"], "sp.when(x[row", 3),
    (absent_loop_condition, sp.PaddingError, ["absent lane of `x` decides a branch"], "while_loop", 3),
    (store_to_a_value, sp.RefTypeError, ["`target` is a value, loaded from `o`"], "target.store", False),
    (ref_in_jnp, sp.RefTypeError, ["[...]"], "jnp.abs", True),
    (mask_of_ints, sp.RefTypeError, ["must be bool"], "o.store", bool),
    (float_index, sp.RefTypeError, ["cannot be indexed by float"], "x[row]", 1),
    (too_many_indices, sp.ShapeError, ["3 indices, and has 2"], "x[index]", (0, 0)),
]
each_static = pytest.mark.parametrize(
    ("body", "error", "phrases", "line", "repair"), STATIC, ids=[row[0].__name__ for row in STATIC]
)


@each_static
def test_what_ids_and_shapes_decide_is_refused_while_tracing_for_every_target(body, error, phrases, line, repair):
    for target in ("cpu", "tpu", "gpu"):
        with refused(error, *phrases, at=line):
            make(body).lower(X, 0, target=target)


@each_static
def test_the_repaired_twin_is_right(body, error, phrases, line, repair):
    assert_close(make(lambda *refs: body(*refs, repair))(X, 0), X)


def test_a_proved_kernel_keeps_no_guard():
    names = emitted(make(lambda *refs: index_from_the_program_id(*refs, 3)), X, 0)
    assert not {"select_n", "max", "min", "cond"} & set(names)


def row_by_data(x, o, s, n):
    s[...] = 0
    o[...] = x[...] + s[n[...]]


def gather_by_data(x, o, s, n):
    s[...] = 0
    o[...] = x[...] + s[jnp.arange(8) * n[...]]


def window_by_data(x, o, s, n):
    s[sp.ds(n[...], 4)] = jnp.zeros((4, 128))
    o[...] = x[...]


def multiple_by_data(x, o, s, n):
    s[...] = 0
    o[...] = x[...] + s[sp.multiple_of(n[...], 2)]


def absent_by_data(x, o, s, n):
    o[...] = x[...] + 0 * x[n[...]]


def written_by_data(x, o, s, n):
    sp.when(n[...] > 0)(lambda: o.store(x[...]))


def initialised_by_data(x, o, s, n):
    sp.when(n[...] > 0)(lambda: s.store(0))
    o[...] = x[...] + s[...]


DYNAMIC = [
    (row_by_data, sp.OutOfBoundsError, "is 8, and `s` has 8", "s[n[...]]", 8, 7, TARGETS),
    (row_by_data, sp.OutOfBoundsError, "is -2147483648", "s[n[...]]", -(2**31), 0, TARGETS),
    (gather_by_data, sp.OutOfBoundsError, "is 14", "jnp.arange(8)", 2, 1, TARGETS),
    (window_by_data, sp.OutOfBoundsError, "lose 2 real rows", "sp.ds(n", 6, 4, TARGETS),
    (window_by_data, sp.OutOfBoundsError, "is 2147483647", "sp.ds(n", 2**31 - 1, 0, TARGETS),
    (multiple_by_data, sp.OutOfBoundsError, "3, which is not a multiple of 2", "multiple_of", 3, 4, TARGETS),
    (absent_by_data, sp.PaddingError, "program M=2", "x[n[...]]", 4, 3, TARGETS),
    (written_by_data, sp.CoverageError, "`o[0, 0]`", "o.store", 0, 1, ["cpu"]),
    (initialised_by_data, sp.UninitializedError, "lanes of `s`", "+ s[...]", 0, 1, ["cpu"]),
]


@pytest.mark.parametrize(
    ("body", "error", "phrase", "line", "bad", "good", "targets"), DYNAMIC, ids=[row[0].__name__ for row in DYNAMIC]
)
def test_what_data_decides_is_reported_as_it_runs_and_the_next_call_works(
    body, error, phrase, line, bad, good, targets
):
    x = jnp.asarray(X)
    for kernel in map(make(body).on, targets):
        with refused(error, phrase, at=line):
            kernel(x, bad)
        assert_close(kernel(x, good), X)
    jitted = jax.jit(make(body))
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jitted(x, bad).block_until_ready()
    assert all(text in str(caught.value) for text in (error.__name__, phrase, line))
    assert_close(jitted(x, good), X)
    assert (np.asarray(x) == X).all()
    assert "callback" not in make(body).lower(x, good, target="tpu").as_text()


def test_a_fault_leaves_an_in_place_argument_unchanged():
    @sp.safe_kernel(block={"M": 8})
    def clear(x: Float[InOut, "M N"], row: Int[SmemIn, ""]):
        x[0] = 0
        x[row[...]] = 0

    x = jnp.asarray(X)
    with refused(sp.OutOfBoundsError):
        clear(x, 9)
    assert (np.asarray(x) == X).all()


@sp.safe_kernel(block={"M": None})
def scatter_rows(x: Float[In, "M N"], to: Int[SmemIn, "M"], o: Float[GmemOut, "R N"], *, R: int):
    o[to[sp.program_id("M")]] = x[...]


@sp.safe_kernel(block={"M": None}, window={"o": {"R": lambda M, to: to[M]}})
def place_rows(x: Float[In, "M N"], to: Int[SmemIn, "M"], o: Float[Out, "R N"], *, R: int):
    o[...] = x[...]


@pytest.mark.parametrize(
    ("kernel", "race"), [(scatter_rows, "overlap in a write to `o`"), (place_rows, "revisited out of turn")]
)
def test_races_and_gaps_that_data_decides_are_found(kernel, race):
    assert_close(kernel(X[:3], np.array([2, 0, 1]), R=3), X[[1, 2, 0]])
    with refused(sp.RaceError, race, "M=2"):
        kernel(X[:3], np.array([1, 0, 1]), R=2)
    with refused(sp.CoverageError, "`o[2, 0]`"):
        kernel(X[:3], np.array([3, 0, 1]), R=4)


def test_steps_that_overwrite_each_other_unread_are_a_race():
    @sp.safe_kernel(block={"N": 4})
    def kernel(x: Float[sp.In, "N"], o: Float[sp.Out, ""]):
        o[...] = x[...].sum()

    assert kernel(np.ones(3, np.float32)) == 3
    with refused(sp.RaceError, "each step along `N` overwrites", "its 3 steps", 'init={"o": 0}', at="o[...] = x"):
        kernel(np.ones(9, np.float32))


def test_a_read_of_what_another_program_writes_is_a_race():
    @sp.safe_kernel(block={"M": None})
    def shift(x: Float[In, "M N"], y: Float[sp.GmemInOut, "M N"]):
        y[sp.program_id("M")] = y[jnp.maximum(sp.program_id("M") - 1, 0)] + x[...]

    with refused(sp.RaceError, "program M=0 and program M=1", "`y[0:1, 0:128]`", at="y[sp.program_id"):
        shift(X, 0 * X)
    assert_close(shift.replace(sequential=("M",))(X, 0 * X), X.cumsum(0), 1e-4)


def test_a_gap_between_global_windows_is_found_while_tracing():
    @sp.safe_kernel(block={"M": 8})
    def spread(x: Float[In, "M N"], o: Float[GmemOut, "M N"]):
        o[sp.ds(sp.program_id("M") * 8, 3)] = x[:3]

    with refused(sp.CoverageError, "`o[3:8, 0:128]`", at="o[sp.ds"):
        spread.lower(X, target="tpu")


def test_an_atomic_on_unwritten_memory_is_refused():
    @sp.safe_kernel(block={"M": 8})
    def total(x: Float[In, "M N"], o: Float[GmemOut, "N"]):
        o.atomic_add(x[...].sum(0))

    with refused(sp.UninitializedError, 'init={"o"', at="o.atomic_add"):
        total.lower(X, target="tpu")
    assert_close(total.replace(init={"o": 0})(X), X.sum(0), 1e-4)


@pytest.mark.parametrize("transform", [lambda x: x.T, lambda x: x.reshape(-1), lambda x: x.bitcast(jnp.int32)])
def test_a_global_ref_can_only_be_indexed(transform):
    @sp.safe_kernel(block={})
    def kernel(x: Float[GmemIn, "M N"], o: Float[Out, "M N"]):
        transform(x)

    with refused(sp.RefTypeError, "`x` is in global memory", at="lambda x: x."):
        kernel(X)


def test_the_higher_of_two_faults_is_raised():
    def body(x, o, s, n):
        o[:4] = s[:4] + x[9]

    with refused(sp.OutOfBoundsError):
        make(body)(X, 0)
    with refused(sp.CoverageError):
        make(body, unchecked={"bounds"})(X, 0)
    with refused(sp.UninitializedError):
        make(body, unchecked={"bounds", "coverage"})(X, 0)
    with refused(sp.SafetyError, "`speed`", "`coverage`"):
        make(body, unchecked={"speed"})


def test_an_unchecked_stray_write_still_touches_nothing_else():
    @sp.safe_kernel(block={}, unchecked={"bounds"})
    def clear(x: Float[InOut, "M N"], start: Int[SmemIn, ""]):
        x[sp.ds(start[...], 4)] = 0

    for target in TARGETS:
        assert_close(clear.on(target)(X, 18), X * (np.arange(20) < 18)[:, None])
        assert_close(clear.on(target)(X, 99), X)


def test_our_frames_stay_out_of_the_traceback():
    with pytest.raises(sp.OutOfBoundsError) as caught:
        make(index_past_the_end)(X, 0)
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]


def test_a_grid_of_two_million_programs_is_checked_and_a_larger_one_refused():
    square = lambda size: jax.ShapeDtypeStruct((size, size), jnp.float32)
    assert "tpu_custom_call" in matmul.lower(square(16300), square(16300), target="tpu").as_text()
    with refused(sp.ShapeError, "too large to check", "33,554,432"):
        matmul.lower(square(50000), square(50000), target="tpu")


def scattering(place, rows, **options):
    @sp.safe_kernel(block={"M": 8}, **options)
    def kernel(x: Float[In, "M N"], o: Float[GmemOut, f"{rows} N"]):
        place(x, o, sp.program_id("M"))

    return kernel


def test_absent_lanes_neither_cover_nor_race_in_global_memory():
    with refused(sp.CoverageError, "`o[20:24, 0:128]`"):
        scattering(lambda x, o, i: o.at[sp.ds(i * 8, 8)].store(x[...]), 24).lower(X, target="tpu")
    rolled = scattering(lambda x, o, i: o.at[sp.ds(jnp.where(i == 2, 0, i * 8 + 4), 8)].store(x[...]), 20)
    assert_close(rolled(X), np.roll(X, 4, 0))


@pytest.mark.parametrize(
    ("place", "options", "error"),
    [
        (lambda x, o, i: o.at[sp.index("M") % 10].store(x[...]), {"init": {"o": 0}}, sp.RaceError),
        (lambda x, o, i: o.at[sp.ds(i, 8, 2)].store(x[...]), {"init": {"o": 0}}, sp.RaceError),
        (lambda x, o, i: (o.at[0].atomic_add(x[0]), o.at[0].atomic_max(x[1])), {"init": {"o": 0}}, sp.RaceError),
        (lambda x, o, i: o.at[sp.index("M")[:4]].store(x[:4]), {}, sp.CoverageError),
        (lambda x, o, i: (w := o.at[sp.ds(i * 8, 8)]).store(w[...] + x[...]), {}, sp.UninitializedError),
    ],
)
def test_faults_in_global_memory_that_ids_decide_are_found_while_tracing(place, options, error):
    with refused(error, "`o`"):
        scattering(place, 20, **options).lower(X, target="tpu")


def test_a_scratch_or_a_reset_output_that_each_step_overwrites_is_refused():
    @sp.safe_kernel(block={"M": 8})
    def through_scratch(x: Float[In, "M N"], o: Float[Out, "N"], s: Float[Scratch, "N"]):
        s[...] = x[...].sum(0)
        sp.when(sp.is_last("M"))(lambda: o.store(s[...]))

    @sp.safe_kernel(block={"M": 8})
    def reset_each_step(x: Float[In, "M N"], o: Float[Out, "N"]):
        o[...] = 0
        o[...] += x[...].sum(0)

    @sp.safe_kernel(block={"M": 8}, init={"o": 0})
    def staged(x: Float[In, "M N"], o: Float[Out, "N"], s: Float[Scratch, "N"]):
        s[...] = x[...].sum(0)
        o[...] += s[...]

    with refused(sp.RaceError, "overwrites what the last one stored in `s`", at="s[...] ="):
        through_scratch(X)
    with refused(sp.RaceError, "overwrites what the last one stored in `o`", at="o[...] +="):
        reset_each_step(X)
    assert_close(staged(X), X.sum(0), 1e-4)


def test_a_running_sum_may_pass_over_unwritten_lanes_after_the_ones_that_count():
    def make_sum(reverse):
        @sp.safe_kernel(block={})
        def kernel(x: Float[In, "M N"], o: Float[Out, "M N"], s: Float[Scratch, "32 N"]):
            s[:20] = x[...]
            o[...] = lax.cumsum(s[...], 0, reverse)[:20]

        return kernel

    assert_close(make_sum(False)(X), X.cumsum(0), 1e-4)
    with refused(sp.UninitializedError, "`s`"):
        make_sum(True)(X)


def test_steps_that_store_where_their_data_says_do_not_overwrite():
    @sp.safe_kernel(block={"M": 8})
    def permute(x: Float[In, "M N"], to: Int[In, "M"], o: Float[Out, "20 N"]):
        o[to[...]] = x[...]

    assert_close(permute(X, np.arange(20)[::-1]), X[::-1])


def test_a_position_past_the_end_is_absent():
    @sp.safe_kernel(block={"M": 32})
    def last_position(x: Float[In, "M N"], o: Int[Out, ""]):
        o[...] = sp.index("M")[-1]

    kernel = last_position.replace(dtype={"o": jnp.int32})
    with refused(sp.PaddingError, "`sp.index`", at="o[...] ="):
        kernel(X)
    assert kernel.replace(block={"M": 20})(X) == 19


@pytest.mark.parametrize("gathers", [False, True])
def test_strided_and_gathered_writes_of_a_large_ragged_grid_are_checked_while_tracing(gathers):
    def interleave(second):
        @sp.safe_kernel(block={"N": 8})
        def kernel(x: Float[In, "N"], o: Float[GmemOut, "2*N"]):
            for offset in (0, second):
                start = sp.program_id("N") * 16 + offset
                o[2 * sp.index("N") + offset if gathers else sp.ds(start, 8, 2)] = x[...]

        return kernel

    x = numbers(8 * 2000 + 3)
    assert_close(interleave(1)(x), x.repeat(2))
    assert "Checks at run time: none" in str(interleave(1).explain(x))
    with refused(sp.CoverageError, "`o[1:2]`"):
        interleave(0).lower(x, target="tpu")
    with refused(sp.RaceError, "`o[16:17]`"):
        interleave(2).replace(unchecked={"bounds"}).lower(x, target="tpu")


@pytest.mark.parametrize("target", TARGETS)
def test_the_last_of_equal_indices_wins_a_store(target):
    @sp.safe_kernel(block={"I": 8}, sequential=("I",), init={"o": 0})
    def put(rows: Int[In, "I"], x: Float[In, "I N"], o: Float[GmemOut, "3 N"]):
        o[rows[...]] = x[...]

    rows, wanted = np.arange(20, dtype=np.int32) % 2, np.zeros((3, 128))
    wanted[rows] = X
    assert_close(put.on(target)(rows, X), wanted)


def reducing(body, **options):
    @sp.safe_kernel(block={"M": 8}, **options)
    def kernel(x: Float[In, "M N"], whole: Float[GmemIn, "M N"], o: Float[Out, "N"], s: Float[Scratch, "N"]):
        body(x, whole, o, s)

    return kernel


@pytest.mark.parametrize(
    "new",
    [
        lambda x, whole, s: (x[...].sum(0), jnp.arange(128) % 2 < 2),
        lambda x, whole, s: (whole[sp.ds(sp.program_id("M") * 8, 8)].sum(0), None),
        lambda x, whole, s: (s[...] + x[...].sum(0), None),
    ],
    ids=["under a fixed mask", "from global memory", "from a scratch that only init writes"],
)
def test_every_step_may_not_overwrite_the_last(new):
    def body(x, whole, o, s, adds=False):
        value, mask = new(x, whole, s)
        o.store(value + o[...] if adds else value, mask=mask)

    with refused(sp.RaceError, "each step along `M` overwrites", at="o.store"):
        reducing(body, init={"o": 0, "s": 0})(X, X)
    assert_close(reducing(lambda *refs: body(*refs, adds=True), init={"o": 0, "s": 0})(X, X), X.sum(0))


@pytest.mark.parametrize("from_data", [False, True])
def test_atomics_of_two_kinds_race_only_on_one_element(from_data):
    def make(place):
        @sp.safe_kernel(block={"M": 8}, init={"o": -9})
        def kernel(n: Int[SmemIn, ""], x: Float[In, "M N"], o: Float[GmemOut, "2"]):
            o.at[0].atomic_add(x[...].sum())
            o.at[n[...] if from_data else place].atomic_max(x[...].max())

        return kernel(place, X)

    assert_close(make(1), [X.sum() - 9, X.max()])
    with refused(sp.RaceError, "overlap in a write to `o`", at="atomic_"):
        make(0)


def test_a_key_is_refused_with_the_way_to_pass_it():
    with refused(sp.RefTypeError, "jax.random.key_data"):
        matmul(jax.random.key(0), X)
