"""What the TPU back end emits for whole kernels, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Float32, Int32, Shaped

import safepallas as sp
from safepallas import GmemIn, GmemInOut, In, InOut, Out, SmemIn, _jax
from safepallas.backends import tpu
from safepallas.backends.tpu import staging
from safepallas.plan import plan


def lower(function, *arrays, chip="TPU v5e"):
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=_jax.tpu_device(chip))):
        return jax.jit(function).trace(*arrays).lower(lowering_platforms=("tpu",))


def both(kernel, *arrays, **options):
    """Lowers a `pallas_call` for TPU, then runs it in JAX's TPU interpreter."""
    lower(sp.pallas_call(kernel, **options), *arrays)
    return sp.pallas_call(kernel, interpret=pltpu.InterpretParams(), **options)(*arrays)


def typed(kernel, *arrays):
    kernel.lower(*arrays, target="tpu")
    return kernel.on("tpu-interpret")(*arrays)


def emitted(kernel, *arrays):
    """The `pallas_call` that a typed kernel becomes, and the names of all primitives in and around it."""
    everything = list(equations(jax.make_jaxpr(kernel.on("tpu"))(*arrays)))
    [call] = (eqn for eqn in everything if eqn.primitive.name == "pallas_call")
    return call.params, [eqn.primitive.name for eqn in everything]


def ramp(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)) % 101).reshape(shape).astype(dtype)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def doubling(**block):
    @sp.safe_kernel(block=block)
    def double(x: Shaped[In, "M N"], y: Shaped[Out, "M N"]):
        y[...] = x[...] + x[...]

    return double


# Blocks


@pytest.mark.parametrize("block", [{"M": None, "N": 128}, {"M": 8, "N": None}, {"M": None, "N": None}])
def test_dropped_axes_are_made_legal(block):
    x = ramp(*((3, 200) if block["N"] else (11, 3)), dtype=jnp.bfloat16)
    np.testing.assert_array_equal(typed(doubling(**block), x), x + x)


@pytest.mark.parametrize("size", [2, 8, 384])
def test_one_dimensional_blocks_are_made_legal(size):
    @sp.safe_kernel(block={"M": size})
    def row_sum(x: Float[In, "M N"], y: Float[Out, "M"]):
        y[...] = x[...].sum(1)

    x = ramp(2 * size + 1, 5)
    np.testing.assert_array_equal(typed(row_sum, x), x.sum(1))


def test_a_head_is_a_block_of_the_flattened_heads():
    @sp.safe_kernel(block={"S": 8, "H": None})
    def by_head(x: Float[In, "S H D"], y: Float[Out, "S H D"]):
        y[...] = x[...] + sp.program_id("H")

    x = ramp(12, 3, 128)
    np.testing.assert_array_equal(typed(by_head, x), x + np.arange(3)[:, None])
    assert emitted(by_head, x)[0]["out_avals"][0].shape == (12, 384)


def test_a_vmapped_kernel_with_scalars_and_one_dimension():
    @sp.safe_kernel(block={"N": 128}, init={"total": 0})
    def scale(by: Float[SmemIn, ""], x: Float[InOut, "N"], total: Float[Out, ""]):
        total[...] += x[...].sum()
        x[...] = jnp.ones_like(x[...]) * by[...]

    by, x = ramp(3), ramp(3, 300)
    lower(jax.vmap(scale), by, x)
    filled, total = jax.vmap(scale.on("tpu-interpret"))(by, x)
    np.testing.assert_array_equal(filled, np.broadcast_to(by[:, None], x.shape))
    np.testing.assert_array_equal(total, x.sum(1))


def test_a_halo_is_three_pipelined_blocks_and_no_padding():
    @sp.safe_kernel(block={"N": 256}, window={"x": {"N": lambda N: sp.ds(N * 256 - 1, 258)}})
    def difference(x: Float[In, "M N"], y: Float[Out, "M N"]):
        wide = x.load(other=0)
        y[...] = wide[:, 2:] - wide[:, :-2]

    x = ramp(4, 700)
    padded = np.pad(x, ((0, 0), (1, 1)))
    np.testing.assert_array_equal(typed(difference, x), padded[:, 2:] - padded[:, :-2])
    params, names = emitted(difference, x)
    assert [block.block_aval.shape[1] for block in params["grid_mapping"].block_mappings] == [128, 256, 128, 256]
    assert not {"pad", "dma_start"} & set(names)


