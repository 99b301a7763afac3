"""Builds the Program of a typed kernel for one binding of its arguments."""

from __future__ import annotations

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
from safepallas.analysis.linear import Linear
from safepallas.analysis.skeleton import MOST_PROGRAMS, Skeleton
from safepallas.body import Standing, standing_in
from safepallas.checks.faults import Fault
from safepallas.checks.misuse import overwrites
from safepallas.errors import RaceError, RefTypeError, SafetyError, TargetError
from safepallas.ir.blocks import at_end, at_visit_end, sequential
from safepallas.ir.program import (
    FALSE,
    INT,
    WRITES,
    Atom,
    Axis,
    BlockDim,
    Buffer,
    Const,
    Op,
    Operand,
    Program,
    Space,
    Var,
    View,
    walk,
)
from safepallas.ir.prune import keep, needed
from safepallas.ir.source import Source, defining_line
from safepallas.refs import Edge, Scratch, SmemIn
from safepallas.trace.access import storable
from safepallas.trace.failures import translated
from safepallas.trace.importer import Importer
from safepallas.trace.memory import Unsupported
from safepallas.typed.binding import Binding
from safepallas.typed.options import Options
from safepallas.typed.placement import Placer, Position, Step, is_blocked, make_grid, whole_shape
from safepallas.typed.resting import Resting
from safepallas.typed.signature import Parameter, Signature


def _edge(position: Position) -> Edge:
    if position.kind == "window":
        return -position.starts[0], position.length - position.starts[0]
    if position.kind == "list":
        return position.starts
    if position.length == position.size or (position.length and position.length % position.size == 0):
        return None
    return 0, position.length - (position.starts[0] * position.size if position.length > position.size else 0)


