"""Every kernel of the gallery on the CPU and for TPU, and what the gallery's files promise besides.

`test_gpu_conformance.py` takes the same cases through the GPU interpreter and the compiler for sm_90a.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gallery_cases import GALLERY
from helpers import TARGETS, assert_close, emitted, refused

import safepallas as sp
from benchmarks.skipping import fetches
from examples.gallery import embedding, grouped_matmul, rms_norm

each_case = pytest.mark.parametrize("case", GALLERY.values(), ids=GALLERY)


@each_case
@pytest.mark.parametrize("target", TARGETS)
def test_matches_jnp_on_a_ragged_shape(case, target):
    case.check(case.kernel.on(target)(*case.arguments, **case.statics))


@each_case
def test_lowers_for_tpu_with_no_padding_on_the_host(case):
    assert "tpu_custom_call" in case.kernel.lower(*case.arguments, target="tpu", **case.statics).as_text()
    [call] = (
        eqn
        for eqn in jax.make_jaxpr(lambda *x: case.kernel.on("tpu")(*x, **case.statics))(*case.arguments).eqns
        if eqn.primitive.name == "safepallas"
    )
    assert not {"pad", "concatenate", "scatter"} & {eqn.primitive.name for eqn in call.params["emitted"].eqns}


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("grouped_matmul", {"M": 24}),
        ("quantized_matmul", {"K": 32}),
        ("stencil", {"H": 7, "W": 50}),
        ("embedding", {"T": 2}),
    ],
)
def test_windows_and_steps_follow_a_new_block(name, block):
    case = GALLERY[name]
    case.check(case.kernel.replace(block=block)(*case.arguments))


def test_attention_shares_heads_at_another_block_and_takes_an_empty_sequence():
    rng, case = np.random.default_rng(0), GALLERY["flash_attention"]
    arguments = *(rng.standard_normal((3, heads, 21, 8), np.float32) for heads in (6, 2, 2)), np.int32([21, 0, 9])
    assert_close(case.kernel.replace(block={"Q": 4, "S": 6})(*arguments), jax.jit(case.reference)(*arguments))


def test_paged_attention_takes_several_heads_at_another_block():
    rng, case = np.random.default_rng(0), GALLERY["paged_attention"]
    arguments = (
        *(rng.standard_normal(shape, np.float32) for shape in [(3, 2, 3, 8), *[(2, 19, 16, 8)] * 2]),
        *case.arguments[3:],
    )
    assert_close(case.kernel.replace(block={"J": 1})(*arguments), jax.jit(case.reference)(*arguments))


def test_attention_ignores_what_follows_a_sequence():
    case = GALLERY["flash_attention"]
    *arrays, lengths = case.arguments
    real = np.arange(arrays[0].shape[2])[:, None] < lengths[:, None, None, None]
    case.check(case.kernel(*(np.where(real, x, np.float32(np.nan)) for x in arrays), lengths))


def test_paged_attention_ignores_unused_slots_and_names_a_bad_page():
    case = GALLERY["paged_attention"]
    q, k, v, table, lengths = case.arguments
    used = np.zeros(k.shape[1:3], bool)
    for pages, length in zip(table, lengths):
        used[pages[np.arange(length) // 16], np.arange(length) % 16] = True
    case.check(case.kernel(q, *(np.where(used[..., None], x, np.float32(np.nan)) for x in (k, v)), table, lengths))
    with refused(sp.OutOfBoundsError, "`table[2, 2]`, which holds -1"):
        case.kernel(q, k, v, table, lengths + np.int32([0, 0, 16]))


def test_attention_fetches_no_block_past_a_sequence_or_above_the_diagonal():
    q, k = np.zeros((2, 1, 1, 1000, 128), np.float32)
    queries, keys, values, _ = fetches(GALLERY["flash_attention"].kernel, q, k, k, np.int32([250]))
    assert [index[2] for index in queries] == [0, 1]
    assert [index[2] for index in keys] == [0, 1] and values == keys  # the first stays for the second row of blocks


def test_a_grouped_matmul_fetches_no_weights_for_an_empty_group():
    case = GALLERY["grouped_matmul"]
    _, weights, *_ = fetches(case.kernel, *case.arguments[:2], np.int32([0, 0, 128, 128, 200]))
    assert weights == [(1, 0, 0), (1, 1, 0), (3, 0, 0), (3, 1, 0)]
    assert "dma_start" not in emitted(case.kernel, *case.arguments)


@pytest.mark.parametrize("sizes", [(0, 0, 0, 0), (0, 301, 0, 0), (1, 1, 255, 44)])
def test_a_grouped_matmul_takes_any_sizes(sizes):
    arguments = (*grouped_matmul.example()[:2], jnp.array(sizes))
    assert_close(grouped_matmul.grouped_matmul(*arguments), grouped_matmul.reference(*arguments), 1e-4)


@pytest.mark.parametrize(("module", "function"), [(rms_norm, rms_norm.rms_norm), (embedding, embedding.embed)])
def test_gradients_flow_through_the_backward_kernels(module, function):
    x, y, cotangent = module.example()
    ours, theirs = (
        jax.jit(jax.grad(lambda x, f=f: (f(x, y) * cotangent).sum()))(x) for f in (function, module.reference)
    )
    assert_close(ours, theirs, 1e-4)
