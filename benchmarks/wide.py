"""Every conformance and gallery kernel, through each way in, at three sizes and two blocks.

python benchmarks/wide.py [kernel ...]

A kernel's raw twin is the masked `pallas_call` that it emits for TPU. The twin is timed under `interpret=True`, and
through `sp.pallas_call`. One tiled axis is stretched to make the larger sizes, and narrowed to make the small block.
"""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from timing import best_of, header, row, seconds

import safepallas as sp
from safepallas.backends.tpu import call as emitter
from safepallas.targets import Target

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("", "tests")]
from gallery_cases import GALLERY
from kernels import CASES

SIZES = {"tiny": 0, "usual": 300_000, "10x": 3_000_000}
"""The elements of the largest array; 0 leaves the test's own shape."""
RUNS = (("tiny", False), ("usual", False), ("usual", True), ("10x", False))
"""Each size, and whether its block is narrowed."""
KERNELS = {name: (case.kernel, case.arguments(case.sizes("ragged")), {}) for name, case in CASES.items()}
KERNELS |= {f"gallery {name}": (case.kernel, case.arguments, case.statics) for name, case in GALLERY.items()}


def dims_along(kernel, axis):
    named = ([name.lstrip("#") for name in ref.axes] for ref in kernel.signature.inputs)
    return [axes.index(axis) if axis in axes else None for axes in named]


def stretched(kernel, arguments, statics, elements):
    """The first tiled axis of the inputs, and the arguments repeated along it."""
    tiled = sorted(kernel.options.block, key=lambda axis: kernel.options.block[axis] is None)
    axis = next(axis for axis in tiled if any(dim is not None for dim in dims_along(kernel, axis)))
    dims = dims_along(kernel, axis)
    outputs = jax.tree.leaves(jax.eval_shape(partial(kernel, **statics), *arguments))
    factor = max(1, elements / max(np.size(x) for x in (*arguments, *outputs)))
    grow = lambda x, dim: np.take(x, np.arange(int(x.shape[dim] * factor)), dim, mode="wrap")
    return axis, [jnp.asarray(x if dim is None else grow(np.asarray(x), dim)) for x, dim in zip(arguments, dims)]


def twin(kernel, library, statics):
    def call(*arguments):
        fresh = kernel.replace()
        fresh.target = Target("tpu-interpret", interpreter=True)
        with mock.patch.object(emitter, "pl", library):
            return fresh(*arguments, **statics)

    return jax.jit(call)


def measure(kernel, arguments, statics):
    """The first and the best later time of each way in. `vmap` is over two copies, and is given for one."""
    fresh = lambda: partial(kernel.replace(), **statics)
    doubled = [jnp.stack([x, x]) for x in arguments]
    mapped = jax.jit(jax.vmap(fresh()))
    ways = [fresh(), jax.jit(fresh()), lambda *_: mapped(*doubled)]
    ways += [twin(kernel, library, statics) for library in (sp, jax.experimental.pallas)]
    first = [seconds(way, *arguments) for way in ways]
    later = best_of(ways, arguments, 7)
    later[2] /= 2
    return first, later


def main():
    print(f"jax {jax.__version__}; milliseconds")
    ways = "plain", "`jit`", "`vmap`", "`sp.pallas_call`", "`interpret=True`"
    header("Kernel", "size", "block", *ways, "first call: `jit`", "`interpret=True`")
    for name in sys.argv[1:] or KERNELS:
        kernel, example, statics = KERNELS[name]
        for size, narrow in RUNS:
            axis, arguments = stretched(kernel, example, statics, SIZES[size])
            block = kernel.options.block[axis]
            if narrow and (block or 0) <= 8:
                continue
            block = max(8, block // 8) if narrow else block
            first, later = measure(kernel.replace(block={axis: block}), arguments, statics)
            row(name, size, f"{axis}={block}", *(1e3 * time for time in (*later, first[1], first[4])))


if __name__ == "__main__":
    main()
