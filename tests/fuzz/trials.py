"""Runs a drafted kernel in each of the ways that must agree with the model."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from helpers import plainly

from fuzz import model
from fuzz.builds import build, raw_order
from fuzz.emulator import emulate
from safepallas.backends import NO_FAULT, cpu
from safepallas.dispatch import kernel_p
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import INT, Var
from safepallas.plan import plan


class WrongAnswer(AssertionError):
    pass


def _backwards(program):
    """The program with each parallel axis run from its last block to its first."""
    rewriter, axes = Rewriter(program), [replace(a, id=Var((), INT)) if a.parallel else a for a in program.axes]
    for old, new in zip(program.axes, axes):
        if old.parallel:
            rewriter.env[old.id] = rewriter.b.sub(old.size - 1, new.id)
    rewriter.run(program.body)
    return rewriter.result(axes=axes)


def _emulated(call, arguments, change=lambda program: program, plain=False):
    """Traces the CPU runtime as usual, and has NumPy run the result in place of XLA."""

    def run_kernel(eqn, *arrays, program, **_):
        checked = plan(program, on_device=False)
        run = lambda *arrays: cpu.run(change(checked.program), list(arrays), plain=plain)
        outputs, record = emulate(run, *arrays, *program.constants)
        if record is not None and record[0] != NO_FAULT:
            raise checked.error(record)
        return outputs

    return emulate(call, *arguments, **{kernel_p.name: run_kernel})


def _shuffled(call, arguments):
    """The plain loop with its parallel programs in another order, and finite garbage in place of the usual."""
    rng = np.random.default_rng(0)
    garbage = lambda shape, dtype: jnp.asarray(rng.integers(-99, 99, shape) * rng.integers(2, size=shape)).astype(dtype)
    with ExitStack() as patches:
        for module in (cpu.body, cpu.runtime, cpu.tiling, cpu.windows):
            patches.enter_context(mock.patch.object(module, "hostile", garbage))
        return _emulated(call, arguments, _backwards, plain=True)


def _chunked(call, arguments):
    """The fast strategies with so little room that they cut these arrays into chunks, as they do large ones."""
    lanes = (6, 12, 30, 80)[sum(map(np.size, arguments)) % 4]
    fits = lambda program, programs=1: cpu.budgets.largest_value(program) * programs <= 2 * lanes
    with mock.patch.multiple(cpu.budgets, IN_CACHE=lanes, fits_memory=fits):
        return _emulated(call, arguments)


_IN_NUMPY = {"emulated": _emulated, "chunked": _chunked, "shuffled": _shuffled}
DEVICES = ["tpu-interpret", "gpu-interpret", "gpu"]
WAYS = [*_IN_NUMPY, "cpu", "plain", *DEVICES]


class Trial:
    def __init__(self, draft):
        self.draft, self.kernel = draft, build(draft)
        self.inputs = draft.inputs if draft.typed else raw_order(draft)
        self.flat = [draft.arguments(copy) for copy in range(draft.copies or 1)]

    def _unflattened(self, ref, x):
        parts = (self.draft.batch if axis == "batch" else [n] for axis, n in zip(ref.axes, x.shape))
        return x.reshape([n for part in parts for n in part])

    def _arguments(self, copy):
        return [self._unflattened(ref, self.flat[copy][self.draft.inputs.index(ref)]) for ref in self.inputs]

    @cached_property
    def wanted(self):
        """For each output, its value in each element of the `vmap`."""
        copies = zip(*(model.expected(self.draft, arguments) for arguments in self.flat))
        return [np.stack([self._unflattened(ref, x) for x in own]) for ref, own in zip(self.draft.outputs, copies)]

    def _call(self, kernel):
        """The function to call, and its arguments."""
        if not self.draft.copies:
            return kernel, self._arguments(0)
        given = zip(self.inputs, zip(*map(self._arguments, range(self.draft.copies))))
        arguments = [own[0] if ref.mapped is None else np.stack(own, ref.mapped) for ref, own in given]
        return jax.vmap(kernel, tuple(ref.mapped for ref in self.inputs)), arguments

    def run(self, way):
        target = way if way in DEVICES else "cpu"
        call, arguments = self._call(plainly(self.kernel) if way == "plain" else self.kernel.on(target))
        if way == "checks":
            jax.eval_shape(call, *arguments)
            return
        outputs = _IN_NUMPY[way](call, arguments) if way in _IN_NUMPY else call(*arguments)
        for ref, got, wanted in zip(self.draft.outputs, jax.tree.leaves(outputs), self.wanted, strict=True):
            got, wanted = np.asarray(got, np.float64), wanted if self.draft.copies else wanted[0]
            if got.shape != wanted.shape or not (abs(got - wanted) <= ref.tolerance).all():
                with np.printoptions(threshold=60, linewidth=120):
                    raise WrongAnswer(f"`{ref.name}` is\n{got}\nand NumPy gives\n{wanted}")
