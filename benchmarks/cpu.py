"""The CPU runtime, all checks on, beside Pallas's two interpreters and jitted `jnp`.

python benchmarks/cpu.py           everything
python benchmarks/cpu.py --quick   without JAX's TPU interpreter, which takes most of the time
"""

import sys
from functools import partial
from statistics import geometric_mean

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from six_kernels import BENCHMARKS
from timing import best_of, header, row, seconds

import safepallas as sp

WAYS = ("typed", "`sp.pallas_call`", "`jnp`", "`interpret=True`", "TPU interpreter")


def measure(benchmark, rows, quick):
    """The time of the first call, and the least of the later ones, for each way."""
    raw = lambda call: jax.jit(partial(benchmark.raw, call, rows=rows))
    functions = [jax.jit(benchmark.with_rows(rows)), raw(sp.pallas_call), jax.jit(benchmark.plain)]
    functions += [raw(partial(pl.pallas_call, interpret=mode)) for mode in (True, pltpu.InterpretParams())[: 2 - quick]]
    arguments = benchmark.arguments()
    first = [seconds(function, *arguments) for function in functions]
    for function in functions[:4]:
        np.testing.assert_allclose(function(*arguments), functions[2](*arguments), rtol=1e-3, atol=1e-3)
    return first, best_of(functions[:4], arguments, 25) + best_of(functions[4:], arguments, 1)


def compare(rows, quick):
    print(f"\njax {jax.__version__}; blocks of {rows} x 128; milliseconds")
    header("Kernel", *WAYS[: 5 - quick], "first call: typed", "`sp.pallas_call`", "`interpret=True`")
    results = []
    for name, benchmark in BENCHMARKS.items():
        first, later = measure(benchmark, rows, quick)
        results.append([*later, first[0], first[1], first[3]])
        row(name, *(1e3 * time for time in results[-1]))
    means = [geometric_mean(column) for column in zip(*results)]
    titles = ["time / `jnp`", "speed / `interpret=True`", "speed / TPU interpreter"][: 3 - quick]
    header("Geometric mean", *titles, "first call / `interpret=True`")
    for way in (0, 1):
        row(
            WAYS[way], means[way] / means[2], *(other / means[way] for other in means[3:-3]), means[way - 3] / means[-1]
        )


if __name__ == "__main__":
    for rows in (128, 16):
        compare(rows, "--quick" in sys.argv)
