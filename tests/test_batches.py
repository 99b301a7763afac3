"""The CPU runtime runs parallel programs in batches. Each still takes its own branches, and reports its own faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax import lax
from jaxtyping import Float, Int, Int32

import safepallas as sp
from safepallas import In, InOut, Out, SmemIn
from safepallas.backends.cpu import budgets
from safepallas.backends.cpu.batches import choose_batches
from safepallas.backends.cpu.widening import widen
from safepallas.targets import Target


@pytest.fixture(autouse=True, params=[3, 100])
def programs_in_a_batch(request, monkeypatch):
    """For blocks of 4 x 2. Three do not divide the seven programs of these tests, and leave the arrays unpadded."""
    monkeypatch.setattr(budgets, "IN_CACHE", 8 * request.param)
    monkeypatch.setattr(budgets, "fits_memory", lambda *_: False)


def widths(kernel, *arguments):
    program = Target("cpu").plan(kernel.prepared(arguments, {})[0].program).program
    return list(choose_batches(widen(program)).values())


X, PROGRAM = numbers(27, 2), np.arange(27)[:, None] // 4


def test_each_program_takes_its_own_branch():
    @sp.safe_kernel(block={"M": 4})
    def kernel(x: Float[InOut, "M N"]):
        def add(amount):
            x[...] += amount

        lax.switch(sp.program_id("M") % 3, [lambda: None, lambda: add(x[...].max(1, keepdims=True)), lambda: add(5)])

    assert widths(kernel, X)
    assert_close(kernel(X), X + np.choose(PROGRAM % 3, [0, X.max(1, keepdims=True), 5]))


def test_each_program_loops_as_often_as_it_should():
    @sp.safe_kernel(block={"M": 4})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = lax.fori_loop(0, sp.program_id("M"), lambda i, v: v * 2 + i, x[...])

    assert widths(kernel, X)
    assert_close(kernel(X), X * 2.0**PROGRAM + 2.0**PROGRAM - PROGRAM - 1)


def test_a_while_loop_ends_although_a_batch_has_programs_to_spare():
    @sp.safe_kernel(block={"M": 4})
    def kernel(x: Int[In, "M N"], o: Int32[Out, "M N"]):
        o[...] = lax.while_loop(lambda n: n != x[0, 0], lambda n: n + 2, 0) + jnp.zeros(o.shape, jnp.int32)

    x = np.broadcast_to(2 * PROGRAM[::-1], (27, 2)).astype(np.int32)
    assert widths(kernel, x)
    assert_close(kernel(x), np.repeat(x[::4], 4, 0)[:27])


def test_only_the_programs_that_run_a_line_can_fail_there_and_the_first_is_named():
    @sp.safe_kernel(block={"M": 4}, init={"o": 0})
    def kernel(x: Float[In, "M N"], rows: Int[SmemIn, "7"], o: Float[Out, "M N"]):
        @sp.when(sp.program_id("M") != 1)
        def _():
            o[0] = x[rows[sp.program_id("M")]]

    rows, wanted = np.array([1, 99, 2, 0, 3, 1, 2], np.int32), np.zeros_like(X)
    for program in (0, 2, 3, 4, 5, 6):
        wanted[4 * program] = X[4 * program + rows[program]]
    assert widths(kernel, X, rows)
    assert_close(kernel(X, rows), wanted)
    rows[[2, 3, 6]] = 4
    with refused(sp.OutOfBoundsError, "M=2", at="x[rows"):
        kernel(X, rows)


def test_a_block_that_each_program_finds_for_itself_may_hang_over():
    @sp.safe_kernel(block={"M": 4}, window={"x": {"M": lambda M, starts: sp.ds(starts[M], 4)}})
    def kernel(x: Float[In, "M N"], starts: Int[SmemIn, "7"], o: Float[Out, "M N"]):
        o[...] = x.load(other=7)

    starts = np.array([25, -2, 3, 3, 24, 0, 11], np.int32)
    wanted = np.concatenate([np.pad(X, [(4, 4), (0, 0)], constant_values=7)[4 + at : 8 + at] for at in starts])
    assert widths(kernel, X, starts)
    assert_close(kernel(X, starts), wanted[:27])


@pytest.mark.parametrize(
    "invert", [sp.reciprocal, lambda v: jax.pure_callback(np.reciprocal, jax.ShapeDtypeStruct(v.shape, v.dtype), v)]
)
def test_an_op_that_vmap_has_no_rule_for_still_runs(invert):
    @sp.safe_kernel(block={"M": 4})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = invert(x.load(other=1)) + sp.program_id("M")

    assert_close(kernel(X), 1 / X + PROGRAM)
