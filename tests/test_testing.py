"""`safepallas.testing` passes right kernels, and shrinks wrong ones to the smallest shape that shows the fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused
from jaxtyping import BFloat16, Float, Int
from kernels import CASES

import safepallas as sp
from safepallas import In, Out, SmemIn
from safepallas.testing import check_kernel


def fails_with(*phrases, **call):
    with pytest.raises(AssertionError) as caught:
        check_kernel(**call)
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value


def test_a_right_kernel_passes_on_shapes_around_its_edges():
    seen = []

    def reference(x):
        seen.append(x.shape)
        return x.sum(1)

    check_kernel(CASES["row_sum"].kernel, reference, examples=8)
    assert len(set(seen)) >= 8 and {(1, 1), (129, 257)} <= set(seen)


def test_it_runs_and_lowers_on_the_targets_asked_for():
    kernel, options = CASES["axpy"].kernel.replace(block={"M": 12}), {"sizes": {"N": 3}, "examples": 2}
    check_kernel(kernel, lambda x, y: 2 * x + y, targets=("cpu", "tpu-interpret"), **options)
    fails_with(
        "M=13,", "TargetError", "'tpu'", kernel=kernel, reference=lambda x, y: 2 * x + y, lower_for="tpu", **options
    )


def test_a_wrong_result_shrinks_to_the_smallest_shape():
    @sp.safe_kernel(block={"M": 8, "N": 16}, init={"o": 0})
    def forgets_the_offset(x: Float[In, "M N"], o: Float[Out, "M"]):
        o[...] += (x[...] * (sp.index("N") % 22)).sum(1)

    reference = lambda x: x @ np.arange(x.shape[1])
    phrases = "`forgets_the_offset` fails at M=1, N=23.", "x: float32[1, 23]", "'cpu'", "1 of 1 lanes"
    fails_with(*phrases, kernel=forgets_the_offset, reference=reference)


def test_a_refusal_shrinks_too_and_keeps_its_message():
    @sp.safe_kernel(block={"N": 8})
    def third(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = x[...][2]

    reference = lambda x: x[np.minimum(np.arange(len(x)) // 8 * 8 + 2, len(x) - 1)]
    fails_with("at N=1.", "PaddingError", "x[...][2]", kernel=third, reference=reference)


def test_annotations_give_batches_broadcasts_options_expressions_and_dtypes():
    @sp.safe_kernel
    def rich(
        x: BFloat16[In, "*batch N"],
        gain: Float[In, "#N"],
        bias: Float[In, "N-{k}"] | None,
        o: Float[Out, "*batch N-{k}"],
        *,
        k: int,
    ):
        o[...] = (x[...] * gain[...])[k:] + (0 if bias is None else bias[...])

    seen = set()

    def reference(x, gain, bias, *, k):
        seen.update({x.dtype.name, f"rank {x.ndim}", f"broadcast {gain.size == 1}", f"bias {bias is None}"})
        return (x * gain)[..., k:] + (0 if bias is None else bias)

    check_kernel(rich, reference, static={"k": 2}, examples=12)
    assert {"bfloat16", "rank 1", "rank 2", "broadcast True", "broadcast False", "bias True", "bias False"} <= seen


def test_inputs_can_be_made_by_hand():
    @sp.safe_kernel(block={"I": None}, window={"x": {"R": lambda I, rows: rows[I]}})  # noqa: E741
    def take(rows: Int[SmemIn, "I"], x: Float[In, "R"], o: Float[Out, "I"]):
        o[...] = x[...]

    rows = lambda rng, shape, sizes: rng.integers(0, sizes["R"], shape)
    check_kernel(take, lambda rows, x: x[rows], inputs={"rows": rows}, examples=3)


def test_a_pallas_call_is_checked_from_its_shapes():
    def make(x):
        def body(x, o):
            o[...] = x[...] + jnp.arange(4)

        grid = sp.Grid({"N": len(x)}, {"N": 4})
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return sp.pallas_call(body, out, grid=grid.shape, in_specs=[grid.spec("N")], out_specs=grid.spec("N"))

    options = {"kernel": make, "shapes": {"x": "N"}, "block": {"N": 4}, "examples": 3}
    check_kernel(reference=lambda x: x + np.arange(len(x)) % 4, **options)
    fails_with("at N=5.", reference=lambda x: x + np.arange(len(x)), **options)


@pytest.mark.parametrize(
    ("reference", "phrase"),
    [
        (lambda x: x.sum(1, keepdims=True), "has shape (1,)"),
        (lambda x: (x, x), "has 2"),
        (lambda x: x.sum(1) * np.nan, "not nan"),
    ],
)
def test_shapes_counts_and_nans_are_compared(reference, phrase):
    fails_with(phrase, kernel=CASES["row_sum"].kernel, reference=reference, sizes={"M": 1, "N": 1})


def test_misspelt_options_are_refused():
    kernel = CASES["row_sum"].kernel
    with refused(sp.ShapeError, "`K`", "`M`, `N`"):
        check_kernel(kernel, np.sum, sizes={"K": 1})
    with refused(sp.ShapeError, "`y`", "`x`"):
        check_kernel(kernel, np.sum, dtypes={"y": np.float16})
    with refused(sp.TargetError, "'tpu-interpreter'"):
        check_kernel(kernel, np.sum, targets=["tpu-interpreter"])
