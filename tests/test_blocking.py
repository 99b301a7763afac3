"""Kernels that index whole refs by hand get blocks on the CPU runtime, and give the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax.experimental.pallas import tpu as pltpu

import safepallas as pl
from examples.gallery import split_k_matmul

X = numbers(21)


def over(body, x=X, grid=(3,), **options):
    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=grid, **options)


def loops(call, *arguments):
    return "stablehlo.while" in jax.jit(call).lower(*arguments).as_text()


def positions():
    return pl.program_id(0) * 8 + jnp.arange(8)


def test_masked_index_arrays_that_count_up_need_no_loop():
    def body(x, o):
        at = positions()
        pl.store(o, (at,), pl.load(x, (at,), mask=at < 21, other=0.0) + at, mask=at < 21)

    assert not loops(over(body), X)
    assert_close(over(body)(X), X + np.arange(21))


def test_a_clamp_that_the_kernel_relies_on_is_kept():
    def body(x, o):
        at = positions()
        pl.store(o, (at,), x[jnp.minimum(at, 17)] - x[jnp.clip(at - 1, 0, 20)], mask=at < 21)

    assert_close(over(body)(X), X[np.minimum(np.arange(21), 17)] - X[np.maximum(np.arange(21) - 1, 0)])


def test_index_arrays_may_transpose():
    def body(x, o):
        rows, columns = jnp.arange(4)[:, None], jnp.arange(4)
        o[rows, columns] = x[columns, rows] + 10 * x[rows, columns]

    assert_close(over(body, x := numbers(4, 4), ())(x), x.T + 10 * x)


def test_windows_that_miss_a_lane_are_still_refused():
    def body(x, o):
        at = positions()
        pl.store(o, (at,), jnp.ones(8), mask=at < 20)

    with refused(pl.CoverageError, "o[20]"):
        over(body)(X)


def test_rows_that_no_program_picks_keep_their_input():
    def body(x, o):
        o[pl.program_id(0), :] = x[pl.program_id(0), :] * 2

    x = numbers(5, 3)
    assert_close(over(body, x, input_output_aliases={0: 0})(x), x * np.array([2, 2, 2, 1, 1])[:, None])


@pytest.mark.parametrize("inner", [0, 1])
def test_a_window_is_updated_by_every_program_that_picks_it(inner):
    def body(x, o):
        rows = pl.ds(pl.program_id(inner) * 7, 7)
        o[rows] = o[rows] * 2 + pl.program_id(1 - inner)

    assert_close(over(body, grid=(3, 3), input_output_aliases={0: 0})(X), X * 8 + 4)


def test_a_carry_in_scratch_still_passes_from_program_to_program():
    def body(x, o, carry):
        rows = pl.ds(pl.program_id(0) * 7, 7)
        carry[...] = jnp.where(pl.program_id(0) == 0, 0, carry[...]) + x[rows]
        o[rows] = carry[...]

    scratch = [pltpu.VMEM((7,), jnp.float32)]
    assert_close(over(body, scratch_shapes=scratch)(X), X.reshape(3, 7).cumsum(0).ravel())


def test_atomic_sums_into_windows_are_merged():
    a, b = split_k_matmul.example()
    assert not loops(split_k_matmul.split_k_matmul, a, b)
