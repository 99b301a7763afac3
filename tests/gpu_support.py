"""What the GPU tests share."""

import contextlib
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_emulator import emulated, emulated_kernel
from jax.experimental.pallas import mosaic_gpu as plgpu

import safepallas as sp
from safepallas.backends.gpu import h100

__all__ = ["emulated_kernel", "plgpu"]

_RUNS = itertools.count()


def _has_hopper():
    try:
        return jax.devices("cuda")[0].compute_capability == "9.0"
    except RuntimeError:
        return False


needs_compiler = pytest.mark.skipif(h100.missing_compiler() is not None, reason=str(h100.missing_compiler()))
needs_gpu = pytest.mark.skipif(not _has_hopper(), reason="there is no H100 here")

THOROUGH = bool(os.environ.get("GPU_THOROUGH"))
"""Set it to try more shapes and more random kernels, and to run every test in the interpreter as well."""

_COMPILED = [pytest.param("emulator", marks=needs_compiler), pytest.param("hardware", marks=needs_gpu)]
every_way = pytest.mark.parametrize("way", ["interpreter", *_COMPILED])
"""JAX's interpreter runs the twins of the inline primitives. The other two ways run the compiled code."""
best_ways = every_way if THOROUGH or h100.missing_compiler() else pytest.mark.parametrize("way", _COMPILED)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


@contextlib.contextmanager
def on_device(way):
    """For the interpreter it also turns XLA's optimisations off, since compiling takes longer than running."""
    jax.config.update("jax_disable_most_optimizations", way == "interpreter")
    try:
        with jax.default_device(jax.devices("cuda" if way == "hardware" else "cpu")[0]):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


def emulate(kernel, *args, **static):
    """The kernel's results by the emulator, and what was compiled."""
    with emulated() as log, on_device("emulator"):
        fresh = kernel.on("gpu-interpret", chip=f"emulator {next(_RUNS)}")  # no cache has a call for this target
        results = jax.tree.map(np.asarray, fresh(*args, **static))
    return results, log[-1]


def run(way, kernel, *args, **static):
    if way == "emulator":
        return emulate(kernel, *args, **static)[0]
    with on_device(way):
        return jax.tree.map(np.asarray, kernel.on("gpu" if way == "hardware" else "gpu-interpret")(*args, **static))


def assert_same(got, want, tolerance=1e-5, name=""):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if jnp.issubdtype(want.dtype, jnp.floating):
        tolerance = max(tolerance, float(jnp.finfo(want.dtype).eps)) if tolerance else 0
        got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


def check_functions(way, functions, *args, tolerance=1e-5):
    """Computes each named function of the arrays in one kernel, and compares with what XLA gives."""
    with on_device("interpreter"):
        want = jax.jit(lambda *args: [function(*args) for function in functions.values()])(*args)

    def body(*refs):
        for function, out in zip(functions.values(), refs[len(args) :]):
            out[...] = function(*(ref[...] for ref in refs[: len(args)]))

    call = sp.pallas_call(body, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in want])
    for name, got, expected in zip(functions, run(way, call, *args), want):
        assert_same(got, expected, tolerance, name)