def _second_step(summary: str, remedy: str, where: str) -> Sequence[str]:
    return summary, f"{where} a second step stores to the same block.", remedy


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
        self.resting = Resting.of(signature, options, self.grid)
        self.b.constant_buffers = {*self.buffers.values(), *([self.resting.buffer] if self.resting else [])}
        self.prefilled = [
            ref for ref in self.refs if ref.kind.returned and ref.name in options.init and self._is_sparse(ref)
        ]
        """The outputs that take their `init` before the call, since programs may not visit all of them."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each array as the program sees it."""

    def _is_sparse(self, ref: Parameter) -> bool:
        placed = not is_blocked(ref) or ref.name in self.options.window
        skipping = dropwhile(lambda axis: self.options.steps.get(axis, reversed) is reversed, self.grid.axes)
        return bool(set(ref.axes) & set(self.grid.sequential if self.resting else skipping)) or placed

    def _buffer(self, ref: Parameter, shape: Iterable[int]) -> Buffer:
        return Buffer(ref.name, tuple(shape), self.binding.dtypes[ref.name], ref.kind.space, Source(ref.line))

    def initial(self, ref: Parameter, shape: Sequence[int]) -> jax.Array:
        value = self.options.init[ref.name]
        try:
            return jnp.broadcast_to(storable(ref.name, value, self.binding.dtypes[ref.name]), shape)
        except (SafetyError, ValueError):
            detail = f"`{ref.name}` holds {self.binding.dtypes[ref.name]}. Give a number that it can hold."
            raise RefTypeError(f"the `init` of `{ref.name}` is {value!r}.", self.options.line, detail) from None

    def _traced(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Traces a function of pytrees of the body's values, and imports it."""
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*types)
        return jax.tree.unflatten(jax.tree.structure(result), self.im.inline(jaxpr, jax.tree.leaves(inputs)))

    # Operands

    def _unwrapped(self, x: Atom) -> Linear:
        """A linear form that does not wrap round, so that a huge table entry times a block's size stays outside."""
        if isinstance(x, Const):
            return Linear.of(int(x.value))
        if (op := self.b.definitions.get(x)) and op.name in ("add", "sub", "mul"):
            one, other = map(self._unwrapped, op.inputs)
            if op.name != "mul":
                return one + other if op.name == "add" else one - other
            if not (one.terms and other.terms):
                return one * other.constant if one.terms else other * one.constant
        return Linear.of(x)

    def _confined(self, position: Position, start: Atom) -> BlockDim:
        """The block. With no steps to run, any that exists will do."""
        block = self._block(position, start)
        first = -((block.offset + block.size - 1) // block.unit)
        last = max(first, (position.length - 1 - block.offset) // block.unit)
        least, most = Lanes(self.b, self.axes).scalars.range(block.index)
        if position.live is None or first <= least <= most <= last:
            return block
        return replace(block, index=self.b.select(position.live, block.index, self.b.clamp(block.index, first, last)))

    def _block(self, position: Position, start: Atom) -> BlockDim:
        if position.kind != "window":
            size = position.size if position.kind == "block" else 1
            return BlockDim(size, start, size or 1, squeezed=position.kind == "element", axis=position.axis)
        lanes, size = Lanes(self.b, self.axes), position.size
        form = self._unwrapped(start)
        if lanes.scalars.divisor(start) % size == 0 and any(factor % size for factor in form.terms.values()):
            return BlockDim(size, self.b.apply("div", start, size), size, axis=position.axis)
        unit, offset = math.gcd(*form.terms.values()) or size, form.constant
        unit, offset = (size, 0) if unit % size == 0 and offset % size == 0 else (unit, offset)
        index = Linear({term: factor // unit for term, factor in form.terms.items()}, (form.constant - offset) // unit)
        return BlockDim(size, lanes.integer(index), unit, offset, axis=position.axis)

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
        return [
            replace(
                whole,
                buffer=replace(whole.buffer) if whole.buffer is not buffer else buffer,
                block=tuple(map(self._confined, positions, starts)),
            )
            for starts in product(*(position.starts for position in positions))
        ]

    def _settle(self, position: Position) -> list[Atom]:
        """Returns whether each entry of a list is real, as the table entries behind it are. Moves the others to 0."""
        flags = []
        for start in position.starts:
            behind = {var for op in needed(self.b.ops, lambda op: False, [start]) for var in op.outputs}
            flags.append(self.b.all_of(*(real for entry, real in position.reads if entry in behind)))
        position.starts = [self.b.select(flag, start, 0) for flag, start in zip(flags, position.starts)]
        return flags

    def _gather(self, buffer: Buffer, positions: list[Position], parts: list[Operand]) -> None:
        kept = [position for position in positions if position.kind != "element"]
        flags = product(*(position.starts for position in kept if position.kind == "list"))
        values = [self.b.load(View.of(part.buffer), self.b.all_of(*present)) for part, present in zip(parts, flags)]
        for dim, position in reversed(list(enumerate(kept))):
            if position.kind == "list":
                values = [
                    self.b.concatenate(values[i : i + position.size], dim) for i in range(0, len(values), position.size)
                ]
        self.b.store(self.b.alloc(buffer), *values)

    # The body

    def _fill(self, ref: Parameter) -> None:
        buffer = self.buffers[ref.name]
        value = self._traced(partial(self.initial, ref, buffer.shape))
        self.b.source = Source(self.options.line)
        self.b.store(View.of(buffer), value)

    def _call_body(self, steps: dict[str, Any], positions: dict[str, list[Position]]) -> None:
        edges = {name: [_edge(p) for p in own if p.kind != "element"] for name, own in positions.items()}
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

    def _refuse_stores(self, ops: Sequence[Op], gathered: list[Buffer]) -> None:
        """A gathered block is a local copy, which the check for stores to inputs does not see."""
        for op in walk(ops):
            if op.name in WRITES and op.view.buffer in gathered:
                summary = f"this stores to `{op.view.buffer.name}`, which is an input."
                raise RefTypeError(summary, op.source.line, "Copy it to a `Scratch`.")

    def _guard_overwrites(self, unskipped: Program, steps: dict[str, Step]) -> None:
        """Under a range of steps, a store in every step loses data only if a second step runs."""
        if "races" not in self.options.unchecked and unskipped.size <= MOST_PROGRAMS:
            for axis, store, (summary, _, remedy) in overwrites(unskipped, Skeleton(self.axes, unskipped.body)):
                fault = Fault(RaceError, store.source, partial(_second_step, summary, remedy))
                self.b.effect("guard", [self.b.negate(steps[axis.name].first)], fault=fault)

    def _build(self) -> Program:
        place = partial(self.placer().place, self.resting)
        steps, running, positions = self._traced(place, [axis.id for axis in self.axes])
        used = needed(self.b.ops, lambda op: False, jax.tree.leaves((steps, running, positions)))
        self.b.restart(keep(self.b.ops, used))
        lists = {name: own for name, own in positions.items() if any(position.kind == "list" for position in own)}
        real = [(p, self._settle(p)) for own in lists.values() for p in own if p.kind == "list"]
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
                    at_visit_end(self.b, program, *parts[ref.name], -1)
                    if parts[ref.name]
                    else at_end(self.b, sequential(program), -1)
                )
                self.b.when(first, partial(self._fill, ref))
        for position, flags in real:  # the body needs to know only which entries are real
            position.starts, position.reads = flags, ()

        def run() -> None:
            for name, own in lists.items():
                self._gather(self.buffers[name], own, parts[name])
            done = len(self.b.ops)
            self._traced(self._call_body, steps, positions)
            self._refuse_stores(self.b.ops[done:], [self.buffers[name] for name in lists])
            if isinstance(running, Var):
                self._guard_overwrites(replace(program, body=(*program.body, *self.b.ops)), steps)

        empty = [axis for axis in self.grid.sequential if not self.grid.sizes[axis]]
        all_set = all(ref.kind.passed or ref.name in self.options.init for ref in self.refs if ref.kind.returned)
        self.b.when(
            FALSE if empty and (all_set or any(self.grid.block[axis] is None for axis in empty)) else running, run
        )
        return self.im.finish(replace(program, unchecked=self.options.unchecked), count)

    def build(self) -> Program:
        try:
            with _jax.detached(), translated(self.signature.line):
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