def test_a_ragged_alias_starts_as_its_input():
    @sp.safe_kernel(block={"M": 8, "K": 128})
    def accumulate(x: Float[In, "M K"], total: Float[InOut, "M 1"]):
        total[...] += x[...].sum(1, keepdims=True)

    x, start = ramp(11, 300), ramp(11, 1)
    np.testing.assert_array_equal(typed(accumulate, x, start), start + x.sum(1, keepdims=True))
    params, names = emitted(accumulate, x, start)
    assert params["input_output_aliases"] == ((1, 0),)
    assert params["compiler_params"].dimension_semantics == ("parallel", "arbitrary")
    assert "pad" not in names


@pytest.mark.parametrize(("shape", "block"), [((1, 128), {"M": 12}), ((20, 70), {"M": 8, "N": 100})])
def test_a_block_larger_than_its_array_is_made_legal(shape, block):
    @sp.safe_kernel(block=block, init={"total": 0})
    def kernel(x: Float[InOut, "M N"], total: Float[Out, "N"]):
        total[...] += x[...].sum(0)
        x[...] += 1

    more, total = typed(kernel, x := ramp(*shape))
    np.testing.assert_array_equal(more, x + 1)
    np.testing.assert_array_equal(total, x.sum(0))


def test_a_refusal_while_lowering_shows_none_of_our_frames():
    with pytest.raises(sp.TargetError) as caught:
        lower(doubling(M=30, N=100), shaped(500, 500))
    assert not [entry for entry in caught.traceback if str(entry.path).startswith(sp.__path__[0])]


def test_an_illegal_block_is_refused_with_one_that_works():
    with pytest.raises(sp.TargetError, match=r'(?s)tile `x` in blocks of \(30, 100\).*\(32, 128\).*"M": 32, "N": 128'):
        doubling(M=30, N=100).lower(shaped(500, 500), target="tpu")
    doubling(M=32, N=128).lower(shaped(500, 500), target="tpu")


# Global memory


@pytest.mark.parametrize("resident", [0, staging.RESIDENT_BYTES])
def test_atomics_on_global_memory_lose_no_update(resident, monkeypatch):
    monkeypatch.setattr(staging, "RESIDENT_BYTES", resident)

    @sp.safe_kernel(block={"N": 128})
    def histogram(x: Int32[In, "N"], counts: Int32[GmemInOut, "B"]):
        counts.at[x[...]].atomic_add(jnp.ones_like(x[...]))

    x, start = ramp(140, dtype=np.int32) * 20, ramp(2100, dtype=np.int32)
    np.testing.assert_array_equal(typed(histogram, x, start), start + np.bincount(x, minlength=2100))
    params, names = emitted(histogram, x, start)
    assert params["compiler_params"].dimension_semantics == ("arbitrary",)
    assert ("dma_start" in names) == (not resident)


def test_a_huge_output_is_filled_in_parts():
    def kernel(out):
        out[...] = jnp.full(out.shape, 7, out.dtype)

    options = {"out_specs": sp.BlockSpec(memory_space=sp.ANY)}
    lower(sp.pallas_call(kernel, shaped(100_001, 1000), **options))
    np.testing.assert_array_equal(both(kernel, out_shape=shaped(1001, 700), **options), np.full((1001, 700), 7))


def test_a_bad_index_is_reported_by_the_program_that_met_it():
    @sp.safe_kernel(block={"N": None})
    def lookup(rows: Int32[SmemIn, "N"], table: Float[GmemIn, "V D"], y: Float[Out, "N D"]):
        y[...] = table[rows[sp.program_id("N")]]

    table, run = ramp(9, 16), lookup.on("tpu-interpret")
    with pytest.raises(sp.OutOfBoundsError, match="77"):
        run(np.array([1, 77, 3], np.int32), table)
    np.testing.assert_array_equal(typed(lookup, np.array([1, 8, 3], np.int32), table), table[[1, 8, 3]])


# The rest of Pallas


