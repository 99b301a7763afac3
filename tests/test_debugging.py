"""`debug_print` on the CPU runtime, and eager runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Float32, Int, Int32
from kernels import CASES

import safepallas as sp
from safepallas import GmemOut, In, Out, SmemIn


@sp.safe_kernel(block={"M": 2, "N": 3}, init={"o": 0})
def printing(x: Float[In, "M N"], o: Float[Out, "M"]):
    sp.debug_print("before {} {}", sp.program_id("M"), sp.program_id("N"))
    o[...] += x[...].sum(1)
    sp.debug_print("sum {}", x[...].sum())


@pytest.mark.parametrize("run", [printing, jax.jit(printing), printing.eagerly], ids=["bare", "jit", "eagerly"])
def test_debug_print_comes_out_in_program_order(run, capsys):
    x = np.arange(25, dtype=np.float32).reshape(5, 5)
    assert_close(run(x), x.sum(1))
    blocks = [(m, n, x[2 * m : 2 * m + 2, 3 * n : 3 * n + 3].sum()) for m in range(3) for n in range(2)]
    assert capsys.readouterr().out == "".join(f"before {m} {n}\nsum {total}\n" for m, n, total in blocks)


def test_an_eager_body_sees_plain_values_and_is_never_traced():
    seen = []

    @sp.safe_kernel(block={"N": 4}, init={"o": 0})
    def total(x: Float[In, "N"], o: Float[Out, ""]):
        seen.append((int(sp.program_id("N")), np.asarray(x[...]), float(x[...].mean()), int(x.valid_shape[0])))
        if x[...].max() > 0:
            o[...] += x[...].sum()

    assert total.eagerly(np.float32([-1, -2, -3, -4, 5, 7])) == 12
    np.testing.assert_equal(seen, [(0, [-1, -2, -3, -4], -2.5, 4), (1, [5, 7, np.nan, np.nan], 6, 2)])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_eager_run_matches_numpy(case):
    tiled = {axis: 4 for axis, size in case.kernel.options.block.items() if size}
    arguments = case.arguments(dict.fromkeys(case.sizes("even"), 6))
    case.check(case.kernel.replace(block=tiled).eagerly(*arguments), arguments)


def _carried(x):
    """The second step has fewer real lanes than the first."""
    return lax.fori_loop(0, 2, lambda i, acc: acc + 2 * x[sp.ds(3 * i, 4)], jnp.ones(4)).sum()


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        (lambda x: x[...].var(), np.var),
        (lambda x: jnp.sort(x[...])[0], np.min),
        (lambda x: jnp.sort(x[...], descending=True)[0], np.max),
        (lambda x: lax.top_k(x[...], 7)[0].sum(), np.sum),
        (lambda x: jnp.concatenate([x[...], jnp.flip(x[...])]).reshape(4, 4).T.sum(), lambda x: 2 * x.sum()),
        (lambda x: x.load(other=2).sum(), lambda x: x.sum() + 6),
        (lambda x: jnp.where(x.mask, x[...], 2).sum(), lambda x: x.sum() + 6),
        (lambda x: jnp.where(sp.index("N") > 0, x[...], 2).sum(), lambda x: x[1:].sum() + 2),
        (lambda x: jax.nn.logsumexp(jax.nn.relu(-x[...])), lambda x: np.log(np.exp(-x).sum())),
        (lambda x: x[sp.ds(sp.program_id("N") + 3, 6)].sum(), lambda x: x[3:].sum()),
        (lambda x: x[sp.index("N") // 2].sum(), lambda x: x[np.arange(5) // 2].sum()),
        (_carried, lambda x: 4 + 2 * (x.sum() + x[3])),
    ],
)
def test_an_eager_run_follows_the_padding_rules(body, reference):
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] = body(x)

    assert_close(kernel.eagerly(x := numbers(5)), reference(x))
    assert_close(kernel(x), reference(x))


def test_an_eager_run_follows_windows_lists_and_steps():
    @sp.safe_kernel(
        block={"J": 2},
        window={"x": {"R": lambda J, rows: [rows[2 * J], rows[2 * J + 1]]}},
        steps={"J": lambda first: (first, 9)},
        init={"o": 0},
    )
    def bag(first: Int[SmemIn, ""], rows: Int[SmemIn, "J"], x: Float[In, "R D"], o: Float[Out, "D"]):
        o[...] += x[...].sum(0)

    rows, x = np.int32([3, 1, 0, 3, 2]), numbers(4, 3)
    assert_close(bag.eagerly(1, rows, x), x[rows[2:]].sum(0))


def test_an_eager_run_follows_a_window_that_gathers_from_a_table():
    @sp.safe_kernel(block={"J": None}, window={"x": {"R": lambda J, rows: rows[J + jnp.arange(2)].sum()}})
    def take(rows: Int[SmemIn, "J+1"], x: Float[In, "R"], scale: Float[In, "J"], o: Float[Out, "J"]):
        o[...] = x[...] * scale[...]

    assert_close(take.eagerly(np.int32([1, 2, 0]), x := numbers(4), np.float32([1, 2])), [x[3], 2 * x[2]])


def test_an_eager_run_names_what_it_cannot_do():
    def body(x, o):
        sp.run_scoped(lambda spare: o.set(x[...]), pltpu.VMEM((8,), np.float32))

    with refused(sp.TargetError, "`run_scoped`", "debug_print", at="sp.run_scoped"):
        sp.pallas_call(body, jax.ShapeDtypeStruct((8,), np.float32)).eagerly(numbers(8))


def test_an_eager_atomic_counts_duplicates_and_skips_absent_indices():
    @sp.safe_kernel(block={"N": 4}, init={"counts": 0})
    def histogram(x: Int[In, "N"], counts: Int32[GmemOut, "3"]):
        counts.at[x[...]].atomic_add(1)

    assert_close(histogram.eagerly(np.int32([0, 2, 2, 2, 1, 0])), [2, 1, 3])


def test_an_eager_bitwise_atomic_takes_an_index_array():
    @sp.safe_kernel(block={"N": 4}, init={"flags": 0})
    def mark(x: Int[In, "N"], flags: Int32[GmemOut, "3"]):
        flags.at[x[...]].atomic_or(1 << sp.index("N"))

    assert_close(mark.eagerly(np.int32([0, 2, 2])), [1, 0, 6])


def test_a_pallas_call_runs_eagerly():
    seen = []

    def body(scale, x, o, acc):
        @sp.when(sp.program_id(0) == 0)
        def _():
            acc.set(jnp.zeros_like(acc))

        acc[...] += x[...].sum(0) * scale[0]
        seen.append((int(sp.program_id(0)), int(sp.num_programs(0)), float(acc[1])))
        sp.store(o.at[:], acc.get())

    specs = [sp.BlockSpec((2, 3), lambda i, _: (i, 0))], sp.BlockSpec((3,), lambda i, _: (0,))
    grid = pltpu.PrefetchScalarGridSpec(1, (jnp.int32(2),), *specs, [pltpu.VMEM((3,), np.float32)])
    call, x = sp.pallas_call(body, jax.ShapeDtypeStruct((3,), np.float32), grid_spec=grid), np.arange(9.0).reshape(3, 3)
    assert_close(call.eagerly(np.int32([2]), x), 2 * x.sum(0))
    assert seen == [(0, 2, 10), (1, 2, 24)]


def test_an_eager_run_stops_at_an_index_outside_its_ref():
    @sp.safe_kernel
    def pick(i: Int[SmemIn, ""], x: Float[In, "N"], o: Float32[Out, ""]):
        o[...] = x[i[...]]

    with refused(sp.OutOfBoundsError, "outside `x`", at="x[i[...]]"):
        pick.eagerly(5, numbers(5))


def test_an_eager_run_stops_at_an_absent_value_in_an_output():
    @sp.safe_kernel(block={"N": 4})
    def last(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = x[...][-1]

    with refused(sp.PaddingError, "`o`", "N=1"):
        last.eagerly(numbers(5))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, o: o.store(x[...][-1]),
        lambda x, o: o.store(x[sp.ds(sp.program_id("N") - 1, 4)]),
        lambda x, o: o.store(jnp.convolve(x[...], jnp.ones(2), "same")),
        lambda x, o: o.store(x.swap(0.0)),
    ],
    ids=["absent output", "negative start", "no rule", "store to an input"],
)
def test_an_eager_run_stops_with_the_ordinary_message(body):
    @sp.safe_kernel(block={"N": 4})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        body(x, o)

    with pytest.raises(sp.SafetyError) as ordinary:
        kernel(numbers(5))
    with refused(ordinary.type, str(ordinary.value)):
        kernel.eagerly(numbers(5))


def test_an_eager_loop_keeps_each_carry_where_its_step_is_absent():
    @sp.safe_kernel(block={})
    def kernel(x: Float[In, "5"], o: Float[Out, "2 4"]):
        step = lambda i, both: (both[0] + x[sp.ds(4 * i, 4)], both[1] - x[sp.ds(4 * i, 4)])
        o[...] = jnp.stack(lax.fori_loop(0, 2, step, (jnp.zeros(4),) * 2))

    assert_close(kernel.eagerly(np.float32([1, 2, 3, 4, 5])), [[6, 2, 3, 4], [-6, -2, -3, -4]])


def test_an_eager_run_refuses_a_scan_whose_rule_needs_to_see_ahead():
    @sp.safe_kernel(block={"N": 8})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = lax.associative_scan(jnp.add, x[...], reverse=True)

    with refused(sp.TargetError, "`associative_scan`", at="lax.associative_scan"):
        kernel.eagerly(numbers(5))


def test_an_eager_run_under_jit_says_how_to_get_values():
    run, x = jax.jit(CASES["row_sum"].kernel.eagerly), numbers(2, 3)
    with refused(sp.SafetyError, "jax.disable_jit()"):
        run(x)
    with jax.disable_jit():
        assert_close(run(x), x.sum(1))
