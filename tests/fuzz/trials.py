"""Builds a drafted kernel with safepallas, and runs it in each of the ways that must agree with the model."""

import linecache
import math
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
from helpers import plainly
from jax import lax
from jax.experimental.pallas import tpu as pltpu

import safepallas as sp
from fuzz import model
from safepallas.backends import NO_FAULT, cpu
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import INT, Var
from safepallas.plan import plan


def _merge(x, axis):
    return x.reshape(*x.shape[: axis - 1], math.prod(x.shape[axis - 1 : axis + 1]), *x.shape[axis + 1 :])


def _scan(step, x, axis):
    rows = jnp.moveaxis(x, axis, 0)
    return lax.scan(lambda carry, row: (step(carry, row),) * 2, jnp.ones_like(rows[0]), rows)


def _while_loop(count, step, carry):
    return lax.while_loop(lambda state: state[0] != count, lambda state: (state[0] + 1, step(*state)), (0, carry))[1]


def _store(ref, value):
    ref[...] = jnp.broadcast_to(value, ref.shape).astype(ref.dtype)


def _body(draft, step, is_last):
    scope = {
        "jnp": jnp,
        "lax": lax,
        "sp": sp,
        "step": step,
        "is_last": is_last,
        "cast": jnp.astype,
        "everything": lambda ref: ref[...],
        "merge": _merge,
        "padded": lambda ref: ref[...],
        "positions": lambda x, axis: lax.broadcasted_iota(np.int32, x.shape, axis),
        "scan": _scan,
        "softmax": jax.nn.softmax,
        "store": _store,
        "while_loop": _while_loop,
    }
    name = f"seed_{draft.seed}.py"
    linecache.cache[name] = len(draft.source), None, draft.source.splitlines(True), name
    exec(compile(draft.source, name, "exec"), scope)
    return scope["body"]


def _halo(axis, before, after, width):
    return {axis: eval(f"lambda {axis}: sp.ds({axis} * {width} - {before}, {width + before + after})")}


def _typed(draft):
    body = _body(draft, sp.program_id, sp.is_last)
    body.__annotations__ = {r.name: jaxtyping.Shaped[getattr(sp, r.kind), " ".join(r.axes)] for r in draft.refs}
    return sp.safe_kernel(
        body,
        block=draft.block,
        init={ref.name: ref.init for ref in draft.refs if ref.init is not None},
        dtype={ref.name: jnp.dtype(ref.dtype) for ref in draft.refs if "In" not in ref.kind},
        window={ref.name: _halo(*ref.halo, draft.block[ref.halo[0]]) for ref in draft.refs if ref.halo},
        steps=dict.fromkeys(draft.backwards, reversed),
    )


def _raw(draft):
    order, out = list(draft.grid), draft.output
    step = lambda axis: sp.program_id(order.index(axis))
    body = _body(draft, step, lambda axis: step(axis) == draft.grid[axis] - 1)
    inputs = [ref for ref in draft.refs if "In" in ref.kind]

    def kernel(*refs):
        named = dict(zip([ref.name for ref in (*inputs, *draft.refs[draft.refs.index(out) :])], refs))

        @sp.when(sum(map(step, draft.sequential)) == 0)
        def _():
            for ref in draft.refs:
                if ref.init is not None or ref.kind == "InOut":
                    _store(named[ref.name], refs[len(inputs) - 1][...] if ref.init is None else ref.init)

        body(*(named[ref.name] for ref in draft.refs))

    def spec(ref):
        shape = [draft.block.get(axis, draft.sizes[axis]) for axis in ref.axes]
        return sp.BlockSpec(shape, lambda *ids: tuple(dict(zip(order, ids)).get(axis, 0) for axis in ref.axes))

    return sp.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(draft.shape(out), out.dtype),
        grid=tuple(draft.grid.values()),
        in_specs=[spec(ref) for ref in inputs],
        out_specs=spec(out),
        scratch_shapes=[
            pltpu.VMEM(tuple(dim.width for dim in draft.dims(ref.axes)), jnp.dtype(ref.dtype))
            for ref in draft.refs
            if ref.kind == "Scratch"
        ],
    )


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
    program = change(plan(launch.program, on_device=False).program)
    run = jax.jit(lambda *arrays: cpu.run(program, [*launch.before(*arrays), *program.constants], plain=plain))
    [output], record = run(*arrays)
    assert record is None or record[0] == NO_FAULT
    return output


def _shuffled(kernel, arguments):
    """The plain loop with its parallel programs in another order, and finite garbage in place of the usual."""
    rng = np.random.default_rng(0)
    garbage = lambda shape, dtype: jnp.asarray(rng.integers(-99, 99, shape) * rng.integers(2, size=shape)).astype(dtype)
    with mock.patch.object(cpu.body, "hostile", garbage), mock.patch.object(cpu.runtime, "hostile", garbage):
        return _run(kernel, arguments, _backwards, plain=True)


def _chunked(kernel, arguments):
    """The fast strategies with so small a cache that they cut these arrays into chunks, as they do large ones."""
    with mock.patch.object(cpu.widening, "IN_CACHE", 12):
        return _run(kernel, arguments, lambda program: program, plain=False)


WAYS = {
    "plain": lambda kernel, arguments: plainly(kernel)(*arguments),
    "cpu": lambda kernel, arguments: kernel.on("cpu")(*arguments),
    "chunked": _chunked,
    "shuffled": _shuffled,
    "tpu-interpret": lambda kernel, arguments: kernel.on("tpu-interpret")(*arguments),
    "gpu-interpret": lambda kernel, arguments: kernel.on("gpu-interpret")(*arguments),
}


class Trial:
    def __init__(self, draft):
        self.draft, self.wanted = draft, model.expected(draft, {"merge": _merge})
        self.kernel = (_typed if draft.typed else _raw)(draft)

    def run(self, way):
        if way == "checks":
            self.kernel.prepared(tuple(self.draft.arguments()), {})
            return
        got = np.asarray(WAYS[way](self.kernel, self.draft.arguments()), np.float64)
        assert got.shape == self.wanted.shape
        np.testing.assert_allclose(got, self.wanted, 0, self.draft.tolerance, False, f"{way}, {self.draft}")
