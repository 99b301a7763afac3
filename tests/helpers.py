"""What several test files share."""

import contextlib
import linecache
import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from safepallas.targets import Target

TARGETS = ("cpu", "tpu-interpret")
ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
ATOMICS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def plainly(kernel):
    """The kernel on the CPU runtime's plain masked loop, with none of the fast strategies."""
    fixed = kernel.on("cpu")
    fixed.target = Target("cpu", plain=True)
    return fixed


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def emitted(kernel, *arguments):
    """The name of each primitive in and around the call that a kernel emits for TPU."""
    return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(kernel.on("tpu"))(*arguments).jaxpr)]


def numbers(*shape, dtype=np.float32, seed=0):
    """Negative and all different, so that a stray zero or a swapped lane shows."""
    values = -1 - np.random.default_rng(seed).permutation(int(np.prod(shape))).reshape(shape)
    return (values / (values.size if np.issubdtype(dtype, np.floating) else 1)).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def assert_close(got, wanted, tolerance=1e-5):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(np.asarray(got, np.float64), wanted, rtol=tolerance, atol=tolerance)


def assert_everywhere(kernel, arguments, wanted, **statics):
    for fixed in map(kernel.on, TARGETS):
        for got, one in zip(jax.tree.leaves(fixed(*arguments, **statics)), jax.tree.leaves(wanted), strict=True):
            assert_close(got, one)


@contextlib.contextmanager
def refused(error, *phrases, at=None):
    """The block raises exactly `error`, with every phrase in its text, and names a line that holds `at`."""
    with pytest.raises(error) as caught:
        yield
    text = str(caught.value)
    assert type(caught.value) is error, text
    assert all(phrase in text for phrase in phrases), text
    if at is not None:
        line = caught.value.line
        assert at in linecache.getline(line.file, line.number) and re.search(
            rf"\.py:{line.number}   .*{re.escape(at)}", text
        ), text
