"""The CPU runtime's fast strategies: each is taken where it should be, and changes no result."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers
from jaxtyping import Float, Int32
from kernels import CASES

import safepallas as sp
from safepallas import In, Out
from safepallas.backends.cpu import budgets, widening
from safepallas.targets import Target


def grid_after_widening(kernel, *arguments):
    program = Target("cpu").plan(kernel.prepared(arguments, {})[0].program).program
    return [axis.size for axis in widening.widen(program).axes]


@pytest.mark.parametrize(
    "name", ["axpy", "in_place", "exp_row_sum", "int_column_max", "softmax", "matmul", "matmul_bf16", "transpose"]
)
def test_a_pointwise_or_reducing_kernel_becomes_one_program(name):
    case = CASES[name]
    assert set(grid_after_widening(case.kernel, *case.arguments(case.sizes("ragged")))) == {1}


@pytest.mark.parametrize("name", ["row_argmax", "running_sum", "flash_attention", "moments", "total"])
def test_overlapping_chunks_and_strips_change_no_result(name, monkeypatch):
    monkeypatch.setattr(budgets, "IN_CACHE", 256)
    case = CASES[name]
    kernel = case.kernel.replace(block={axis: 8 for axis, size in case.kernel.options.block.items() if size})
    arguments = case.arguments(case.sizes("ragged") | {"N": 21, "S": 21})
    case.check(kernel(*arguments), arguments)


def test_positions_follow_their_chunk(monkeypatch):
    monkeypatch.setattr(budgets, "IN_CACHE", 256)

    @sp.safe_kernel(block={"M": 8, "N": 8}, sequential=("N",), init={"steps": 0})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"], steps: Int32[sp.Scratch, ""]):
        steps[...] += 1
        o[...] = x[...] + sp.index("M")[:, None] * steps[...]

    x = numbers(101, 21)
    assert grid_after_widening(kernel, x) == [4, 3]
    assert_close(kernel(x), x + np.arange(101)[:, None] * (np.arange(21) // 8 + 1))


def test_a_position_within_the_block_is_not_widened():
    @sp.safe_kernel(block={"M": 8})
    def kernel(x: Float[In, "M N"], o: Float[Out, "M N"]):
        o[...] = x[...] + jnp.arange(8)[:, None] + 100 * sp.program_id("M")

    x, rows = numbers(21, 3), np.arange(21)[:, None]
    assert_close(kernel(x), x + rows % 8 + rows // 8 * 100)


def test_a_sum_that_counts_its_fill_is_not_merged():
    @sp.safe_kernel(block={"N": 8}, init={"o": 0})
    def kernel(x: Float[In, "N"], o: Float[Out, ""]):
        o[...] += x.load(other=1).sum()

    assert_close(kernel(x := numbers(21)), x.sum() + 3)
