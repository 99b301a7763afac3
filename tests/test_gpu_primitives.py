"""The inline primitives: their PTX, and that it does what their twins do. And the emulator that is used to tell."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import emulated_kernel, integers, needs_compiler, needs_gpu, on_device, plgpu
from jax import lax
from jax.experimental import pallas as pl

from safepallas import _jax_gpu
from safepallas.backends.gpu.primitives import Address, Operand, inline, twins

BF16, LANE = jnp.bfloat16, _jax_gpu.LANE_SEMANTICS
SWIZZLE = (plgpu.SwizzleTransform(128),)


def dealt(p, ref, registers, width=1, transforms=()):
    """Each thread has its own run of the ref: `registers` elements, in vectors of `width`."""
    offsets = np.arange(0, registers, width)
    return Address(ref, transforms, np.asarray(True), (p.thread(),), (registers,), offsets, width)


def fetch_and_put(width):
    def body(p, x, out):
        odd = (p.thread() & 1) == 1
        p.put(
            dealt(p, out, 16, width)._replace(guard=p.thread() < 120),
            p.fetch(dealt(p, x, 16, width)._replace(guard=odd), (16,), True),
        )

    return body


def lanewise(function):
    def body(p, x, out):
        p.put(dealt(p, out, 16), function(p, p.fetch(dealt(p, x, 16), (16,), True)))

    return body


def update(kind):
    def body(p, x, out):
        crowded = dealt(p, out, 2)._replace(terms=(p.thread() & 3,), guard=p.thread() > 9)
        p.update(crowded, p.fetch(dealt(p, x, 2), (2,), True), kind)

    return body


def through_shared_memory(p, x, out, smem):
    p.put(dealt(p, smem, 16, 8, SWIZZLE), p.fetch(dealt(p, x, 16, 8), (16,), True))
    p.barrier(False)
    p.put(dealt(p, out, 16), p.fetch(dealt(p, smem, 16, 2, SWIZZLE)._replace(terms=(127 - p.thread(),)), (16,), False))


def multiply(transposed):
    def body(p, x, out, smem):
        values = p.fetch(dealt(p, x, 16), (16,), True)
        for quarter in range(4):
            address = dealt(p, smem, 16, 8, SWIZZLE)
            p.put(address._replace(offsets=address.offsets + 2048 * quarter), values + np.asarray(quarter, BF16))
        p.barrier(True)
        pair = (Operand(smem.at[pl.ds(side, 1)], transposed[side]) for side in range(2))
        total = p.wgmma(p.spread(np.asarray(1, "f4"), (1, 8, 2, 2)), tuple(pair))
        p.put(dealt(p, out, 16), total[0, 2:6].reshape(16, 128).astype(BF16))

    return body


STRIPS = [plgpu.SMEM((2, 64, 64), BF16, transforms=SWIZZLE)]
CASES = {  # body, dtype, scratch, and what its PTX must have
    "16-byte vectors": (fetch_and_put(4), "f4", [], [r"@%p\d+ ld.global.nc.v4.b32", r"@%p\d+ st.global.v4.b32"]),
    "8-byte vectors": (fetch_and_put(4), BF16, [], [r"@%p\d+ ld.global.nc.v2.b32", r"@%p\d+ st.global.v2.b32"]),
    "pairs of bytes": (fetch_and_put(2), "i1", [], [r"@%p\d+ ld.global.nc.b16", r"@%p\d+ st.global.b16"]),
    "bytes": (fetch_and_put(1), "u1", [], [r"@%p\d+ ld.global.nc.b8", r"@%p\d+ st.global.b8"]),
    "thread": (lanewise(lambda p, x: x + p.spread(p.thread(), (16,))), "i4", [], [r"mov.u32 %r\d+, %tid.x"]),
    "numbers": (
        lanewise(lambda p, x: x + p.numbers(np.arange(16, dtype="i4") ** 3)),
        "i4",
        [],
        [r"add.s32\s.*, 3375;"],
    ),
    "shuffle": (lanewise(lambda p, x: p.shuffle(x, 8)), "f4", [], [r"shfl.sync.bfly.b32\s.*, 8, 31, -1;"]),
    "library": (lanewise(lambda p, x: p.library("__nv_floorf", lax.floor, x / 4)), "f4", [], [r"cvt.rmi.f32.f32"]),
    "float sum": (update("sum"), "f4", [], [r"@%p\d+ red.relaxed.gpu.global.add.f32"]),
    "float max": (update("max"), "f4", [], [r"max.NaN.f32", r"atom(\.relaxed)?\.gpu\.global\.cas\.b32"]),
    "unsigned min": (update("min"), "u4", [], [r"(atom|red)(\.relaxed)?\.gpu\.global\.min\.u32"]),
    "barrier": (through_shared_memory, BF16, STRIPS, [r"(?s)st.shared.v4.b32.*bar.sync.*ld.shared.b32"]),
    "wgmma": (
        multiply((False, True)),
        BF16,
        STRIPS,
        [r"(?s)fence.proxy.async.*bar.sync.*wgmma.fence.*m64n64k16.f32.bf16.*commit_group.*wait_group\S* 0"],
    ),
    "transposed wgmma": (multiply((True, False)), BF16, STRIPS, [r"wgmma.mma_async.*p, 1, 1, 1, 1;"]),
}


def built(name, primitives, kernel=plgpu.kernel, **options):
    body, dtype, scratch, _ = CASES[name]

    def call(x):
        out = jax.new_ref(jnp.full_like(x, 3))
        run = lambda *refs: body(primitives, *refs)
        kernel(run, out_type=(), scratch_types=scratch, compiler_params=LANE, **options)(x, out)
        return jax.freeze(out)

    return jax.jit(call), integers(-4, 5, 2048, dtype=dtype)


def by_twins(name):
    call, x = built(name, twins, interpret=_jax_gpu.InterpretGPUParams())
    with on_device("interpreter"):
        return np.asarray(call(x))


@needs_compiler
@pytest.mark.parametrize("name", CASES)
def test_a_primitive_has_the_right_ptx_and_agrees_with_its_twin_in_the_emulator(name):
    log = []
    call, x = built(name, inline, emulated_kernel, log=log)
    with on_device("emulator"):
        np.testing.assert_array_equal(call(x), by_twins(name))
    for pattern in CASES[name][-1]:
        assert re.search(pattern, log[0].ptx), pattern


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_a_primitive_agrees_with_its_twin_on_hardware(name):
    call, x = built(name, inline)
    with on_device("hardware"):
        np.testing.assert_array_equal(call(x), by_twins(name))


def test_every_primitive_has_a_twin():
    public = lambda module: {
        k for k, v in vars(module).items() if k[0] != "_" and getattr(v, "__module__", "") == module.__name__
    }
    assert public(inline) == public(twins)


# The emulator


@needs_compiler
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("swizzle", [32, 128])
def test_the_emulator_agrees_with_mosaics_own_matmul(swizzle, transposed):
    """Mosaic's TMA, descriptors and accumulator layout are tested on hardware, so this checks our reading of PTX."""

    def body(a, b, out, a_block, b_block, barrier):
        plgpu.copy_gmem_to_smem(a, a_block, barrier)
        plgpu.copy_gmem_to_smem(b, b_block, barrier)
        plgpu.barrier_wait(barrier)

        def product(total):
            plgpu.wgmma(total, *(block.T if transposed else block for block in (a_block, b_block)))
            return total[...]

        out[...] = pl.run_scoped(product, plgpu.ACC((128, 128), jnp.float32))

    block = plgpu.SMEM(
        (128, 128), BF16, transforms=(plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle))
    )
    out, scratch = jax.ShapeDtypeStruct((128, 128), "f4"), [block, block, plgpu.Barrier(num_arrivals=2)]
    a, b = (integers(-4, 5, 128, 128, dtype="f4", seed=seed) for seed in range(2))
    with on_device("emulator"):
        got = jax.jit(emulated_kernel(body, out_type=out, scratch_types=scratch, compiler_params=LANE))(
            a.astype(BF16), b.astype(BF16)
        )
    np.testing.assert_array_equal(got, a.T @ b.T if transposed else a @ b)


def shifted(by):
    def body(p, x, out):
        address = dealt(p, x, 16, 4)
        p.put(dealt(p, out, 16), p.fetch(address._replace(offsets=address.offsets + by), (16,), True))

    return body


class Careless:
    """The inline primitives, but with another barrier."""

    def __init__(self, barrier):
        vars(self).update(vars(inline), barrier=barrier)


@needs_compiler
@pytest.mark.parametrize(
    ("case", "primitives", "fault"),
    [
        ((shifted(1), "f4", []), inline, "misaligned"),
        ((shifted(4), "f4", []), inline, "out of bounds"),
        (CASES["barrier"][:3], Careless(lambda fence: None), "threads race"),
        (CASES["wgmma"][:3], Careless(lambda fence: inline.barrier(False)), "no fence"),
    ],
)
def test_the_emulator_finds_faults(case, primitives, fault, monkeypatch):
    monkeypatch.setitem(CASES, "faulty", (*case, []))
    call, x = built("faulty", primitives, emulated_kernel)
    with pytest.raises(Exception, match=fault), on_device("emulator"):
        call(x).block_until_ready()
