"""Runs a Program whose `python` ops add to its body while it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from safepallas import _jax
from safepallas.backends import cpu
from safepallas.backends.cpu.body import RANDOM_STATE, Body
from safepallas.backends.emitter import Array
from safepallas.checks.bounds import Bounds
from safepallas.checks.misuse import check_stores_to_inputs
from safepallas.eager.passes import History, Masking, Padding, Undecided
from safepallas.errors import SafetyError
from safepallas.ir import numerics
from safepallas.ir.builder import Builder
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import BOOL, INT, Atom, Const, Op, Program, Var, View, const
from safepallas.ir.prune import computing, placement
from safepallas.masking.facts import real

_one_program_p = Primitive("one_program")
_one_program_p.multiple_results = True
_one_program_p.def_impl(lambda *inputs, run: run(*inputs))


class Stepper(Body):
    """A `python` op is `params["call"](stepper)`, which may `extend` the body and `show` its values."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.placing = computing(program, placement(program))
        placed = {op.view.buffer for op in self.placing if op.views}
        tables = [o.buffer for o in program.operands if o.table and not (program.typed or o.buffer in placed)]
        self.writable = [*(operand.buffer for operand in program.outputs), *program.scratch, *tables]
        # These store nothing. They tell the passes what the body may write.
        idle = (
            Op("store", (const(False, BOOL, one.shape), const(0, one.dtype, one.shape)), views=(View.of(one),))
            for one in self.writable
        )
        self.program, self.history = replace(program, body=(*program.body, *idle)), History()
        self.buffers = [*program.operand_of, *program.scratch]
        self.passes: list[Rewriter] = []

    def launch(self, arguments: Sequence[Array]) -> list[Array]:
        """The CPU runtime walks the grid, and hands each program's blocks to `_one_program`."""
        program, b = self._checked(), Builder()
        b.restart(computing(program, placement(program)))
        inputs = (*(b.load(View.of(buffer)) for buffer in self.buffers), *(axis.id for axis in program.axes))
        outputs = tuple(Var(buffer.shape, buffer.dtype) for buffer in self.writable)
        b.append(Op("one_program", inputs, outputs, {"primitive": _one_program_p, "run": self._one_program}))
        for buffer, value in zip(self.writable, outputs):
            b.store(View.of(buffer), value)
        self.held = {RANDOM_STATE: jnp.zeros(2, "uint32")}
        arguments = [*map(jnp.asarray, (*arguments, *program.constants))]
        with jax.disable_jit():
            return cpu.run(replace(program, body=tuple(b.ops), scratch=self.program.scratch), arguments, plain=True)[0]

    def _checked(self) -> Program:
        """Starts the passes afresh, and takes the ops around the body through them."""
        program = (masking := Masking(self.program, self.history, self._evaluate)).rewrite()
        self.passes = [masking]
        if "padding" not in program.unchecked:
            self.passes.append(Padding(program, Undecided(), self.history))
            program = self.passes[-1].rewrite()
        self.passes.append(Bounds(program, Undecided()))
        self.masking = masking
        return self.passes[-1].rewrite()

    def _one_program(self, *inputs: Array) -> list[Array]:
        program = self._checked()
        self.env = dict(zip((axis.id for axis in program.axes), inputs[len(self.buffers) :]))
        with jax.disable_jit(False):
            kept = {one: self.held.get(one, np.zeros(one.shape, one.dtype)) for one in (*program.scratch, RANDOM_STATE)}
            self.held = kept | dict(zip(self.buffers, inputs))
            self.run(program.body)
        return [self.held[buffer] for buffer in self.writable]

    # Ops that arrive as the program runs

    def _flush(self) -> None:
        """Takes what each pass has built through those after it, and runs the result."""
        ops: list[Op] = []
        for one in self.passes:
            one.run(ops)
            ops, one.b.ops = one.b.ops, []
        self.run(ops)

    def _evaluate(self, masked: Atom) -> Array:
        self._flush()
        for one in self.passes[1:]:
            masked = one.read(masked)
        return self.read(masked)

    def extend(self, ops: Sequence[Op]) -> None:
        """Masks, checks and runs ops that the importer has built."""
        errors: list[SafetyError] = []
        check_stores_to_inputs(replace(self.program, body=(*self.placing, *ops)), errors)
        self.masking.run(ops)
        # A raw kernel that masking refuses may be right as it stands. If it is not, the padding check will say so.
        errors += self.masking.errors if self.program.typed and "padding" not in self.program.unchecked else []
        if errors:
            raise errors[0]
        self._flush()

    def show(self, atom: Atom) -> Array:
        """A new array with the value, and in its absent lanes NaN or the least integer."""
        value, present = self._evaluate(self.masking.read(atom)), real(self.masking.of(atom).extents)
        if _jax.is_key(atom.dtype):
            return jnp.copy(value)
        mask = self._evaluate(self.masking.lanes.mask(present, atom.shape))
        unset = np.nan if numerics.is_float(atom.dtype) else numerics.identity("max", atom.dtype).value
        return jax.device_put(np.where(mask, value, np.array(unset, atom.dtype)))

    # Rules

    def constant(self, atom: Const) -> Array:
        return np.broadcast_to(atom.value, atom.shape)

    def step(self, op: Op) -> None:
        """Most ops are on masks and positions. NumPy has nothing to compile for those."""
        if op.name in numerics.ELEMENTWISE and all(x.dtype in (BOOL, INT) for x in (*op.inputs, op.output)):
            inputs = [np.asarray(self.read(x)) for x in op.inputs]
            self.env[op.output] = numerics.evaluate(op.name, inputs, op.output.dtype)
        else:
            self.held |= {view.buffer: jnp.asarray(self.held[view.buffer]) for view in op.views if not view.is_whole}
            super().step(op)

    def default(self, op: Op, *inputs: Array) -> Array:
        try:
            return super().default(op, *inputs)
        except NotImplementedError:  # Pallas's own primitives can only be compiled
            return jax.jit(partial(super().default, op))(*inputs)

    def on_atomic(self, op: Op, mask: Array, value: Array) -> None:
        super().on_atomic(op, mask, jnp.asarray(value))

    def on_python(self, op: Op) -> None:
        for one in self.passes:
            one.b.restart([])  # what it has built may not have run yet
        op.params["call"](self)
        self._flush()

    def on_cond(self, op: Op, which: Array) -> None:
        self.run(op.regions[int(which)])

    def on_guard(self, op: Op, failed: Array, *numbers: Array) -> None:
        if failed:
            axes = self.program.axes
            raise op.params["fault"].at(axes, [int(self.env[axis.id]) for axis in axes], [int(n) for n in numbers])

    def _on_host(self, primitive: Any, params: Mapping[str, Any], values: Sequence[Array]) -> None:
        primitive.impl(*values, **params)
