"""JAX's own TPU kernels with their module's `pl` replaced by safepallas, beside JAX's TPU interpreter.

python benchmarks/shipped.py
"""

import contextlib
import importlib
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

import safepallas as sp

_SPLASH, _PAGED = "splash_attention.splash_attention_kernel", "paged_attention.paged_attention_kernel"


def module(name):
    return importlib.import_module(f"jax.experimental.pallas.ops.tpu.{name}")


@contextlib.contextmanager
def using(library):
    with contextlib.ExitStack() as stack:
        for name in ("matmul", "flash_attention", _SPLASH, "megablox.gmm", _PAGED):
            stack.enter_context(mock.patch.object(module(name), "pl", library))
        stack.callback(jax.clear_caches)  # the kernels are jitted, and must be traced again with each library
        jax.clear_caches()
        yield


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32) * 0.3) for shape in shapes]


def causal(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), q @ k.mT, -jnp.inf)) @ v


def gradient(case):
    def build():
        function, reference, arguments, tolerance = case()
        of = lambda f: jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2))
        return of(function), of(reference), arguments, tolerance

    return build


def matmul():
    kernel = partial(module("matmul").matmul, block_shape=(128, 128), block_k=128)
    return kernel, jnp.matmul, normal((512, 512), (512, 512)), 1e-4


def flash():
    return (
        partial(module("flash_attention").flash_attention, causal=True),
        causal,
        normal(*[(1, 2, 512, 128)] * 3),
        1e-3,
    )


def splash():
    masks = module("splash_attention.splash_attention_mask")
    kernel = module(_SPLASH).make_splash_mha_single_device(masks.MultiHeadMask([masks.CausalMask((512, 512))] * 2))
    return lambda *xs: kernel(*xs), causal, normal(*[(2, 512, 128)] * 3), 1e-3


def grouped():
    def reference(x, weights, sizes):
        return jnp.einsum("mk,mkn->mn", x, jnp.repeat(weights, sizes, 0, total_repeat_length=len(x)))

    return (
        module("megablox.gmm").gmm,
        reference,
        [*normal((512, 300), (4, 300, 200)), jnp.array([100, 0, 290, 122])],
        1e-4,
    )


def paged():
    def reference(q, k, v, lengths, pages):
        k, v = (jnp.repeat(x[:, pages].reshape(2, 3, -1, 128), 4, 0) for x in (k, v))
        scores = jnp.where(jnp.arange(128) < lengths[:, None, None], jnp.einsum("bhd,hbtd->bht", q, k), -jnp.inf)
        return jnp.einsum("bht,hbtd->bhd", jax.nn.softmax(scores), v)

    pages = jnp.asarray(np.random.default_rng(0).permutation(24).reshape(3, 8), jnp.int32)
    arguments = [*normal((3, 8, 128), *[(2, 24, 16, 128)] * 2), jnp.array([128, 5, 70]), pages]
    return partial(module(_PAGED).paged_attention, pages_per_compute_block=2), reference, arguments, 1e-2


SHIPPED = {
    "matmul": matmul,
    "flash attention": flash,
    "flash attention, gradient": gradient(flash),
    "splash attention": splash,
    "splash attention, gradient": gradient(splash),
    "megablox gmm": grouped,
    "paged attention": paged,
}
"""Each gives the kernel, a reference, arguments and a tolerance."""


def main():
    from timing import best_of, header, row, seconds

    print(f"jax {jax.__version__}; milliseconds")
    header("Kernel", "safepallas", "TPU interpreter", "speed-up", "first call: safepallas", "TPU interpreter")
    for name in sys.argv[1:] or SHIPPED:
        times = []
        for context, rounds in ((using(sp), 20), (pltpu.force_tpu_interpret_mode(), 2)):
            with context:
                function, _, arguments, _ = SHIPPED[name]()
                function = jax.jit(function)
                times.append((seconds(function, *arguments), *best_of([function], arguments, rounds)))
        (first, ours), (their_first, theirs) = times
        row(name, 1e3 * ours, 1e3 * theirs, theirs / ours, 1e3 * first, 1e3 * their_first)


if __name__ == "__main__":
    main()
