"""Mosaic GPU compiles some code that is wrong on hardware. None of it is emitted.

The emulator faults on, or gets the wrong answer from, each hazard. Where a test shows that, it pins JAX's behaviour.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import emulate, emulated_kernel, integers, needs_compiler, normal, plgpu
from jax import lax
from jaxtyping import Float, Float32, Int32

import safepallas as sp
from safepallas import GmemIn, GmemInOut, In, Out, SmemIn

pytestmark = needs_compiler


def raw(body, out, *args, scratch=(), grid=(1,)):
    names = tuple("ij"[: len(grid)])
    call = emulated_kernel(body, out_type=out, scratch_types=scratch, grid=grid, grid_names=names)
    return np.asarray(jax.jit(call)(*args))


def bulk_copies(compiled):
    """The kinds of TMA instruction, without their ranks."""
    return {
        re.sub(r"\.\dd|::\w+", "", kind)
        for kind in re.findall(r"cp\.async\.bulk\S*?global\b\S*?(?=\.mbarrier|\s)", compiled.ptx)
    }


def doubling(axes, **block):
    @sp.safe_kernel(block=block)
    def double(x: Float[In, axes], y: Float[Out, axes]):
        y[...] = 2 * x[...]

    return double


class Mapped:
    def __init__(self, kernel):
        self.on = lambda *target, **options: jax.vmap(kernel.on(*target, **options))


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (doubling("M N", M=1, N=256), (3, 1000)),
        (doubling("B M N", B=None, M=8), (2, 10, 64)),
        (Mapped(doubling("N", N=256)), (3, 1000)),
        (doubling("N", N=256), (1001,)),  # the last flat store would be of 932 bytes
    ],
)
def test_no_store_is_a_flat_bulk_copy(kernel, shape):
    got, compiled = emulate(kernel, x := normal(*shape))
    np.testing.assert_array_equal(got, 2 * x)
    assert not bulk_copies(compiled)


def test_raw_pallas_still_stores_a_ragged_block_over_the_next_row():
    def body(out, smem):
        smem[...] = jnp.full((1, 256), 1.0)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out.at[sp.ds(lax.axis_index("i"), 1), sp.ds(768 + lax.axis_index("i"), 256)])
        plgpu.wait_smem_to_gmem(0)

    got = raw(body, jax.ShapeDtypeStruct((3, 1000), "f4"), scratch=[plgpu.SMEM((1, 256), "f4")])
    assert (got[1, :24] == 1).all()


def test_a_contiguous_ragged_block_is_prefetched_by_a_tensor_copy():
    @sp.safe_kernel(block={"N": 1024}, init={"total": 0})
    def add_up(x: Float[In, "N"], total: Float[Out, ""]):
        total[...] += x[...].sum()

    got, compiled = emulate(add_up, x := integers(0, 9, 3001, dtype="f4"))
    assert got == x.sum()
    assert bulk_copies(compiled) == {"cp.async.bulk.tensor.shared.global"}


def test_a_strided_store_keeps_its_stride():
    @sp.safe_kernel
    def alternate(x: Float[In, "8 64"], y: Float[GmemInOut, "16 64"]):
        y[::2] = x[...]

    x, want = normal(8, 64), np.zeros((16, 64), "f4")
    got, compiled = emulate(alternate, x, want)
    want[::2] = x
    np.testing.assert_array_equal(got, want)
    assert not bulk_copies(compiled)


@pytest.mark.parametrize("start", [-5, 40, 2**30])
@pytest.mark.parametrize(
    "access",
    [lambda window, x: window[...] + x, lambda window, x: window.store(x), lambda window, x: window.atomic_add(x)],
    ids=["load", "store", "atomic"],
)
def test_a_traced_start_is_checked(access, start):
    @sp.safe_kernel
    def touch(start: Int32[SmemIn, ""], x: Float[In, "8"], y: Float[GmemInOut, "N"], seen: Float[Out, "8"]):
        loaded = access(y.at[sp.ds(start[...], 8)], x[...])
        seen[...] = x[...] if loaded is None else loaded

    with pytest.raises(sp.OutOfBoundsError):  # rather than the emulator's fault
        emulate(touch, start, normal(8), normal(40))


@pytest.mark.parametrize(
    ("offset", "instruction"), [(1, "ld.global.nc.b32"), (2, "ld.global.nc.v2.b32"), (4, "ld.global.nc.v4.b32")]
)
def test_a_vector_is_no_wider_than_its_alignment(offset, instruction):
    @sp.safe_kernel
    def shift(x: Float[GmemIn, "8 256"], y: Float[Out, "8 128"]):
        y[...] = x[:, offset : offset + 128]

    got, compiled = emulate(shift, x := normal(8, 256))
    np.testing.assert_array_equal(got, x[:, offset : offset + 128])
    assert set(re.findall(r"ld\.global\S+", compiled.ptx)) == {instruction}


def test_an_output_accumulates_while_its_inputs_rotate_through_slots():
    def body(x, out):
        out[...] = jnp.where(sp.program_id(1) == 0, 0, out[...]) + x[...]

    spec = lambda place: sp.BlockSpec((8, 128), place)
    call = sp.pallas_call(
        body,
        jax.ShapeDtypeStruct((24, 128), "f4"),
        grid=(3, 5),
        in_specs=[spec(lambda i, j: (i, j))],
        out_specs=spec(lambda i, j: (i, 0)),
    )
    got, compiled = emulate(call, x := integers(0, 9, 24, 640, dtype="f4"))
    np.testing.assert_array_equal(got, x.reshape(24, 5, 128).sum(1))
    assert bulk_copies(compiled) == {"cp.async.bulk.tensor.shared.global"}


def test_a_view_bounds_what_is_read_through_it():
    @sp.safe_kernel
    def window(start: Int32[SmemIn, ""], x: Float[GmemIn, "16 64"], y: Float[Out, "4 64"]):
        y[...] = x.at[0:4].at[sp.ds(start[...], 4)].load(other=0)

    got, _ = emulate(window, 3, x := normal(16, 64))
    np.testing.assert_array_equal(got, np.pad(x[3:4], [(0, 3), (0, 0)]))


def test_a_swizzled_block_may_start_on_any_row():
    @sp.safe_kernel(block={"M": 64}, window={"a": {"R": lambda M: sp.ds(M * 64 + 3, 64)}})
    def multiply(a: Float[In, "R K"], b: Float[In, "K N"], c: Float32[Out, "M N"], *, M):
        c[...] = jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)

    a, b = integers(-4, 5, 131, 64, dtype=jnp.bfloat16), integers(-4, 5, 64, 64, dtype=jnp.bfloat16)
    got, compiled = emulate(multiply, a, b, M=128)
    np.testing.assert_array_equal(got, a[3:].astype("f4") @ b.astype("f4"))
    assert bulk_copies(compiled) and "ld.global" not in compiled.ptx


def test_a_grid_is_launched_along_x_alone():
    compiled = sp.gpu.compile_for_h100(doubling("M N", M=1, N=8).on("gpu"), jax.ShapeDtypeStruct((70000, 16), "f4"))
    assert "i32 140000, i32 1, i32 1," in compiled.launcher


def test_offsets_past_2_to_the_31_are_computed_in_64_bits():
    @sp.safe_kernel
    def far(row: Int32[SmemIn, ""], x: Float[GmemIn, "M N"], y: Float[Out, "8"]):
        y[...] = x[row[...], :8]

    ptx = sp.gpu.compile_for_h100(far.on("gpu"), 0, jax.ShapeDtypeStruct((70001, 40001), jnp.bfloat16)).ptx
    assert re.search(r"(mul|mad)\.(wide\.[su]32|lo\.s64)\s.*, 80002\b", ptx)
