"""JAX's own TPU kernels, run unchanged with their module's `pl` replaced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, refused
from shipped import SHIPPED, module, using

import safepallas as sp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # JAX's kernels use names that JAX is retiring


@pytest.mark.parametrize("name", SHIPPED)
def test_matches_its_reference_in_our_runtime_and_lowers_for_tpu(name):
    with using(sp):
        function, reference, arguments, tolerance = SHIPPED[name]()
        traced = jax.jit(function).trace(*arguments)
    assert "safepallas" in str(traced.jaxpr) and "pallas_call" not in str(traced.jaxpr)
    got, wanted = traced.lower().compile()(*arguments), jax.jit(reference)(*arguments)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert_close(one, np.asarray(other, np.float64), tolerance)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_raw_pallas_drops_the_tail_of_the_shipped_matmul():
    with jax.experimental.pallas.tpu.force_tpu_interpret_mode():
        product = module("matmul").matmul(jnp.ones((128, 300)), jnp.ones((300, 128)), block_shape=(128, 128))
    assert product[0, 0] == 256


def test_the_shipped_matmul_is_refused_when_it_would_drop_its_tail():
    with using(sp), refused(sp.CoverageError, "last 44", "`x_tile_ref`", "pl.cdiv(300, 256)", at="pl.pallas_call("):
        module("matmul").matmul(jnp.ones((128, 300)), jnp.ones((300, 128)), block_shape=(128, 128))
