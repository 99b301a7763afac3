"""What checking costs: a large grid while tracing, and a plain call beside a jitted one.

python benchmarks/checking.py
"""

import time

import jax
import jax.numpy as jnp
from six_kernels import axpy, matmul
from timing import best_of, header, row

import safepallas as sp


def milliseconds_to_lower(size):
    square, start = jax.ShapeDtypeStruct((size, size), jnp.float32), time.perf_counter()
    try:
        matmul.lower(square, square, target="tpu")
        outcome = "lowered"
    except sp.ShapeError:
        outcome = "refused"
    return outcome, 1e3 * (time.perf_counter() - start)


if __name__ == "__main__":
    print(f"jax {jax.__version__}")
    header("Matmul for TPU: programs", "outcome", "milliseconds")
    for size in (16_300, 40_900, 50_000):
        row(f"{sp.cdiv(size, 128) ** 3:,}", *milliseconds_to_lower(size))
    header("axpy on 8 x 8: plain call, microseconds", "jitted")
    row(*(1e6 * seconds for seconds in best_of([axpy, jax.jit(axpy)], [jnp.ones((8, 8))] * 2, 500)))
