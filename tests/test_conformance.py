"""Every conformance kernel against NumPy, on the CPU runtime and in JAX's TPU interpreter."""

import jax
import pytest
from helpers import TARGETS, emitted, plainly
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import CASES, FORMS

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@pytest.mark.parametrize("form", FORMS)
def test_matches_numpy_on_every_target_and_lowers_for_tpu(case, form):
    arguments = case.arguments(case.sizes(form))
    for kernel in (plainly(case.kernel), *map(case.kernel.on, TARGETS)):
        case.check(kernel(*arguments), arguments)
    assert "tpu_custom_call" in case.kernel.lower(*arguments, target="tpu").as_text()


@each_case
@settings(max_examples=3)
@given(data=st.data())
def test_matches_numpy_on_drawn_shapes_and_blocks(case, data):
    tiled = {axis: size for axis, size in case.kernel.options.block.items() if size}
    block = {axis: data.draw(st.integers(1, 12).map(lambda n: 13 - n), label=f"block {axis}") for axis in tiled}
    sizes = {axis: data.draw(st.integers(1, 2 * block.get(axis, 6) + 1), label=axis) for axis in case.sizes("even")}
    arguments, kernel = case.arguments(sizes), case.kernel.replace(block=block)
    for target in TARGETS:
        case.check(kernel.on(target)(*arguments), arguments)


@pytest.mark.parametrize(
    "name", ["axpy", "in_place", "row_sum", "exp_row_sum", "softmax", "matmul", "transpose", "flash_attention"]
)
def test_even_shapes_emit_no_select(name):
    case = CASES[name]
    assert "select_n" not in emitted(case.kernel, *case.arguments(case.sizes("even")))


@pytest.mark.parametrize("form", ["ragged", "small"])
@pytest.mark.parametrize(
    ("name", "selects"),
    [
        ("axpy", 0),
        ("in_place", 0),
        ("transpose", 0),
        ("softmax", 0),
        ("row_sum", 1),
        ("matmul", 2),
        ("matmul_bf16", 2),
        ("flash_attention", 3),
    ],
)
def test_ragged_shapes_emit_only_the_selects_that_an_expert_would_write(name, selects, form):
    case = CASES[name]
    names = emitted(case.kernel, *case.arguments(case.sizes(form)))
    assert names.count("select_n") == selects
    assert names.count("pallas_call") == 1 and not {"pad", "dynamic_update_slice", "concatenate"} & set(names)


@each_case
def test_runs_under_jit(case):
    arguments = case.arguments(case.sizes("small"))
    case.check(jax.jit(case.kernel)(*arguments), arguments)
