"""The CPU runtime's fast strategies: each is taken where it should be, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jaxtyping import Float, Int8, Int32
from kernels import CASES

import safepallas as sp
from safepallas import In, Out
from safepallas.backends.cpu import budgets, widening, windows
from safepallas.backends.cpu.gathering import with_gathers
from safepallas.targets import Target


def grid_after_widening(kernel, *arguments):
    program = Target("cpu").plan(kernel.prepared(arguments, {})[0].program).program
    return [axis.size for axis in widening.widen(program).axes]


@pytest.mark.parametrize(
    "name", ["axpy", "in_place", "exp_row_sum", "int_column_max", "softmax", "matmul", "matmul_bf16", "transpose"]
)
def test_a_pointwise_or_reducing_kernel_becomes_one_program(name):
    case = CASES[name]
    assert set(grid_after_widening(case.kernel, *case.arguments(case.sizes("ragged")))) == {1}


@pytest.mark.parametrize("name", ["row_argmax", "running_sum", "flash_attention", "moments", "total"])
def test_overlapping_chunks_and_strips_change_no_result(name, monkeypatch):
    monkeypatch.setattr(budgets, "IN_CACHE", 256)
    case = CASES[name]
    kernel = case.kernel.replace(block={axis: 8 for axis, size in case.kernel.options.block.items() if size})
    arguments = case.arguments(case.sizes("ragged") | {"N": 21, "S": 21})
    case.check(kernel(*arguments), arguments)


def test_positions_follow_their_chunk(monkeypatch):
    monkeypatch.setattr(budgets, "IN_CACHE", 256)

    @sp.safe_kernel(block={"M": 8, "N": 8}, sequential=("N",), init={"steps": 0})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"], steps: Int32[sp.Scratch, ""]):
        steps[...] += 1
        o[...] = x[...] + sp.index("M")[:, None] * steps[...]

    x = numbers(101, 21)
    assert grid_after_widening(kernel, x) == [4, 3]
    assert_close(kernel(x), x + np.arange(101)[:, None] * (np.arange(21) // 8 + 1))


def test_a_position_within_the_block_is_not_widened():
    @sp.safe_kernel(block={"M": 8})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = x[...] + jnp.arange(8)[:, None] + 100 * sp.program_id("M")

    x, rows = numbers(21, 3), np.arange(21)[:, None]
    assert_close(kernel(x), x + rows % 8 + rows // 8 * 100)


def test_a_merged_sum_still_counts_its_fill():
    @sp.safe_kernel(block={"N": 8}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] += x.load(other=1).sum()

    assert_close(kernel(x := numbers(21)), x.sum() + 3)


def test_a_stencil_is_widened_with_its_halo():
    @sp.safe_kernel(block={"M": 4, "N": 8}, window={"x": {"N": lambda N: sp.ds(N * 8 - 2, 11)}})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        v = x.load(other=3)
        o[...] = v[:, :8] * v[:, 3:] + x[:, 2:10] + sp.index("N")

    x = numbers(9, 29)
    wide = np.pad(x, [(0, 0), (2, 1)], constant_values=3)
    assert grid_after_widening(kernel, x) == [1, 1]
    assert_close(kernel(x), wide[:, :-3] * wide[:, 3:] + x + np.arange(29))


def test_a_sum_over_a_halo_is_not_merged():
    @sp.safe_kernel(block={"N": 8}, window={"x": {"N": lambda N: sp.ds(N * 8, 10)}}, init={"o": 0})
    def kernel(x: Float[In, "N"], y: Float[In, "N"], o: Float[Out, ""]):
        o[...] += (x.load(other=0)[2:] * y[...]).sum() + x[...].sum()

    x = numbers(21)
    assert_close(kernel(x, x), x[2:] @ x[:-2] + x.sum() + x[8:10].sum() + x[16:18].sum())


def test_steps_that_write_their_own_blocks_beside_a_sum_are_merged():
    @sp.safe_kernel(block={"M": 8}, init={"total": 0})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"], total: Float[Out, "N"]):
        o[...] = x[...] * 2
        total[...] += o[...].sum(0)

    x = numbers(21, 3)
    assert grid_after_widening(kernel, x) == [1]
    for got, wanted in zip(kernel(x), (2 * x, 2 * x.sum(0))):
        assert_close(got, wanted)


def test_steps_that_write_the_sum_so_far_stay_apart():
    @sp.safe_kernel(block={"M": 8}, init={"total": 0})
    def kernel(x: Float[In, "M"], o: Float[Out, "M"], total: Float[Out, ""]):
        o[...] = x[...] + total[...]
        total[...] += x[...].sum()

    x = numbers(21)
    assert_close(kernel(x)[0], x + np.repeat([0, x[:8].sum(), x[:16].sum()], 8)[:21])


@pytest.mark.parametrize("fill", [-np.inf, 0.5])
def test_a_block_wider_than_its_array_is_cropped_and_its_fill_counted(fill):
    def body(x, o):
        o[...] = jax.nn.softmax(jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 1) < 5, x[...], fill), axis=1)

    x, spec = numbers(6, 5), sp.BlockSpec((2, 8), lambda i: (i, 0))
    call = sp.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(3,), in_specs=[spec], out_specs=spec)
    assert "stablehlo.pad" not in jax.jit(call).lower(x).as_text()
    assert_close(call(x), np.exp(x) / (np.exp(x).sum(1, keepdims=True) + 3 * np.exp(fill)))


def test_a_last_step_can_use_what_the_step_computed():
    @sp.safe_kernel(block={"N": 8}, init={"top": -9})
    def kernel(x: Float[In, "N"], o: Float[Out, ""], top: Float[sp.Scratch, ""]):
        before = top[...]
        top[...] = lax.cond(x[0] > before, lambda: x[0], lambda: before / 2)

        @sp.when(sp.is_last("N"))
        def _():
            o[...] = top[...] + 10 * before + 100 * x[0]

    assert_close(kernel(np.repeat(np.float32([4, 1, 3]), 8)[:21]), 3 + 10 * 2 + 100 * 3)


@st.composite
def extents(draw):
    n, size = draw(st.integers(1, 5)), draw(st.integers(1, 6))
    return n, size, draw(st.integers(-size, n)), draw(st.booleans())


@settings(max_examples=20)
@given(st.lists(extents(), min_size=1, max_size=2))
def test_a_window_that_hangs_over_touches_only_the_lanes_inside(dims):
    shape, sizes, starts, traced = zip(*dims)
    x, value = numbers(*shape), -numbers(*sizes)

    @jax.jit
    def access(x, *given):
        chosen = (one if is_traced else known for one, known, is_traced in zip(given, starts, traced))
        place = [windows.Extent(start, size, margin=(size, size)) for start, size in zip(chosen, sizes)]
        return windows.read(x, place), windows.write(x, place, value)

    got, written = access(x, *map(np.int32, starts))
    wide = np.pad(x, [(size, size) for size in sizes], constant_values=np.nan)
    place = tuple(slice(start + size, start + 2 * size) for start, size in zip(starts, sizes))
    assert_close(np.where(np.isnan(wide[place]), 0, got), np.nan_to_num(wide[place]))
    wide[place] = value
    assert_close(written, wide[tuple(slice(size, -size) for size in sizes)])


@sp.safe_kernel(block={"M": 64, "N": 128}, init={"o": 0})
def squares(x: Int8[In, "M N"], o: Int32[Out, "M"]):
    o[...] += (x[...].astype(jnp.int32) ** 2).sum(1)


@sp.safe_kernel(block={"M": 8, "N": 128, "K": 128}, init={"o": np.inf})
def min_plus(a: Float[In, "M K"], b: Float[In, "K N"], o: Float[Out, "M N"]):
    o[...] = jnp.minimum(o[...], (a[...][:, :, None] + b[...]).min(1))


@pytest.mark.parametrize(
    ("kernel", "dtype", "shapes"),
    [
        (squares, np.int8, [(20_001, 9_999)]),
        (min_plus, np.float32, [(3001, 2999), (2999, 3003)]),
        (CASES["running_sum"].kernel, np.float32, [(9001, 9999)]),
        (CASES["causal_attention"].kernel, np.float32, [(4, 30_001, 64)] * 3),
        (CASES["matmul_bf16"].kernel, jnp.bfloat16, [(9001, 9999), (9999, 9003)]),
    ],
)
def test_memory_stays_within_three_times_the_arrays(kernel, dtype, shapes):
    memory = kernel.lower(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes), target="cpu").compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 2 * (memory.argument_size_in_bytes + memory.output_size_in_bytes) + 2**25


def test_a_list_of_rows_is_one_gather():
    @sp.safe_kernel(block={"M": 4}, window={"x": {"V": lambda M, ids: [ids[4 * M + i] for i in range(4)]}})
    def kernel(x: Float[In, "D V"], ids: Int32[sp.SmemIn, "M"], o: Float[Out, "D M"]):
        o[...] = x[...]

    x, ids = numbers(3, 9), np.int32([8, 0, 3, 3, 7, 1, 2, 5, 4, 0])
    program = with_gathers(Target("cpu").plan(kernel.prepared((x, ids), {})[0].program).program)
    assert [operand.buffer.name for operand in program.operands].count("x") == 1
    assert_close(kernel(x, ids), x[:, ids])
