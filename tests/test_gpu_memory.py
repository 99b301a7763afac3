"""Accesses, grids and pipelines on the GPU, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import assert_same, best_ways, emulate, integers, needs_compiler, normal, run
from helpers import ATOMICS
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Float32, Int32, Shaped

import safepallas as sp
from safepallas import GmemIn, GmemInOut, In, InOut, Out, Scratch, SmemIn

BF16 = jnp.bfloat16


@best_ways
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((19, 136), "float32"), ((19, 134), "float32"), ((19, 144), "int8"), ((19, 133), "int8"), ((9, 136), BF16)],
)
def test_rows_of_any_pitch_are_copied(way, shape, dtype):
    @sp.safe_kernel(block={"M": 8, "N": 64})
    def copy(x: Shaped[In, "M N"], y: Shaped[Out, "M N"]):
        y[...] = x[...]

    x = integers(-99, 99, *shape, dtype=dtype)
    np.testing.assert_array_equal(run(way, copy, x), x)


@best_ways
def test_a_value_keeps_what_its_buffer_held_when_it_was_loaded(way):
    def body(x, shifted, turned, total, scratch):
        scratch[...] = x[...]
        before = scratch[...]
        scratch[1:] = scratch[:-1]
        shifted[...] = scratch[...] + before
        turned[...] = x[...]
        turned[...] = turned[...].T

        @sp.loop(0, 3)
        def _(i):
            scratch[...] = scratch[...] * 2 + before

        total[...] = scratch[...]

    x = integers(0, 99, 70, 70, dtype="f4")
    moved = np.concatenate([x[:1], x[:-1]])
    got = run(way, sp.pallas_call(body, [x] * 3, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)]), x)
    np.testing.assert_array_equal(got, [moved + x, x.T, 8 * moved + 7 * x])


@best_ways
def test_control_flow_carries_scalars_and_arrays(way):
    def body(x, out, count):
        halve = lambda state: (state[0] + 1, state[1] / 2)
        steps, small = lax.while_loop(lambda state: state[1].max() > 1, halve, (0, x[...]))
        out[...] = lax.switch(steps % 3, [jnp.negative, jnp.square, lambda v: v[::-1]], small)
        count[0] = steps

    x = np.arange(30, dtype="f4").reshape(10, 3)
    out, count = run(way, sp.pallas_call(body, [x, jax.ShapeDtypeStruct((1,), np.int32)]), x)
    assert count == 5
    np.testing.assert_array_equal(out, x[::-1] / 32)


@best_ways
def test_strided_masked_and_gathered_accesses(way):
    @sp.safe_kernel(block={"M": 8})
    def mix(x: Float[In, "M 12"], order: Int32[In, "5"], y: Float[InOut, "M 12"]):
        y.at[:, 1::3].store(x[:, ::3], mask=x[:, ::3] > 0)
        y[:, order[...]] = x[:, order[...] + 1] + jnp.arange(5.0)

    x, order, y = normal(19, 12), np.array([6, 0, 6, 9, 0], np.int32), normal(19, 12, seed=1)
    want = y.copy()
    want[:, 1::3] = np.where(x[:, ::3] > 0, x[:, ::3], y[:, 1::3])
    want[:, order] = x[:, order + 1] + np.arange(5, dtype="f4")  # the last of equal indices wins
    np.testing.assert_array_equal(run(way, mix, x, order, y), want)


@best_ways
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("add", "float32"),
        ("add", BF16),
        ("add", "float16"),
        ("min", BF16),
        ("max", "int16"),
        ("add", "int8"),
        ("max", "float32"),
        ("min", "uint32"),
        ("max", "int32"),
    ]
    + [(kind, "int32") for kind in ("and", "or", "xor")],
)
def test_atomics_count_every_duplicate_and_skip_masked_and_absent_lanes(way, kind, dtype):
    @sp.safe_kernel(block={"N": 16})
    def scatter(rows: Int32[In, "N"], x: Shaped[In, "N 4"], table: Shaped[GmemInOut, "R 4"]):
        getattr(table.at[rows[...]], f"atomic_{kind}")(x[...], mask=(rows[...] != 2)[:, None])

    rows, x, table = integers(0, 5, 37), integers(-7, 7, 37, 4, dtype=dtype), integers(-7, 7, 6, 4, dtype=dtype)
    want = table.copy()
    ATOMICS[kind].at(want, rows[rows != 2], x[rows != 2])
    np.testing.assert_array_equal(run(way, scatter, rows, x, table), want)


@best_ways
def test_a_window_of_global_memory_may_start_anywhere_and_hang_over(way):
    @sp.safe_kernel(block={"B": None})
    def windows(starts: Int32[SmemIn, "B"], x: Float[GmemIn, "N"], y: Float[Out, "B 16"]):
        y[...] = x.at[sp.ds(starts[sp.program_id("B")], 16)].load(other=-1)

    starts, x = np.array([1, 30, 16, 39], np.int32), normal(40)
    padded = np.pad(x, (0, 16), constant_values=-1)
    np.testing.assert_array_equal(run(way, windows, starts, x), [padded[start : start + 16] for start in starts])


@pytest.mark.parametrize("way", ["interpreter", pytest.param("emulator", marks=needs_compiler)])
def test_a_bad_index_is_reported_and_touches_nothing(way):
    @sp.safe_kernel(block={"N": 16})
    def lookup(rows: Int32[In, "N"], table: Float[GmemIn, "R D"], y: Float[Out, "N D"]):
        y[...] = table[rows[...]]

    rows = integers(0, 5, 37)
    rows[20] = 2**30
    with pytest.raises(sp.OutOfBoundsError, match=r"(?s)table\[rows.*N=1.*1,?073,?741,?824"):
        run(way, lookup, rows, normal(5, 8))


@best_ways
def test_an_output_keeps_what_was_stored_in_its_overhang(way):
    def body(x, out):
        out[...] = jnp.arange(8.0) + x[0]
        out[...] = out[...][::-1]

    call = sp.pallas_call(body, jax.ShapeDtypeStruct((11,), "f4"), grid=2, out_specs=sp.BlockSpec((8,), lambda i: i))
    np.testing.assert_array_equal(run(way, call, np.ones(1, "f4")), np.tile(np.arange(8.0, 0, -1), 2)[:11])


@best_ways
def test_a_grid_size_may_be_traced(way):
    def body(x, out):
        out[...] = x[...] + sp.num_programs(1)

    spec = sp.BlockSpec((2, 4), lambda i, j: (i, j))

    class Kernel:
        def on(self, *target, **options):
            call = lambda n: sp.pallas_call(
                body, x, grid=(3, n), in_specs=[spec], out_specs=spec, input_output_aliases={0: 0}
            )
            return jax.jit(lambda n: call(n).on(*target, **options)(x))

    x = integers(0, 9, 6, 16, dtype="f4")
    np.testing.assert_array_equal(run(way, Kernel(), 3), x + 3 * (np.arange(16) < 12))


@best_ways
def test_tpu_copies_and_semaphores_run_as_plain_copies(way):
    def body(x, out, stage, semaphore):
        rows = sp.ds(sp.program_id(0) * 8, 8)
        copy = pltpu.make_async_copy(x.at[rows], stage, semaphore)
        copy.start()
        copy.wait()
        stage[...] += 1
        pltpu.sync_copy(stage, out.at[rows])

    x, anywhere = normal(24, 20), sp.BlockSpec(memory_space=sp.ANY)
    scratch = [pltpu.VMEM((8, 20), x.dtype), pltpu.SemaphoreType.DMA]
    call = sp.pallas_call(body, x, grid=3, in_specs=[anywhere], out_specs=anywhere, scratch_shapes=scratch)
    np.testing.assert_array_equal(run(way, call, x), x + 1)


@needs_compiler
@pytest.mark.parametrize("dtype", ["float32", BF16, "int8", "bool"])
def test_printing_compiles(dtype):
    def body(x, out):
        sp.debug_print("{} and {}", x[0], x[1])
        out[...] = x[...]

    x = np.ones(2, dtype)
    assert "vprintf" in sp.gpu.compile_for_h100(sp.pallas_call(body, x).on("gpu"), x).ptx


def test_printing_shows_scalars_and_each_lane_of_an_array(capsys):
    def body(x, out):
        sp.debug_print("first {}", x[0])
        sp.debug_print("lane {}", x[...])
        out[...] = x[...]

    x = np.array([4, 5], np.int32)
    run("interpreter", sp.pallas_call(body, x), x)
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == ["first 4", "lane 4", "lane 5"]


# Pipelines


def matmul(m, n, k, transposed=""):
    a_axes, b_axes = "K M" if "a" in transposed else "M K", "N K" if "b" in transposed else "K N"

    @sp.safe_kernel(block={"M": m, "N": n, "K": k}, init={"c": 0})
    def matmul(a: Float[In, a_axes], b: Float[In, b_axes], c: Float32[Out, "M N"]):
        x, y = a[...].T if "a" in transposed else a[...], b[...].T if "b" in transposed else b[...]
        c[...] += jnp.dot(x, y, preferred_element_type=jnp.float32)

    return matmul


def operands(m, k, n, transposed="", dtype=BF16):
    a, b = integers(-4, 5, m, k, dtype=dtype), integers(-4, 5, k, n, dtype=dtype, seed=1)
    return (
        a.T.copy() if "a" in transposed else a,
        b.T.copy() if "b" in transposed else b,
        a.astype("f4") @ b.astype("f4"),
    )


@best_ways
@pytest.mark.parametrize(
    ("block", "shape", "transposed"),
    [
        ((128, 128, 64), (131, 328, 136), ""),  # more steps than slots
        ((64, 64, 32), (72, 72, 70), "ab"),
        ((64, 40, 16), (70, 40, 50), "b"),
        ((64, 128, 128), (70, 135, 136), ""),  # TMA cannot bring `a`
        ((256, 256, 64), (260, 72, 264), ""),  # too large for registers, or for shared memory
        ((128, 256, 64), (130, 72, 264), "b"),
    ],
)
def test_a_matmul_is_exact_in_every_arrangement(way, block, shape, transposed):
    *inputs, want = operands(*shape, transposed)
    np.testing.assert_array_equal(run(way, matmul(*block, transposed), *inputs), want)


@needs_compiler
def test_a_ragged_matmul_goes_from_tma_to_the_tensor_cores_untouched():
    *inputs, _ = operands(131, 328, 136)
    ptx = sp.gpu.compile_for_h100(matmul(128, 128, 64).on("gpu"), *inputs).ptx
    assert "cp.async.bulk.tensor" in ptx and "wgmma.mma_async" in ptx
    assert "ld.shared" not in ptx and "st.shared" not in ptx and "ld.global" not in ptx


def summing_pages():
    @sp.safe_kernel(
        block={"B": None, "J": None},
        window={"pool": {"P": lambda B, J, pages: pages[B, J]}},
        steps={"J": lambda B, counts: (0, counts[B])},
        init={"total": 0},
    )
    def total_of(
        pages: Int32[SmemIn, "B J"], counts: Int32[SmemIn, "B"], pool: Float[In, "P 8 D"], total: Float[Out, "B 8 D"]
    ):
        total[...] += pool[...]

    pages = np.array([[3, 3, 1, 0, 0, 2, 4], [2, 99, 99, 99, 99, 99, 99], [-1] * 7], np.int32)
    counts, pool = np.array([7, 1, 0], np.int32), normal(5, 8, 100)
    return total_of, (pages, counts, pool), np.array([pool[row[:count]].sum(0) for row, count in zip(pages, counts)])


@best_ways
def test_blocks_that_a_table_places_are_prefetched(way):
    kernel, inputs, want = summing_pages()
    assert_same(run(way, kernel, *inputs), want)


@needs_compiler
def test_skipped_and_repeated_blocks_are_not_fetched(monkeypatch):
    from gpu_emulator.memory import Memory

    fetched, copy = [], Memory.copy
    monkeypatch.setattr(Memory, "copy", lambda self, *args: (fetched.append(args[2][0]), copy(self, *args)))
    kernel, inputs, _ = summing_pages()
    emulate(kernel, *inputs)
    assert (
        fetched[:6] == [3, 1, 0, 2, 4, 2] and len(fetched) <= 7
    )  # with no steps to run, it still fetches a first block


@best_ways
def test_scores_stay_in_registers_between_two_products(way):
    @sp.safe_kernel(block={"Q": 64, "S": 64}, init={"top": -np.inf, "total": 0, "mixed": 0})
    def attention(
        q: Float[In, "Q D"],
        k: Float[In, "S D"],
        v: Float[In, "S D"],
        out: Float32[Out, "Q D"],
        top: Float32[Scratch, "Q"],
        total: Float32[Scratch, "Q"],
        mixed: Float32[Scratch, "Q D"],
    ):
        scores = jnp.dot(q[...], k[...].T, preferred_element_type=jnp.float32) / 8
        new = jnp.maximum(top[...], scores.max(1))
        weights, fade = jnp.exp(scores - new[:, None]), jnp.exp(top[...] - new)
        top[...], total[...] = new, fade * total[...] + weights.sum(1)
        mixed[...] = fade[:, None] * mixed[...] + jnp.dot(
            weights.astype(BF16), v[...], preferred_element_type=jnp.float32
        )

        @sp.when(sp.is_last("S"))
        def _():
            out[...] = mixed[...] / total[...][:, None]

    q, k, v = normal(70, 64, dtype=BF16), normal(150, 64, dtype=BF16), normal(150, 64, dtype=BF16, seed=1)
    weights = np.exp(q.astype("f4") @ k.astype("f4").T / 8)
    assert_same(run(way, attention, q, k, v), weights / weights.sum(1, keepdims=True) @ v.astype("f4"), 5e-3)


@best_ways
def test_values_that_do_not_fit_on_chip_go_through_global_memory(way):
    @sp.safe_kernel(block={"B": None})
    def mirror(x: Float[In, "B M N"], y: Float[InOut, "B M N"]):
        y[...] = y[...][::-1] + x[...]

    x, y = normal(2, 250, 240), normal(2, 250, 240, seed=1)
    np.testing.assert_array_equal(run(way, mirror, x, y), y[:, ::-1] + x)


@best_ways
@pytest.mark.parametrize(("precision", "least", "most"), [(None, 0, 2e-6), ("tensorfloat32", 1e-5, 1e-3)])
def test_a_float32_product_is_rounded_to_tf32_only_on_request(way, precision, least, most):
    def body(a, b, c):
        c[...] = jnp.dot(a[...], b[...], precision=precision)

    a, b = normal(64, 64), normal(64, 64, seed=1)
    exact = a.astype("f8") @ b
    assert least <= np.linalg.norm(run(way, sp.pallas_call(body, a), a, b) - exact) / np.linalg.norm(exact) < most