def test_copies_stay_asynchronous_and_may_have_a_traced_size():
    def kernel(counts, x, y, semaphores):
        y[...] = jnp.zeros_like(y)
        rows = sp.ds(0, counts[1])
        copies = [
            pltpu.make_async_copy(x.at[counts[0]], y.at[0], semaphores.at[0]),
            pltpu.make_async_copy(x.at[1, rows], y.at[1, rows], semaphores.at[1]),
        ]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.wait()

    anywhere, semaphores = [sp.BlockSpec(memory_space=sp.ANY)], [pltpu.SemaphoreType.DMA((2,))]
    grid = pltpu.PrefetchScalarGridSpec(1, (1,), anywhere, scratch_shapes=semaphores)
    x = ramp(4, 16, 128)
    result = both(kernel, np.array([3, 8], np.int32), x, out_shape=shaped(2, 16, 128), grid_spec=grid)
    np.testing.assert_array_equal(result, [x[3], x[1] * (np.arange(16) < 8)[:, None]])


def test_a_strided_copy_scoped_memory_and_semaphores():
    def kernel(x, y, spare):
        def scoped(rows, scalars, copied, counted):
            copy = pltpu.make_async_copy(x.at[sp.ds(0, 8, 2)], rows, copied)
            copy.start()
            copy.wait()
            sp.semaphore_signal(counted, 2)
            sp.semaphore_wait(counted, 2)
            scalars[1] = rows[1, 1]
            rows[0, 0] = scalars[1]
            pltpu.sync_copy(rows, spare)
            pltpu.sync_copy(spare, y)

        memory = pltpu.VMEM((8, 128), np.float32), pltpu.SMEM((2,), np.float32)
        sp.run_scoped(scoped, *memory, pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR)

    x, anywhere = ramp(16, 128), sp.BlockSpec(memory_space=sp.ANY)
    expected = x[::2].copy()
    expected[0, 0] = x[2, 1]
    options = {"in_specs": [anywhere], "out_specs": anywhere, "scratch_shapes": [pltpu.HBM((8, 128), np.float32)]}
    np.testing.assert_array_equal(both(kernel, x, out_shape=expected, **options), expected)


def test_an_empty_traced_grid_reports_no_fault():
    def kernel(row, x, _, y):
        y[...] += x[row[0]]

    def call(steps, *arrays):
        options = {"grid_spec": pltpu.PrefetchScalarGridSpec(1, (steps,)), "input_output_aliases": {2: 0}}
        return sp.pallas_call(
            kernel, shaped(128), interpret=pltpu.InterpretParams(uninitialized_memory="zero"), **options
        )(*arrays)

    x = ramp(8, 128)
    for steps in (0, 2):
        np.testing.assert_array_equal(call(jnp.int32(steps), np.ones(1, np.int32), x, x[0]), x[0] + steps * x[1])


def test_tables_of_any_dtype_and_a_traced_grid(capfd):
    def kernel(flags, scale, seen, y):
        step = sp.program_id(0)
        seen[0] += flags[step].astype(jnp.int8)
        sp.debug_print("step {} of {}", step, flags[...])
        y[0, step] = seen[0] * scale[...]

    def call(interpret, steps, *tables):
        grid = pltpu.PrefetchScalarGridSpec(3, (steps,), [], sp.BlockSpec((1, 4), lambda *_: (0, 0)))
        return sp.pallas_call(kernel, shaped(1, 4, dtype=jnp.bfloat16), grid_spec=grid, interpret=interpret)(*tables)

    arrays = np.int32(4), np.array([True, False, True, True]), jnp.bfloat16(0.5), np.ones(1, np.int8)
    lower(lambda *arrays: call(False, *arrays), *arrays)
    np.testing.assert_array_equal(call(pltpu.InterpretParams(), *arrays), [[1, 1, 1.5, 2]])
    jax.effects_barrier()
    assert "step 2" in capfd.readouterr().out


def test_the_users_compiler_params_are_kept():
    def kernel(y):
        pltpu.prng_seed(1)
        y[...] = pltpu.prng_random_bits(y.shape)

    params = pltpu.CompilerParams(vmem_limit_bytes=12345678)
    text = lower(sp.pallas_call(kernel, shaped(128, dtype=np.int32), compiler_params=params)).as_text()
    assert "12345678" in text


