"""Each of JAX's primitives, and each of its params, is either honoured or refused."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, numbers, refused
from jax import lax
from jax._src.interpreters import batching
from jax.extend.core import Primitive
from jaxtyping import Float

import safepallas as sp
from safepallas import In, Out
from safepallas.trace.values import RULES

X = numbers(5)
from_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX has this from 0.12")


def applying(function, block=4):
    @sp.safe_kernel(block={"N": block})
    def kernel(x: Float[In, "N"], o: Float[Out, "N"]):
        o[...] = function(x[...])

    return kernel


def test_every_elementwise_primitive_of_jax_has_a_rule():
    """JAX batches all its elementwise primitives by two shared rules, so a new one shows up here."""
    shared = (batching.broadcast_batcher, batching.vectorized_batcher)
    elementwise = {
        p.name for p, rule in batching.fancy_primitive_batchers.items() if getattr(rule, "func", 0) in shared
    }
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("jax._src.lax."))
    in_lax = {x.name for module in modules for x in vars(module).values() if isinstance(x, Primitive)}
    assert "sin" in elementwise & in_lax
    assert (elementwise & in_lax) - RULES.keys() <= {"from_edtype", "to_edtype", "tie"}


@from_0_12
def test_new_elementwise_ops_take_absent_lanes():
    assert_close(applying(lambda x: lax.fma(x, x, lax.sinpi(x)))(X), X * X + np.sin(np.pi * X))


@from_0_12
@pytest.mark.parametrize("target", ["tpu", "gpu"])
def test_accelerators_have_the_ops_that_jax_0_12_builds_its_functions_from(target):
    functions = jnp.sinc, lax.sinpi, lax.cospi, lax.tanpi, lambda x: jax.scipy.special.xlog1py(x, x * x)
    kernel = applying(lambda x: sum(f(x) for f in functions) + jnp.polyval(jnp.arange(3.0), x), 128)
    x = np.float32([-2.75, -1.3, -0.1, 0, 0.6, 1, 3.2])
    turns = np.pi * x.astype(float)
    wanted = np.sinc(x) + np.sin(turns) + np.cos(turns) + np.tan(turns) + x * np.log1p(x * x) + x + 2
    assert_close(kernel.on(f"{target}-interpret")(x), wanted)
    kernel.lower(x, target=target)


def test_an_op_that_only_wraps_others_takes_absent_lanes():
    assert_close(applying(lax.composite(lambda x: 2 * jax.device_put(x), "tests.double"))(X), 2 * X)


def test_a_body_may_close_over_a_key():
    key = jax.random.key(3)
    assert_close(applying(lambda x: x + jax.random.uniform(key))(X), X + np.asarray(jax.random.uniform(key)))


def test_an_empty_array_is_unwritten():
    with refused(sp.UninitializedError, "an empty array"):
        applying(lambda x: x + lax.empty(x.shape, x.dtype))(X)
    assert_close(applying(lambda x: jnp.where(jnp.arange(4) < 9, x, lax.empty(x.shape, x.dtype)))(X), X)


def test_a_platform_dependent_with_no_default_is_refused():
    with refused(sp.TargetError, "`platform_dependent` with no default", at="platform_dependent"):
        applying(lambda x: lax.platform_dependent(x, cpu=jnp.abs, tpu=jnp.negative))(X)


@pytest.mark.parametrize("target", ["tpu", "gpu"])
def test_an_accelerator_refuses_an_accuracy(target):
    kernel = applying(lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST), 128)
    with refused(sp.TargetError, "`accuracy` of `exp`", at="lax.exp"):
        kernel.lower(numbers(128), target=target)


@from_0_12
def test_a_reduction_that_fixes_its_order_is_refused():
    from jax._src.reduction_order import ReductionOrder

    with refused(sp.TargetError, "`reduction_order`", at="lax.reduce_sum"):
        applying(lambda x: lax.reduce_sum(x, [0], reduction_order=ReductionOrder.linear))(X)


@pytest.mark.skipif(not hasattr(sp, "RevisitMode"), reason="JAX has no `RevisitMode`")
def test_an_output_that_asks_to_be_revisited_is_handed_to_jax():
    spec = sp.BlockSpec((8,), lambda i: (i % 2,), pipeline_mode=sp.Buffered(2, revisit=sp.RevisitMode.ANY))
    call = sp.pallas_call(lambda o: o.set(jnp.ones(8)), jax.ShapeDtypeStruct((16,), np.float32), grid=4, out_specs=spec)
    with refused(sp.TargetError, "only JAX can run"):
        call.explain()
