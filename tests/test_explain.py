"""What `explain` says and draws."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused
from jaxtyping import Float, Int, Int32
from kernels import CASES

import safepallas as sp
from safepallas import GmemOut, In, Out

matmul = CASES["matmul"].kernel


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def texts(svg):
    return [node.text or "" for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@sp.safe_kernel(block={"N": 128}, init={"counts": 0})
def histogram(x: Int[In, "N"], counts: Int32[GmemOut, "16"]):
    counts.at[x[...]].atomic_add(1)


def test_it_gives_the_grid_the_edges_the_masks_and_the_memory():
    report = matmul.explain(shaped(1000, 300), shaped(300, 77), target="tpu", chip="TPU v4")
    assert (report.grid, report.sequential) == ({"M": 8, "N": 1, "K": 3}, ("K",))
    assert report.blocks == dict.fromkeys("abc", (128, 128))
    assert len(report.masks) == 2 and not report.checks
    for mask in report.masks:
        assert "c[...] += jnp.dot(" in str(mask.line) and "skips absent lanes" in mask.reason
    for phrase in ("24 programs", "along M the last block has 104 real of 128", "TPU v4 VMEM: 384 KiB of 16 MiB"):
        assert phrase in str(report)


def test_even_shapes_have_nothing_to_report():
    text = str(matmul.explain(shaped(256, 256), shaped(256, 256)))
    assert "Edges: none\nDerived masks: none\nChecks at run time: none" in text


def test_on_the_cpu_it_gives_the_memory_of_both_devices():
    tpu, gpu = matmul.explain(shaped(256, 256), shaped(256, 256)).memory
    assert "VMEM" in tpu and "232,448 bytes of shared memory" in gpu


def test_it_explains_a_kernel_that_does_not_fit():
    kernel = CASES["axpy"].kernel.replace(block={"M": 2048, "N": 1024})
    assert "48 MiB of 16 MiB" in str(kernel.explain(*[shaped(4096, 4096)] * 2, target="tpu", chip="TPU v4"))


@pytest.mark.parametrize("target", ["cpu", "tpu", "gpu"])
def test_it_lists_run_time_checks_and_masked_accesses(target):
    report = histogram.explain(shaped(200, dtype=np.int32), target=target)
    [check] = report.checks
    assert "OutOfBoundsError" in check.reason and "`counts`" in check.reason and "atomic_add" in str(check.line)
    assert any("this atomic skips" in mask.reason for mask in report.masks)


def test_it_lists_the_mask_behind_a_fill():
    @sp.safe_kernel(block={"N": 8}, init={"o": 1})
    def product(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] *= x.load(other=1).prod()

    [mask] = product.explain(shaped(9)).masks
    assert mask.reason == "`other` fills absent lanes, in float32[8]"


def test_it_explains_a_pallas_call_with_a_traced_grid():
    def body(x, o):
        o[...] = jnp.mean(x[...], 0, keepdims=True)

    specs = {
        "in_specs": [sp.BlockSpec((8, 128), lambda i: (i, 0))],
        "out_specs": sp.BlockSpec((1, 128), lambda i: (i, 0)),
    }
    report = sp.pallas_call(body, shaped(2, 128), grid=(2,), **specs).explain(shaped(11, 128))
    assert report.grid == {"axis0": 2} and "the last block has 3 real of 8" in str(report)
    assert [mask.reason[:6] for mask in report.masks] == ["a sum ", "a mean"]
    traced = sp.pallas_call(body, shaped(2, 128), grid=(jnp.int32(2),), **specs).explain(shaped(11, 128))
    assert traced.grid == {"axis0": None} and "a traced number" in traced.svg()


def test_a_faulty_call_is_refused_as_ever():
    with refused(sp.ShapeError, "axis `K`"):
        matmul.explain(shaped(4, 5), shaped(6, 7))


def test_the_picture_draws_each_block_boundary_and_can_be_saved(tmp_path):
    report = matmul.explain(shaped(1000, 300), shaped(300, 77))
    report.save(tmp_path / "matmul.svg")
    svg = (tmp_path / "matmul.svg").read_text()
    assert svg == report._repr_svg_()
    assert {"a (input)", "c (output)", "M = 1000", "K: edge has 44 of 128"} <= set(texts(svg))
    paths = [panel.find("{*}path").get("d") for panel in ElementTree.fromstring(svg).findall("{*}g")]
    assert [(path.count("h"), path.count("v")) for path in paths] == [(7, 2), (2, 0), (7, 0)]


def test_the_picture_escapes_the_users_text():
    @sp.safe_kernel(block={"N": 8}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] += x[...].sum()  # </text><script>"&

    kernel.signature.name = "<b>\x07"
    svg = kernel.explain(shaped(9)).svg()
    assert "<script" not in svg and "<b>" not in svg
    assert any(text.endswith('# </text><script>"&') for text in texts(svg))


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (10_000_001, 3)])
def test_the_picture_stays_small_on_any_shape(shape):
    svg = CASES["row_sum"].kernel.explain(shaped(*shape)).svg()
    assert f"M = {shape[0]}" in texts(svg) and len(svg) < 10_000
