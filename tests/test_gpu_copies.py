"""`sp.gpu`: copies for kernels that are written by hand."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import emulated_kernel, every_way, needs_compiler, normal, on_device, plgpu
from jax import lax
from jax.experimental import pallas as pl

from safepallas import _jax_gpu, gpu
from safepallas.errors import RefTypeError, ShapeError, TargetError

TILED = (plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128))


def by_hand(way, body, out, scratch, *args, grid=(1,), semantics="Warpgroup"):
    """Runs `body(interpret, *refs)`. The output starts as `out`."""
    params = plgpu.CompilerParams(lowering_semantics=getattr(plgpu.LoweringSemantics, semantics))
    options = {"interpret": _jax_gpu.InterpretGPUParams()} if way == "interpreter" else {}
    names = tuple("ijk"[: len(grid)])

    @jax.jit
    def call(out, *args):
        ref, kernel = jax.new_ref(out), emulated_kernel if way == "emulator" else plgpu.kernel
        run = lambda *refs: body(way == "interpreter", *refs)
        kernel(run, out_type=(), scratch_types=scratch, grid=grid, grid_names=names, compiler_params=params, **options)(
            *args, ref
        )
        return jax.freeze(ref)

    with on_device(way):
        return np.asarray(call(out, *args))


def relay(way, x, out, block, source, destination, grid=(1,), transforms=(), **options):
    """Copies `source(x)` to `destination(out)` through shared memory."""

    def body(interpret, x, out, smem, barrier):
        gpu.copy_gmem_to_smem(source(x), smem, barrier, transforms=transforms, interpret=interpret)
        plgpu.barrier_wait(barrier)
        plgpu.commit_smem()
        gpu.copy_smem_to_gmem(smem, destination(out), transforms=transforms, interpret=interpret)
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(block, x.dtype, transforms=transforms), plgpu.Barrier()]
    return by_hand(way, body, out, scratch, x, grid=grid, **options)


def tile(*block):
    return lambda ref: ref.at[tuple(pl.ds(lax.axis_index(name) * size, size) for name, size in zip("ijk", block))]


@every_way
@pytest.mark.parametrize(
    ("shape", "block", "transforms", "semantics"),
    [
        ((3, 1000), (1, 256), (), "Warpgroup"),  # a flat bulk store would run on into the next row
        ((2, 10, 64), (1, 8, 64), (), "Lane"),
        ((1001,), (256,), (), "Warpgroup"),  # the last bulk store would not be a multiple of 16 bytes
        ((37, 53), (16, 32), (), "Warpgroup"),  # TMA refuses the pitch
        ((40, 96), (16, 64), TILED, "Lane"),
        ((21, 70), (16, 64), TILED, "Warpgroup"),
    ],
)
def test_ragged_blocks_are_copied_exactly(way, shape, block, transforms, semantics):
    x, grid = normal(*shape), tuple(pl.cdiv(size, step) for size, step in zip(shape, block))
    got = relay(way, x, np.zeros_like(x), block, tile(*block), tile(*block), grid, transforms, semantics=semantics)
    np.testing.assert_array_equal(got, x)


@every_way
def test_a_stride_is_honoured(way):
    x, want = normal(8, 64), np.zeros((16, 64), np.float32)
    want[::2] = x
    np.testing.assert_array_equal(relay(way, x, np.zeros_like(want), (8, 64), lambda x: x, lambda o: o.at[::2]), want)


@every_way
def test_a_view_bounds_a_copy_and_the_overhang_is_zero(way):
    x, rows = normal(16, 64), lambda: pl.ds(lax.axis_index("i") + 2, 8)
    got = relay(way, x, np.ones((8, 64), np.float32), (8, 64), lambda x: x.at[0:8].at[rows()], lambda o: o)
    np.testing.assert_array_equal(got, np.concatenate([x[2:8], np.zeros((2, 64))]))


@every_way
def test_a_start_need_not_be_aligned_to_the_tiles_and_they_are_laid_out_as_mosaic_expects(way):
    x = normal(128, 96)

    def body(interpret, x, out, smem, barrier):
        window = x.at[pl.ds(lax.axis_index("i") + 3, 64), pl.ds(lax.axis_index("i") + 5, 64)]
        gpu.copy_gmem_to_smem(window, smem, barrier, transforms=TILED, interpret=interpret)
        plgpu.barrier_wait(barrier)
        out[...] = plgpu.load(smem, layout=plgpu.Layout.WGMMA, optimized=False)

    scratch = [plgpu.SMEM((64, 64), np.float32, transforms=TILED), plgpu.Barrier()]
    np.testing.assert_array_equal(by_hand(way, body, np.zeros((64, 64), np.float32), scratch, x), x[3:67, 5:69])


def traced(copy, block=(8, 64), dtype=np.float32):
    scratch = [plgpu.SMEM(block, dtype), plgpu.Barrier()]
    kernel = plgpu.kernel(copy, out_type=jax.ShapeDtypeStruct((8, 64), dtype), scratch_types=scratch)
    return partial(jax.eval_shape, kernel, jax.ShapeDtypeStruct((64, 8), dtype))


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x.reshape(8, 64), lambda x: x.T.bitcast(jnp.float32)])
def test_a_transform_that_is_not_indexing_is_refused_at_its_line(view):
    def body(x, out, smem, barrier):
        gpu.copy_gmem_to_smem(view(x), smem, barrier)

    with pytest.raises(
        RefTypeError, match=r"(?s)can only be indexed.*gpu.copy_gmem_to_smem\(view\(x\).*in shared memory"
    ):
        traced(body)()


def test_other_misuses_are_refused():
    with pytest.raises(ShapeError, match=r"float32\[64, 8\] in global memory, float32\[8, 64\] in shared"):
        traced(lambda x, out, smem, barrier: gpu.copy_gmem_to_smem(x, smem, barrier))()
    with pytest.raises(RefTypeError, match="one slot of it"):
        traced(lambda x, out, smem, barrier: gpu.copy_smem_to_gmem(smem.at[:, :64], out), (8, 128))()
    with pytest.raises(TargetError, match="an array or a traced size"):
        traced(lambda x, out, smem, barrier: gpu.copy_smem_to_gmem(smem, out.at[jnp.arange(8)]))()
    with pytest.raises(TargetError, match="cannot move bool"):
        traced(lambda x, out, smem, barrier: gpu.copy_smem_to_gmem(smem, out), dtype=bool)()


@needs_compiler
@pytest.mark.parametrize(("columns", "uses_tma"), [(96, True), (53, False)])
def test_tma_is_used_where_the_pitch_allows(columns, uses_tma):
    def body(x, out, smem, barrier):
        gpu.copy_gmem_to_smem(tile(16, 32)(x), smem, barrier)
        plgpu.barrier_wait(barrier)
        gpu.copy_smem_to_gmem(smem, tile(16, 32)(out))
        plgpu.wait_smem_to_gmem(0)

    x, scratch = jax.ShapeDtypeStruct((37, columns), np.float32), [plgpu.SMEM((16, 32), np.float32), plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=x, scratch_types=scratch, grid=(3, 2), grid_names=("i", "j"))
    assert ("cp.async.bulk.tensor" in gpu.compile_for_h100(kernel, x).ptx) == uses_tma


@needs_compiler
def test_the_example_in_the_docs_doubles_a_ragged_array():
    page, names = (Path(__file__).parents[1] / "docs" / "gpu.md").read_text(), {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    x, scratch = normal(37, 53), [plgpu.SMEM((16, 32), np.float32), plgpu.Barrier()]
    got = by_hand("emulator", lambda _, *refs: names["body"](*refs), np.zeros_like(x), scratch, x, grid=(3, 2))
    np.testing.assert_array_equal(got, 2 * x)
