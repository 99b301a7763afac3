"""The less usual ways to index a ref, each against the same index on a NumPy array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TARGETS, assert_close, numbers, refused
from jaxtyping import Float, Int, Int32

import safepallas as sp
from safepallas import GmemIn, GmemOut, In, InOut, Out

X = numbers(11, 128)


def is_right(kernel, arguments, *wanted):
    for target in TARGETS:
        for got, own in zip(jax.tree.leaves(kernel.on(target)(*arguments)), wanted, strict=True):
            assert_close(got, own)
    kernel.lower(*arguments, target="tpu")


@pytest.mark.parametrize("index", [np.s_[::-1], np.s_[1, None, -2:0:-2, ::-1], np.s_[[0, 2], ::-1, [3, 1]]], ids=str)
def test_a_slice_may_step_backwards(index):
    x = numbers(3, 5, 4)
    count, updated = np.arange(x[index].size, dtype=np.float32).reshape(x[index].shape), x.copy()
    updated[index] = count

    @sp.safe_kernel(block={})
    def exchange(x: Float[InOut, "A B C"], new: Float[InOut, "N"]):
        new[...] = x.at[index].swap(new[...].reshape(count.shape)).ravel()

    is_right(exchange, [x, count.ravel()], updated, x[index].ravel())


def test_the_mask_of_a_backward_view_runs_backwards():
    @sp.safe_kernel(block={"M": 16})
    def last_first(x: Float[In, "M N"], o: Float[Out, "16 N"]):
        o[...] = jnp.where(x.at[::-1].mask, x[::-1], 0)

    is_right(last_first, [X], np.pad(X, ((0, 5), (0, 0)))[::-1])


def test_empty_slices_reach_no_accelerator():
    @sp.safe_kernel(block={"M": 8})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = x[...] + x[:0].sum(0) + x[:, :0] @ jnp.ones((0, 128)) + jnp.pad(x[:0], ((8, 0), (0, 0)))
        o[:0] = 1.0

    is_right(kernel, [X], X)


def test_vmap_in_a_body_maps_accesses():
    @sp.safe_kernel(block={"M": 8}, init={"sums": 0})
    def kernel(rows: Int[In, "M"], x: Float[GmemIn, "R N"], pairs: Float[Out, "M N"], sums: Float[GmemOut, "R N"]):
        taken = jax.vmap(lambda row: x[row])(rows[...])
        pairs[...] = taken + jax.vmap(lambda start: x[sp.ds(start, 2)].sum(0))(jnp.arange(3)).sum(0)
        jax.vmap(lambda row, value: sums.at[row].atomic_add(value))(rows[...], taken)

    rows = np.arange(10, dtype=np.int32) % 4
    is_right(kernel, [rows, X], X[rows] + (X[:3] + X[1:4]).sum(0), X * np.bincount(rows, minlength=11)[:, None])


def test_a_masked_window_of_a_raw_ref_may_be_larger_than_it():
    def softmax(x, o, real=11):
        window, mask = (sp.ds(0, 16), slice(None)), jnp.arange(16)[:, None] < real
        e = jnp.exp(sp.load(x, window, mask=mask, other=-jnp.inf))
        sp.store(o, window, e / e.sum(0), mask=mask)

    is_right(sp.pallas_call(softmax, X), [X], np.exp(X) / np.exp(X).sum(0))
    with refused(sp.OutOfBoundsError, "lose 1 real rows", at="sp.store"):
        sp.pallas_call(lambda x, o: softmax(x, o, real=12), X)(X)


def test_a_bitcast_between_widths_keeps_rows_apart():
    @sp.safe_kernel(block={"M": 8}, init={"total": 0})
    def kernel(x: Float[In, "M N"], same: Float[Out, "M N"], total: Int32[Out, "N"]):
        parts = jax.lax.bitcast_convert_type(x[...], np.uint8)
        same[...] = jax.lax.bitcast_convert_type(parts, np.float32)
        total[...] += parts.astype(np.int32).sum((0, 2))

    is_right(kernel, [X], X, X.view(np.uint8).reshape(11, 128, 4).sum((0, 2)))


def test_init_fills_the_blocks_off_a_tiled_diagonal():
    @sp.safe_kernel(block={"N": 128}, init={"o": 0})
    def diagonal(x: Float[In, "N"], o: Float[Out, "N N"]):
        o[...] = jnp.diag(x[...])

    is_right(diagonal, [x := numbers(130)], np.diag(x))
