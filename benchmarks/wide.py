"""Every conformance and gallery kernel, through each way in, at three sizes and three blocks.

python benchmarks/wide.py [kernel ...]

A kernel's raw twin is the masked `pallas_call` that it emits for TPU. The twin is timed under `interpret=True`, and
through `sp.pallas_call`. One tiled axis is stretched to make the larger sizes, and its block is scaled.
"""

import gc
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from timing import best_of, header, row, seconds

import safepallas as sp
from safepallas.backends.tpu import call as emitter
from safepallas.checks.faults import CHECKS
from safepallas.targets import Target

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("", "tests")]
from gallery_cases import GALLERY
from kernels import CASES

SIZES = {"tiny": 0, "usual": 300_000, "10x": 3_000_000}
"""The elements of the largest array; 0 leaves the test's own shape."""
RUNS = (("tiny", 1), ("usual", 1 / 8), ("usual", 8), ("usual", 1), ("10x", 1))
"""Each size, and what its block is scaled by."""
WAYS = "plain", "`jit`", "`vmap`", "`sp.pallas_call`", "`interpret=True`"
GOALS = 1, 1, 1, 1.5, 15, 3
"""For each ratio of the summary."""
KERNELS = {name: (case.kernel, case.arguments(case.sizes("ragged")), {}) for name, case in CASES.items()}
KERNELS |= {f"gallery {name}": (case.kernel, case.arguments, case.statics) for name, case in GALLERY.items()}


def dims_along(kernel, axis):
    named = ([name.lstrip("#") for name in ref.axes] for ref in kernel.signature.inputs)
    return [axes.index(axis) if axis in axes else None for axes in named]


def stretched(kernel, arguments, statics, elements):
    """The first tiled axis of the inputs that skips no steps, and the arguments repeated along it."""
    options = kernel.options
    tiled = sorted(options.block, key=lambda axis: (axis in options.steps, options.block[axis] is None))
    axis = next(axis for axis in tiled if any(dim is not None for dim in dims_along(kernel, axis)))
    dims = dims_along(kernel, axis)
    outputs = jax.tree.leaves(jax.eval_shape(partial(kernel, **statics), *arguments))
    factor = max(1, elements / max(np.size(x) for x in (*arguments, *outputs)))
    grow = lambda x, dim: np.take(x, np.arange(int(x.shape[dim] * factor)), dim, mode="wrap")
    return axis, [jnp.asarray(x if dim is None else grow(np.asarray(x), dim)) for x, dim in zip(arguments, dims)]


def twin(kernel, library, arguments, statics):
    """It has no run-time guards, and is masked beforehand, so that it pays only for what a raw kernel would."""
    fresh = kernel.replace(unchecked=CHECKS)
    fresh.target = Target("tpu-interpret", interpreter=True)
    fresh.target.plan(fresh.prepared(tuple(arguments), statics)[0].program)

    def call(*arguments):
        with mock.patch.object(emitter, "pl", library):
            return fresh(*arguments, **statics)

    return jax.jit(call)


class Result(NamedTuple):
    first: list[float]
    later: list[float]
    """Seconds, for each of the `WAYS`."""
    memory: float
    """The peak that XLA plans, over the size of the arguments and results."""


def measure(kernel, arguments, statics):
    """`vmap` is over two copies, and its later calls are given for one."""
    fresh = lambda: partial(kernel.replace(), **statics)
    doubled = [jnp.stack([x, x]) for x in arguments]
    mapped = jax.jit(jax.vmap(fresh()))
    ways = [fresh(), jax.jit(fresh()), lambda *_: mapped(*doubled)]
    ways += [twin(kernel, library, arguments, statics) for library in (sp, jax.experimental.pallas)]
    gc.collect()
    gc.freeze()  # or one first call would pay for walking all that the earlier ones left
    first = [seconds(way, *arguments) for way in ways]
    later = best_of(ways, arguments, 8 if first[-1] < 1 else 2)
    later[2] /= 2
    memory = ways[1].lower(*arguments).compile().memory_analysis()
    return Result(
        first, later, 1 + memory.temp_size_in_bytes / (memory.argument_size_in_bytes + memory.output_size_in_bytes)
    )


def summarize(results):
    growth = {
        (name, block): results[name, "10x", block].later[1] / r.later[1]
        for (name, size, block), r in results.items()
        if size == "usual" and (name, "10x", block) in results
    }
    ratios = {
        f"{way} / `interpret=True`": {key: r.later[number] / r.later[-1] for key, r in results.items()}
        for number, way in list(enumerate(WAYS))[1:-1]
    }
    ratios["first call of `jit` / `interpret=True`"] = {key: r.first[1] / r.first[-1] for key, r in results.items()}
    ratios["10x / usual, under `jit`"] = growth
    ratios["peak memory / arrays, at 10x"] = {key: r.memory for key, r in results.items() if key[1] == "10x"}
    header("Ratio", "geometric mean", "worst", "where", "goal", "rows that miss it")
    for (title, found), goal in zip(ratios.items(), GOALS, strict=True):
        worst, missed = max(found, key=found.get), sum(ratio > goal for ratio in found.values())
        row(title, geometric_mean(found.values()), found[worst], ", ".join(worst), goal, f"{missed} of {len(found)}")
    extra = [1e6 * (r.later[0] - r.later[1]) for (_, size, _), r in results.items() if size == "tiny"]
    header("Plain call less `jit` on tiny shapes, microseconds: median", "worst")
    row(median(extra), max(extra))


def main():
    print(f"jax {jax.__version__}; milliseconds, with the first call in brackets")
    header("Kernel", "size", "block", *WAYS)
    results = {}
    for name in sys.argv[1:] or KERNELS:
        kernel, example, statics = KERNELS[name]
        for size, scale in RUNS:
            axis, arguments = stretched(kernel, example, statics, SIZES[size])
            usual = kernel.options.block[axis]
            block = usual and max(8, int(usual * scale))
            if scale == 1 or block != usual:
                result = results[name, size, f"{axis}={block}"] = measure(
                    kernel.replace(block={axis: block}), arguments, statics
                )
                times = (f"{1e3 * later:.3f} ({1e3 * first:.0f})" for first, later in zip(result.first, result.later))
                row(name, size, f"`{axis}={block}`", *times)
    summarize(results)


if __name__ == "__main__":
    main()
