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
from safepallas.backends import NO_FAULT, cpu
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


def _run(kernel, arguments, change, plain):
    launch, arrays = kernel.prepared(tuple(arguments), {})
    checked = plan(launch.program, on_device=False)
    program = change(checked.program)
    run = jax.jit(lambda *arrays: cpu.run(program, [*launch.before(*arrays), *program.constants], plain=plain))
    outputs, record = run(*arrays)
    if record is not None and record[0] != NO_FAULT:
        raise checked.error(record)
    return launch.after(outputs)


def _shuffled(kernel, arguments):
    """The plain loop with its parallel programs in another order, and finite garbage in place of the usual."""
    rng = np.random.default_rng(0)
    garbage = lambda shape, dtype: jnp.asarray(rng.integers(-99, 99, shape) * rng.integers(2, size=shape)).astype(dtype)
    with ExitStack() as patches:
        for module in (cpu.body, cpu.runtime, cpu.tiling, cpu.windows):
            patches.enter_context(mock.patch.object(module, "hostile", garbage))
        return _run(kernel, arguments, _backwards, plain=True)


def _chunked(kernel, arguments):
    """The fast strategies with so small a cache that they cut these arrays into chunks, as they do large ones."""
    with mock.patch.object(cpu.budgets, "IN_CACHE", 12):
        return _run(kernel, arguments, lambda program: program, plain=False)


_FROM_INSIDE = {"chunked": _chunked, "shuffled": _shuffled}
"""These ways reach into the CPU runtime, and so run one element of a `vmap`."""
WAYS = ["cpu", "plain", *_FROM_INSIDE, "tpu-interpret", "gpu-interpret"]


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

    def _mapped(self, kernel):
        given = zip(self.inputs, zip(*map(self._arguments, range(self.draft.copies))))
        arguments = [own[0] if ref.mapped is None else np.stack(own, ref.mapped) for ref, own in given]
        return jax.vmap(kernel, tuple(ref.mapped for ref in self.inputs))(*arguments)

    def run(self, way):
        if way == "checks":
            self.kernel.prepared(tuple(self._arguments(0)), {})
            return
        is_mapped = self.draft.copies and way not in _FROM_INSIDE
        if way in _FROM_INSIDE:
            outputs = _FROM_INSIDE[way](self.kernel, self._arguments(0))
        else:
            kernel = plainly(self.kernel) if way == "plain" else self.kernel.on(way)
            outputs = self._mapped(kernel) if is_mapped else kernel(*self._arguments(0))
        for ref, got, wanted in zip(self.draft.outputs, jax.tree.leaves(outputs), self.wanted, strict=True):
            got, wanted = np.asarray(got, np.float64), wanted if is_mapped else wanted[0]
            if got.shape != wanted.shape or not (abs(got - wanted) <= ref.tolerance).all():
                with np.printoptions(threshold=60, linewidth=120):
                    raise WrongAnswer(f"`{ref.name}` is\n{got}\nand NumPy gives\n{wanted}")
