"""What skipped steps cost: the gallery's attention kernels on full sequences, and on sequences a quarter full.

python -m benchmarks.skipping      from the repository's root
"""

import itertools
from functools import partial

import jax
import numpy as np
from jax.extend import core

from benchmarks.timing import best_of, header, row
from examples.gallery.flash_attention import flash_attention
from examples.gallery.paged_attention import paged_attention


def _run_until(name, closed, arguments):
    """The params and the inputs of a jaxpr's first equation with this primitive."""
    number, eqn = next((n, eqn) for n, eqn in enumerate(closed.eqns) if eqn.primitive.name == name)
    start = closed.jaxpr.replace(eqns=closed.eqns[:number], outvars=eqn.invars, effects=core.no_effects)
    return eqn.params, jax.jit(partial(jax.core.eval_jaxpr, start, closed.consts))(*arguments)


def fetches(kernel, *arguments):
    """For each blocked input of the call emitted for TPU, the blocks that its pipeline fetches, in order.

    This runs the call's own index maps over its grid. The pipeline fetches when an index differs from the last step's.
    """
    params, inputs = _run_until("safepallas", jax.make_jaxpr(kernel.on("tpu"))(*arguments), arguments)
    params, inputs = _run_until("pallas_call", params["emitted"], inputs)
    mapping = params["grid_mapping"]

    @jax.jit
    def indices(tables, steps):
        refs = [jax.new_ref(table) for table in tables]
        maps = [core.jaxpr_as_fun(block.index_map_jaxpr) for block in mapping.block_mappings[: mapping.num_inputs]]
        return jax.lax.map(lambda ids: [index_map(*ids, *refs) for index_map in maps], steps)

    steps = list(np.indices(mapping.grid, np.int32).reshape(len(mapping.grid), -1))
    found = indices(inputs[: mapping.num_index_operands], steps)
    return [[index for index, _ in itertools.groupby(zip(*(x.tolist() for x in one)))] for one in found]


def _normal(*shapes):
    return [jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes)]


def main():
    table = np.random.default_rng(0).permutation(8 * 128).reshape(8, 128).astype(np.int32)
    prefill = _normal((2, 8, 2000, 128), (2, 2, 2000, 128), (2, 2, 2000, 128))
    decode = [*_normal((8, 4, 8, 128), (4, 8 * 128, 32, 128), (4, 8 * 128, 32, 128)), table]
    header("kernel", "full, ms", "a quarter, ms", "ratio", "blocks of `k` fetched on TPU, full", "a quarter")
    for kernel, arrays, longest, pages in ((flash_attention, prefill, 2000, 1), (paged_attention, decode, 4096, 4)):
        lengths = [np.full(len(arrays[0]), n, np.int32) for n in (longest, longest // 4)]
        calls = [partial(kernel.on("cpu"), *arrays, n) for n in lengths]
        full, quarter = best_of(calls, (), rounds=6)
        counts = [sum(map(len, fetches(kernel, *arrays, n)[1 : 1 + pages])) for n in lengths]
        row(f"`{kernel.__name__}`", 1000 * full, 1000 * quarter, quarter / full, *counts)


if __name__ == "__main__":
    main()
