"""Loads, stores and atomics against a NumPy model: right or refused, never wrong, and never refused in bounds."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ATOMICS, TARGETS, assert_close, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Bool, Float, Int, Int32, Shaped

import safepallas as sp
from safepallas import GmemIn, GmemInOut, GmemOut, In, InOut, Out, SmemIn


def draw_index(data, size, may_gather):
    """What the kernel writes, given its table of starts; the start; and the positions that it means."""
    kind = data.draw(st.sampled_from(["traced window", "static window", "traced int", *["array"] * may_gather]))
    start = data.draw(st.integers(0, size - 1) if data.draw(st.integers(0, 7)) else st.sampled_from([-1, size]))
    count, stride = data.draw(st.integers(1, size)), data.draw(st.sampled_from([1, 1, 2, 3]))
    if kind == "traced int":
        return lambda s: s, start, np.array(start)
    if kind == "array":
        return lambda s: s + jnp.arange(count) // 2, start, start + np.arange(count) // 2
    start = max(start, 0) if kind == "static window" else start
    return (
        lambda s: sp.ds(start if kind == "static window" else s, count, stride),
        start,
        start + stride * np.arange(count),
    )


@pytest.mark.parametrize(("target", "examples"), [("cpu", 80), ("tpu-interpret", 15)])
def test_accesses_match_a_numpy_model(target, examples):
    outcomes = set()

    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        shape = data.draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
        operation = data.draw(st.sampled_from(["load", "load", "store", "store", "swap", *ATOMICS]))
        dtypes = (
            [np.int32, np.int8]
            + [np.float32, jnp.bfloat16] * (operation not in ("and", "or", "xor"))
            + [bool] * (operation != "add")
        )
        dtype, kind = data.draw(st.sampled_from(dtypes)), data.draw(st.sampled_from([InOut, GmemInOut]))
        gathers = operation not in ("store", "swap")  # duplicates in a plain store have no one meaning
        (row, row_start, rows), (column, column_start, columns) = (
            draw_index(data, shape[0], gathers),
            draw_index(data, shape[1], False),
        )
        is_window = [not isinstance(index(0), int | jnp.ndarray) for index in (row, column)]
        rows, columns = np.broadcast_arrays(rows.reshape(rows.shape + (1,) * columns.ndim), columns)
        rng = np.random.default_rng(data.draw(st.integers(0, 9)))
        x, value = (rng.integers(0, 7, size).astype(dtype) for size in (shape, rows.shape))
        mask_shape = data.draw(st.sampled_from([None, rows.shape, rows.shape[-1:], ()]))
        mask = np.ones((), bool) if mask_shape is None else np.asarray(rng.random(mask_shape) < 0.7)

        @sp.safe_kernel(block={}, init={"seen": 0})
        def kernel(
            x: Shaped[kind, "R C"],
            starts: Int[SmemIn, "2"],
            value: Shaped[In, "..."],
            mask: Bool[In, "..."],
            seen: Shaped[Out, " ".join(map(str, rows.shape))],
        ):
            view, chosen = x.at[row(starts[0]), column(starts[1])], None if mask_shape is None else mask[...]
            if operation == "load":
                seen[...] = view.load(mask=chosen, other=1)
            elif operation == "swap":
                old = view.swap(value[...], mask=chosen)
                seen.store(old, mask=chosen)
            else:
                getattr(view, "store" if operation == "store" else f"atomic_{operation}")(value[...], mask=chosen)

        enabled = np.broadcast_to(mask, rows.shape)
        strays = [enabled & ((p < 0) | (p >= n)) for p, n in zip((rows, columns), shape)]
        may_hang = [
            operation == "load" and w and 0 <= s < n for w, s, n in zip(is_window, (row_start, column_start), shape)
        ]
        arguments = x, np.array([row_start, column_start], np.int32), value, mask
        if any(stray.any() and not allowed for stray, allowed in zip(strays, may_hang)):
            outcomes.add("refused")
            with pytest.raises(sp.OutOfBoundsError, match="`x`"):
                kernel.on(target)(*arguments)
            return
        outcomes.add("right")
        live, wanted = enabled & ~strays[0] & ~strays[1], x.copy()
        seen = np.full(rows.shape, operation == "load", dtype)
        if operation in ("load", "swap"):
            seen[live] = x[rows[live], columns[live]]
        if operation in ATOMICS:
            ATOMICS[operation].at(wanted, (rows[live], columns[live]), value[live])
        elif operation != "load":
            wanted[rows[live], columns[live]] = value[live]
        for got, right in zip(kernel.on(target)(*arguments), (wanted, seen)):
            np.testing.assert_array_equal(got, right)

    check()
    assert outcomes == {"right", "refused"}


def is_right(kernel, arguments, wanted, **statics):
    for target in TARGETS:
        assert_close(kernel.on(target)(*arguments, **statics), wanted, 1e-4)
    assert "tpu_custom_call" in kernel.lower(*arguments, target="tpu", **statics).as_text()


@pytest.mark.parametrize("kind", [Out, GmemOut])
def test_a_histogram_counts_duplicates_and_skips_absent_lanes(kind):
    @sp.safe_kernel(block={"N": 128}, init={"counts": 0})
    def histogram(x: Int[In, "N"], counts: Int32[kind, "bins"], *, bins: int):
        counts.at[x[...]].atomic_add(1)

    x = np.random.default_rng(0).integers(0, 7, 150, np.int32)
    is_right(histogram, [x], np.bincount(x, minlength=9), bins=9)


def test_windows_of_a_global_ref_may_overlap_in_an_atomic_add():
    @sp.safe_kernel(block={"M": 8}, init={"o": 0})
    def overlap_add(x: Float[In, "M N"], o: Float[GmemOut, "12 N"]):
        o.at[sp.ds(sp.program_id("M") * 4, 8)].atomic_add(x[...])

    x, wanted = numbers(20, 128), np.zeros((12, 128))
    np.add.at(wanted, np.arange(20) // 8 * 4 + np.arange(20) % 8, x)
    is_right(overlap_add, [x], wanted)


PICKS = np.array([[2, -1], [0, 2]])


@pytest.mark.parametrize(
    "index", [np.s_[-1, ::2], np.s_[:, PICKS], np.s_[PICKS, :, 1], np.s_[None, 1:, ..., None, -2:], np.s_[1, 1:99, 3]]
)
def test_an_index_is_read_as_numpy_reads_it(index):
    array = numbers(3, 4, 5)

    @sp.safe_kernel(block={})
    def take(x: Float[GmemIn, "A B C"], o: Float[Out, " ".join(map(str, array[index].shape))]):
        o[...] = x[index]

    is_right(take, [array], array[index])