def test_a_32_bit_kernel_works_in_x64_mode():
    @sp.safe_kernel(block={"M": 8})
    def best(x: Float32[In, "M N"], y: Int32[Out, "M 1"]):
        scores = x[...] * jnp.where(jnp.arange(x.shape[1]) % 2 == 0, 1.0, -1.0)
        y[...] = (scores.argmax(1, keepdims=True) + (scores > 50).sum(1, keepdims=True)).astype(jnp.int32)

    x = ramp(11, 40)
    scores = x * (-1.0) ** np.arange(40)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(typed(best, x)[:, 0], scores.argmax(1) + (scores > 50).sum(1))


# Limits


@pytest.mark.parametrize(("dtype", "remedy"), [(np.float16, "bfloat16"), (np.float64, "float32"), (np.int64, "int32")])
def test_a_dtype_that_the_chip_lacks_is_refused(dtype, remedy):
    with jax.enable_x64(True):
        with pytest.raises(sp.TargetError, match=rf"(?s)`x` is {np.dtype(dtype)}.*test_tpu_calls.py.*Use {remedy}"):
            doubling(M=8).lower(shaped(16, 128, dtype=dtype), target="tpu")
        doubling(M=8).lower(shaped(16, 128, dtype=jnp.dtype(remedy)), target="tpu")


def test_a_64_bit_value_is_not_narrowed_where_it_matters():
    @sp.safe_kernel(block={"M": 8})
    def high_half(x: Int32[In, "M N"], y: Int32[Out, "M N"]):
        y[...] = (x[...].astype(jnp.int64) ** 2 >> 32).astype(jnp.int32)

    with jax.enable_x64(True), pytest.raises(sp.TargetError, match=r"(?s)int64.*>> 32"):
        high_half.lower(shaped(8, 128, dtype=np.int32), target="tpu")


def test_vmem_is_budgeted_for_the_named_chip():
    kernel, x = doubling(M=2048), shaped(8192, 1024)
    with pytest.raises(sp.TargetError, match=r"(?s)needs 32 MiB of VMEM.*TPU v4 core has 16 MiB.*`x`: 16 MiB.*smaller"):
        lower(kernel, x, chip="TPU v4")
    assert emitted(kernel, x)[0]["compiler_params"].vmem_limit_bytes == 64 * 2**20
    assert emitted(doubling(M=256), x)[0]["compiler_params"].vmem_limit_bytes is None
    lower(doubling(M=256), x, chip="TPU v4")


def test_the_budget_counts_whole_tiles_and_both_buffers():
    kernel = doubling(M=8)
    [eqn] = jax.make_jaxpr(kernel)(shaped(20, 130)).eqns
    budget = tpu.budget(plan(eqn.params["program"], on_device=True).program, "TPU v4")
    assert [(use.buffer.name, use.bytes) for use in budget.vmem.uses] == [(name, 2 * 8 * 256 * 4) for name in "xy"]
    assert str(budget).startswith("TPU v4 VMEM: 32 KiB of 16 MiB\n  `x`: 16 KiB")


def test_smem_is_budgeted():
    @sp.safe_kernel(block={"M": 8})
    def shift(table: Float[SmemIn, "T"], x: Float[In, "M N"], y: Float[Out, "M N"]):
        y[...] = x[...] + table[0]

    with pytest.raises(sp.TargetError, match=r"(?s)needs 2 MiB of SMEM.*`table`: 2 MiB"):
        shift.lower(shaped(2**19), shaped(8, 128), target="tpu")


def test_an_unknown_chip_lists_the_known_ones():
    with pytest.raises(sp.TargetError, match=r"(?s)'TPU v99'.*`TPU v5e`"):
        lower(doubling(M=8), shaped(8, 128), chip="TPU v99")


# What raw Pallas does, so that we learn when a workaround can go


def test_the_raw_interpreter_crashes_on_a_ragged_alias():
    def kernel(x, y):
        y[...] = x[...]

    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    options = {"grid": (2,), "in_specs": [spec], "out_specs": spec, "input_output_aliases": {0: 0}}
    call = pl.pallas_call(kernel, shaped(11, 128), interpret=pltpu.InterpretParams(), **options)
    with pytest.raises(ValueError, match="16"):
        jax.jit(call).lower(shaped(11, 128))
