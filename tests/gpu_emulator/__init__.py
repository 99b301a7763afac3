"""Runs compiled PTX on the CPU: a witness for the inline MLIR and the barriers, which JAX's interpreter cannot be.

It models the instructions as the PTX manual describes them, and is no substitute for hardware. It raises `Fault` for
an access that is misaligned or out of bounds, for a race between threads, and for a missing fence or wait.
"""

import contextlib
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from gpu_emulator.launcher import launch
from gpu_emulator.memory import Fault
from safepallas.backends.gpu import emit, h100

__all__ = ["Fault", "emulated", "emulated_kernel"]

_KERNEL = plgpu.kernel


def emulated_kernel(body, *, out_type, log=None, **options):
    """`plgpu.kernel`, but compiled for an H100 and emulated. What it compiled is appended to `log`."""

    def call(*operands):
        refs = [number for number, x in enumerate(operands) if isinstance(x, jax.Ref)]
        arrays = [x[...] if number in refs else x for number, x in enumerate(operands)]
        outputs, tree = jax.tree.flatten(out_type)

        def pure(*arrays):
            given = [jax.new_ref(x) if number in refs else x for number, x in enumerate(arrays)]
            return _KERNEL(body, out_type=out_type, **options)(*given), [jax.freeze(given[number]) for number in refs]

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        compiled = h100.compile_for_h100(pure, *types)
        if log is not None:
            log.append(compiled)

        def run(*arrays):
            unwritten = [np.full(np.prod(x.shape, dtype=int) * x.dtype.itemsize, 255, np.uint8) for x in outputs]
            buffers = [*map(np.array, arrays), *(u.view(x.dtype).reshape(x.shape) for u, x in zip(unwritten, outputs))]
            launch(compiled, buffers)
            return buffers[len(arrays) :], [buffers[number] for number in refs]

        results, changed = jax.pure_callback(run, (outputs, [types[number] for number in refs]), *arrays)
        for number, value in zip(refs, changed):
            operands[number][...] = value
        return tree.unflatten(results)

    return call


@contextlib.contextmanager
def emulated():
    """Kernels that are first traced for "gpu-interpret" inside this run as PTX. Yields a list of what they compile."""
    log, real = [], emit.launch
    with (
        mock.patch.object(emit, "launch", lambda plan, arguments, interpret: real(plan, arguments, False)),
        mock.patch.object(plgpu, "kernel", lambda body, **options: emulated_kernel(body, log=log, **options)),
    ):
        yield log
