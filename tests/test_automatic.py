"""A kernel with no `block` is tiled to fit each target, and means what it means on whole arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax import lax
from jaxtyping import BFloat16, Float, Float32, Int, Int32
from kernels import CASES, np_softmax

import safepallas as sp
from safepallas import GmemInOut, In, Out, Scratch, SmemIn, automatic

DEVICES = ("tpu", "gpu")
every_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture
def little_memory(monkeypatch):
    """Small arrays are then tiled as large ones are, which keeps the interpreters quick."""
    monkeypatch.setattr(automatic, "_TPU_GOAL", 0)
    monkeypatch.setattr(automatic, "_GPU_GOAL", 0)


def big(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def of(function):
    @sp.safe_kernel
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = function(x)

    return kernel


ROWS, COLUMNS = np.ogrid[:19, :150]
BODIES = {
    "pointwise": (lambda x: jnp.tanh(x[...]), np.tanh, "MN"),
    "softmax": (lambda x: jax.nn.softmax(x[...], 1), np_softmax, "M"),
    "column mean": (lambda x: x[...] - x[...].mean(0), lambda x: x - x.mean(0), "N"),
    "total": (lambda x: x[...] / x[...].sum(), lambda x: x / x.sum(), ""),
    "flip": (lambda x: x[...][::-1], lambda x: x[::-1], "N"),
    "first row": (lambda x: x[...] + x[0], lambda x: x + x[0], "N"),
    "cumsum": (lambda x: x[...].cumsum(1), lambda x: x.cumsum(1), "M"),
    "shape": (lambda x: x[...] * x.shape[0] + x.valid_shape[1], lambda x: x * 19 + 150, "MN"),
    "arange": (lambda x: x[...] + jnp.arange(x.shape[1], dtype=x.dtype), lambda x: x + COLUMNS, "MN"),
    "index": (lambda x: x[...] * sp.index("M")[:, None] + sp.program_id("M"), lambda x: x * ROWS, "MN"),
    "triangle": (lambda x: jnp.tril(x[...]), np.tril, "MN"),
    "captured": (lambda x: x[...] + np.float32(COLUMNS[0] % 7), lambda x: x + COLUMNS % 7, "MN"),
    "fill": (lambda x: jnp.where(x.mask, x.load(other=1), 2), lambda x: x, "MN"),
    "loop": (lambda x: lax.fori_loop(0, 3, lambda i, y: y * 2 + x[...], x[...]), lambda x: 15 * x, "MN"),
    "branch": (lambda x: lax.cond(x[...].max() < 0, lambda: x[...], lambda: -x[...]), lambda x: x, ""),
}


@every_device
@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize(("body", "reference", "tiled"), BODIES.values(), ids=BODIES)
def test_tiles_only_where_no_result_can_change(body, reference, tiled, device):
    kernel, x = of(body), numbers(19, 150)
    assert "".join(kernel.explain(x, target=device).grid) == tiled
    assert_close(kernel.on(f"{device}-interpret")(x), reference(x), 1e-4)


@pytest.mark.usefixtures("little_memory")
def test_an_index_in_the_overhang_is_no_fault():
    @sp.safe_kernel
    def lookup(i: Int[In, "N"], table: Float[In, "R"], o: Float[Out, "N"]):
        o[...] = table[i.load(other=-1)] + table[sp.index("N")]

    i, table = np.arange(300, dtype=np.int32)[::-1], numbers(300)
    assert lookup.explain(i, table, target="tpu").grid == {"N": 3}
    assert_close(lookup.on("tpu-interpret")(i, table), table[i] + table)
    with refused(sp.OutOfBoundsError, "`table`"):
        lookup.on("tpu-interpret")(i + 1, table)


@pytest.mark.usefixtures("little_memory")
def test_an_axis_stays_whole_unless_every_output_has_it():
    @sp.safe_kernel(init={"sums": 1})
    def both(x: Float[In, "*B M N"], o: Float[Out, "*B M N"], sums: Float[Out, "*B M"], kept: Float[Scratch, "M N"]):
        kept[...] = 2 * x[...]
        o[...] = kept[...]
        sums[...] += 1

    x = numbers(2, 19, 150)
    assert both.explain(big(2, 300, 300), target="tpu").grid == {"*B": 2, "M": 3}
    doubled, sums = jax.vmap(both.on("tpu-interpret"))(x)
    assert_close(doubled, 2 * x)
    assert_close(sums, np.full((2, 19), 2))


@pytest.mark.usefixtures("little_memory")
def test_what_would_happen_once_for_each_program_keeps_one_program():
    @sp.safe_kernel
    def counts(x: Float[In, "N"], calls: Int32[GmemInOut, "1"], o: Float[Out, "N"]):
        o[...] = x[...]
        calls.atomic_add(1)

    @sp.safe_kernel
    def prints(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = x[...]
        sp.debug_print("once")

    @sp.safe_kernel
    def outer(x: Float[In, "N"], o: Float[Out, "N N"]):
        o[...] = x[...][:, None] * x[...]

    assert counts.explain(big(999), big(1, dtype=np.int32), target="tpu").grid == {}
    assert prints.explain(big(999), target="tpu").grid == outer.explain(big(999), target="tpu").grid == {}


@sp.safe_kernel
def scaled(rate: Float[SmemIn, ""], x: BFloat16[In, "N"], o: Float32[Out, "N"]):
    o[...] = rate[...] * x[...]


LARGE = {
    "axpy": (CASES["axpy"].kernel, big(10_001, 9_001), big(10_001, 9_001)),
    "layer_norm": (CASES["layer_norm"].kernel, big(100_003, 1000), big(1000), big(1000)),
    "transpose": (CASES["transpose"].kernel, big(9_001, 10_001)),
    "matmul": (CASES["matmul"].kernel, big(20_001, 100), big(100, 9_001)),
    "vector": (scaled, big(), big(50_000_001, dtype=jnp.bfloat16)),
}


@every_device
@pytest.mark.parametrize("call", LARGE.values(), ids=LARGE)
def test_arrays_too_large_for_the_chip_get_blocks_that_fit(call, device):
    kernel, *arguments = call
    with refused(sp.TargetError, "VMEM"):
        kernel.replace(block=None).replace(block={}).lower(*arguments, target="tpu")
    kernel = kernel.replace(block=None)
    # The kernel is not fixed to a target, so the blocks are chosen as it is lowered.
    lowered = jax.jit(kernel).trace(*arguments).lower(lowering_platforms=({"gpu": "cuda"}.get(device, device),))
    assert "custom_call" in lowered.as_text()
    report = kernel.explain(*arguments, target=device)
    assert report.grid and not report.sequential and "global memory for" not in str(report)


def test_small_arrays_and_the_cpu_keep_whole_axes():
    kernel = of(lambda x: x[...])
    assert kernel.explain(big(100, 100), target="tpu").grid == kernel.explain(big(9_000, 9_000)).grid == {}


def test_an_axis_that_cannot_be_tiled_and_does_not_fit_is_refused():
    with refused(sp.TargetError, "VMEM", "tile an axis"):
        of(lambda x: x[...] / x[...].sum()).lower(big(10_000, 10_000), target="tpu")
