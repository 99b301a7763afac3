"""Builds the Program of a typed kernel for one binding of its arguments."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile, product
from typing import Any

import jax
import jax.numpy as jnp

from safepallas import _jax
from safepallas.analysis.lanes import Lanes
from safepallas.body import Standing, standing_in
from safepallas.errors import RefTypeError, SafetyError, TargetError
from safepallas.ir.blocks import at_end, at_visit_end, sequential
from safepallas.ir.program import FALSE, INT, Axis, Buffer, Operand, Program, Space, Var, View
from safepallas.ir.prune import keep, needed
from safepallas.ir.source import Source, defining_line
from safepallas.refs import Scratch, SmemIn
from safepallas.trace.access import storable
from safepallas.trace.failures import translated
from safepallas.trace.importer import Importer
from safepallas.trace.memory import Unsupported
from safepallas.typed.binding import Binding
from safepallas.typed.blocks import block_at, edge_of, gather, settle
from safepallas.typed.guards import guard_empty, guard_overwrites, refuse_stores
from safepallas.typed.options import Options
from safepallas.typed.placement import Placer, Position, is_blocked, make_grid, whole_shape
from safepallas.typed.resting import Resting
from safepallas.typed.signature import Parameter, Signature


class Building:
    def __init__(self, function: Callable[..., None], signature: Signature, options: Options, binding: Binding) -> None:
        self.function, self.signature, self.options, self.binding = function, signature, options, binding
        self.grid = make_grid(signature, options, binding)
        self.refs = [ref for ref in signature.refs.values() if ref.name in binding.dims]
        self.axes = [
            # An empty sequential axis keeps one step, in which outputs take their `init`.
            Axis(name, max(size, int(name in self.grid.sequential)), Var((), INT), name not in self.grid.sequential)
            for name, size in zip(self.grid.axes, self.grid.shape)
        ]
        self.im = Importer(self.axes, Source(options.line))
        self.b = self.im.b
        tables = (ref for ref in self.refs if ref.kind is SmemIn)
        self.buffers = {ref.name: self._buffer(ref, whole_shape(ref, binding, self.grid)) for ref in tables}
        self.placer = partial(Placer, signature, options, binding, self.grid, dict(self.buffers))
        with translated(signature.line):
            self.resting = Resting.of(signature, options, self.grid, self.placer().has_steps_at)
        self.b.constant_buffers = {*self.buffers.values(), *([self.resting.buffer] if self.resting else [])}
        self.prefilled = [
            ref for ref in self.refs if ref.kind.returned and ref.name in options.init and self._is_sparse(ref)
        ]
        """The outputs that take their `init` before the call, since programs may not visit all of them."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each array as the program sees it."""

    def _is_sparse(self, ref: Parameter) -> bool:
        diagonal = any(ref.axes.count(axis) > 1 for axis in self.grid.axes)
        placed = not is_blocked(ref) or ref.name in self.options.window or diagonal
        skipping = dropwhile(lambda axis: self.options.steps.get(axis, reversed) is reversed, self.grid.axes)
        return bool(set(ref.axes) & set(self.grid.sequential if self.resting else skipping)) or placed

    def _buffer(self, ref: Parameter, shape: Iterable[int]) -> Buffer:
        return Buffer(ref.name, tuple(shape), self.binding.dtypes[ref.name], ref.kind.space, Source(ref.line))

    def initial(self, ref: Parameter, shape: Sequence[int]) -> jax.Array:
        value = self.options.init[ref.name]
        try:
            return jnp.broadcast_to(storable(ref.name, value, self.binding.dtypes[ref.name]), shape)
        except SafetyError, ValueError:
            detail = f"`{ref.name}` holds {self.binding.dtypes[ref.name]}. Give a number that it can hold."
            raise RefTypeError(f"the `init` of `{ref.name}` is {value!r}.", self.options.line, detail) from None

    def _traced(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Traces a function of pytrees of the body's values, and imports it."""
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*types)
        return jax.tree.unflatten(jax.tree.structure(result), self.im.inline(jaxpr, jax.tree.leaves(inputs)))

    # Operands

    def _operands(self, ref: Parameter, positions: list[Position]) -> list[Operand]:
        """One operand, or for a ref gathered by lists one for each combination of their entries."""
        kept = [position for position in positions if position.kind != "element"]
        buffer = self.buffers.setdefault(ref.name, self._buffer(ref, (position.size for position in kept)))
        if ref.kind is Scratch:
            return []
        given = [*(own for own in self.refs if own.kind.passed), *self.prefilled]
        returned = [own for own in self.refs if own.kind.returned]
        shape = self.shapes[ref.name] = tuple(position.length for position in positions)
        windows = list(self.options.window.get(ref.name, {}).values())
        source = Source(defining_line(windows[0])) if windows else buffer.source
        argument, result = (refs.index(ref) if ref in refs else None for refs in (given, returned))
        whole = Operand(buffer, shape, (), argument, result, ref.kind is SmemIn, ref in self.prefilled, source=source)
        if any(position.kind == "list" for position in positions):
            whole = replace(whole, buffer=self._buffer(ref, (1 if p.kind == "list" else p.size for p in kept)))
            self.buffers[ref.name] = replace(buffer, space=Space.REGISTER)
        lanes = Lanes(self.b, self.axes)
        return [
            replace(
                whole,
                buffer=replace(whole.buffer) if whole.buffer is not buffer else buffer,
                block=tuple(map(partial(block_at, lanes), positions, starts)),
            )
            for starts in product(*(position.starts for position in positions))
        ]

    # The body

    def _fill(self, ref: Parameter) -> None:
        buffer = self.buffers[ref.name]
        value = self._traced(partial(self.initial, ref, buffer.shape))
        self.b.source = Source(self.options.line)
        self.b.store(View.of(buffer), value)

    def _call_body(self, steps: dict[str, Any], positions: dict[str, list[Position]]) -> None:
        edges = {name: [edge_of(p) for p in own if p.kind != "element"] for name, own in positions.items()}
        refs = [
            ref.kind(self.buffers[name], edges[name]) if name in edges else None
            for name, ref in self.signature.refs.items()
        ]
        with standing_in(Standing(self.grid, steps, self.signature.spelled)):
            if self.function(*refs, **self.binding.statics) is not None:
                raise RefTypeError(
                    f"`{self.signature.name}` returns a value.",
                    self.signature.line,
                    "Store it to an `Out` ref instead.",
                )

    def _build(self) -> Program:
        place = partial(self.placer().place, self.resting)
        self.im.captures_to = Space.SCALAR
        steps, running, positions = self._traced(place, [axis.id for axis in self.axes])
        self.im.captures_to = Space.BLOCK
        used = needed(self.b.ops, lambda op: False, jax.tree.leaves((steps, running, positions)))
        self.b.restart(keep(self.b.ops, used))
        lists = {name: own for name, own in positions.items() if any(position.kind == "list" for position in own)}
        real = [(p, settle(self.b, p)) for own in lists.values() for p in own if p.kind == "list"]
        parts = {ref.name: self._operands(ref, positions[ref.name]) for ref in self.refs}
        scratch = tuple(self.buffers[ref.name] for ref in self.refs if ref.kind is Scratch)
        operands = tuple(operand for own in parts.values() for operand in own)
        count = sum(ref.kind.passed for ref in self.refs) + len(self.prefilled)
        if self.resting:
            operands, count = (*operands, Operand.whole(self.resting.buffer, count, table=True)), count + 1
        program = Program(
            self.signature.name, tuple(self.axes), operands, scratch, tuple(self.b.ops), Source(self.options.line)
        )
        for ref in self.refs:
            if ref.name in self.options.init and ref not in self.prefilled:
                first = (
                    at_visit_end(self.b, program, parts[ref.name][0], -1)
                    if parts[ref.name]
                    else at_end(self.b, sequential(program), -1)
                )
                self.b.when(first, partial(self._fill, ref))
        for position, flags in real:  # the body needs to know only which entries are real
            position.starts, position.reads = flags, ()

        outer = tuple(self.b.ops)

        def run() -> None:
            for name, own in lists.items():
                gather(self.b, self.buffers[name], own, parts[name])
            for ref in self.refs:
                guard_empty(self.b, self.options, ref, positions[ref.name])
            done = len(self.b.ops)
            self._traced(self._call_body, steps, positions)
            refuse_stores(self.b.ops[done:], [self.buffers[name] for name in lists])
            if isinstance(running, Var):
                guard_overwrites(self.b, self.options, replace(program, body=(*outer, *self.b.ops)), steps)

        empty = [axis for axis in self.grid.sequential if not self.grid.sizes[axis]]
        all_set = all(ref.kind.passed or ref.name in self.options.init for ref in self.refs if ref.kind.returned)
        self.b.when(
            FALSE if empty and (all_set or any(self.grid.block[axis] is None for axis in empty)) else running, run
        )
        return self.im.finish(replace(program, unchecked=self.options.unchecked), count)

    def build(self) -> Program:
        try:
            with (
                _jax.detached(),
                _jax.tracing_grid(tuple(axis.size for axis in self.axes)),
                translated(self.signature.line),
            ):
                return self._build()
        except Unsupported as part:
            raise TargetError(
                f"a typed kernel cannot use {part}.", self.b.source.line, "`sp.pallas_call` hands such kernels to JAX."
            ) from None

    # Before and after the call

    def _flattened(self, ref: Parameter, x: Any) -> Any:
        if jnp.size(x) != math.prod(self.shapes[ref.name]):  # a `*#batch` that is broadcast along only some dimensions
            dims = self.binding.dims[ref.name]
            wide = [self.binding.batches.get(dim.axis, own) for dim, own in dims]
            x = jnp.reshape(x, [n for (_, own), full in zip(dims, wide) for n in (1,) * (len(full) - len(own)) + own])
            x = jnp.broadcast_to(x, [n for full in wide for n in full])
        return jnp.reshape(x, self.shapes[ref.name])

    def before(self, *arrays: Any) -> list[Any]:
        """Flattens each `*batch`, and adds the outputs that start filled and the table of resting points."""
        passed, placer = [ref for ref in self.refs if ref.kind.passed], self.placer()
        placer.arrays = {ref.name: self._flattened(ref, x) for ref, x in zip(passed, arrays)}
        filled = [self.initial(ref, self.shapes[ref.name]) for ref in self.prefilled]
        return [*placer.arrays.values(), *filled, *([self.resting.table(placer.has_steps_at)] if self.resting else [])]

    def after(self, outputs: Sequence[Any]) -> Any:
        present = dict(zip((ref.name for ref in self.refs if ref.kind.returned), outputs))
        results = tuple(
            present[ref.name].reshape(self.binding.shape(ref.name)) if ref.name in present else None
            for ref in self.signature.outputs
        )
        return results if len(results) > 1 else results[0]
