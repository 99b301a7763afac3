"""Emits the body of the `pallas_call`, and its index maps, from a program that the passes have made legal."""

import string
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from safepallas import _jax
from safepallas.analysis.scalars import Scalars
from safepallas.backends.supplied.moves import Array, reinterpret, widen
from safepallas.backends.tpu.access import Access
from safepallas.backends.tpu.chips import Chip
from safepallas.backends.tpu.layout import tiles_of
from safepallas.backends.tpu.rewriting import is_copy
from safepallas.backends.tpu.values import Values
from safepallas.ir.program import Atom, Buffer, Const, Op, Program, Space, View, is_const


class Kernel(Values):
    def __init__(
        self, program: Program, chip: Chip, scalars: Scalars, refs: Mapping[Buffer, Any], interpreted: bool
    ) -> None:
        super().__init__(chip)
        self.program, self.scalars, self.refs, self.interpreted = program, scalars, refs, interpreted

    def index(self, atom: Atom) -> Array:
        """Mosaic needs a constant index to be a Python int."""
        low, high = self.scalars.range(atom)
        value = low if low == high else self.read(atom)
        return int(value) if isinstance(value, np.ndarray | np.generic) else value

    # Loads and stores

    def access(self, view: View) -> Access:
        tiles = None if view.buffer in self.held else tiles_of(self.program, view.buffer, self.chip)
        return Access(view, tiles, self.scalars, self.index)

    def on_load(self, op: Op, mask: Array) -> Array:
        view, buffer = op.view, op.view.buffer
        if is_copy(op):
            return self.part(view)
        if buffer.space is Space.SEMAPHORE:
            return pl.semaphore_read(self.part(view))
        if buffer.space is Space.SCALAR:
            return self.refs[buffer][tuple(self.index(span.start) for span in view.spans)]
        access = self.access(view)
        return access.load(self.held[buffer] if buffer in self.held else self.refs[buffer][access.index])

    def on_store(self, op: Op, mask: Array, value: Array) -> None:
        view, buffer = op.view, op.view.buffer
        if is_copy(op):
            return self.start(op, value)
        if buffer.space is Space.SCALAR:
            self.refs[buffer][tuple(self.index(span.start) for span in view.spans)] = value
            return None
        access = self.access(view)
        value, chosen = access.placed(value), access.chosen(None if is_const(op.inputs[0], True) else mask)
        if buffer in self.held:
            self.held[buffer] = value if chosen is None else self.on_select(op, chosen, value, self.held[buffer])
        elif chosen is None:
            self.refs[buffer][access.index] = value
        elif (
            access.takes_mask and not self.interpreted
        ):  # the interpreter checks every axis of a mask against the first
            pltpu.store(self.refs[buffer].at[access.index], value, mask=chosen)
        else:
            self.refs[buffer][access.index] = self.on_select(op, chosen, value, self.refs[buffer][access.index])
        return None

    # Copies and semaphores

    def part(self, view: View) -> Any:
        """The view as a ref."""
        indices = []
        for span, tile in zip(view.spans, tiles_of(self.program, view.buffer, self.chip)):
            start = self.index(span.start)
            if not isinstance(start, int) and tile > 1 and self.scalars.divisor(span.start) % tile == 0:
                start = pl.multiple_of(start, tile)
            size: Array = span.size if span.length is None else self.index(span.length)
            indices.append(start if span.size is None else pl.ds(start, size))
        return self.refs[view.buffer] if view.is_whole else self.refs[view.buffer].at[tuple(indices)]

    def start(self, op: Op, source: Any) -> None:
        copy = pltpu.make_async_copy(source, self.part(op.view), self.part(op.views[1]))
        copy.start()
        if op.params.get("blocking"):
            copy.wait()

    def on_signal(self, op: Op, amount: Array) -> None:
        pl.semaphore_signal(self.part(op.view), amount)

    def on_wait(self, op: Op, amount: Array) -> None:
        semaphore, *ends = map(self.part, op.views)
        if ends:
            pltpu.make_async_copy(ends[0], ends[1], semaphore).wait()
        else:
            pl.semaphore_wait(semaphore, amount)

    # Other effects

    def on_loop(self, op: Op, count: Array, **options: Any) -> None:
        if isinstance(op.inputs[0], Const):
            super().on_loop(op, int(count), unroll=op.params.get("unroll") or None)
        else:
            super().on_loop(op, lax.convert_element_type(count, np.int32))

    def on_prng_seed(self, op: Op, *seeds: Array) -> None:
        pltpu.prng_seed(*seeds)

    def on_prng_bits(self, op: Op) -> Array:
        shape = op.output.shape  # Mosaic draws only at rank 2 and above
        return reinterpret(
            lax.reshape(pltpu.prng_random_bits((1, 1, *shape)[min(len(shape), 2) :]), shape), op.output.dtype
        )

    def on_print(self, op: Op, *values: Array) -> None:
        """Mosaic prints 32-bit scalars, or one array at the end of a line, and takes no format specs."""
        args, kwargs = _jax.printed_arguments(op.params["original"], [widen(value) for value in values])
        formatter, unnamed, text = string.Formatter(), iter(args), ""
        scalars: list[Array] = []
        fields = list(formatter.parse(op.params["format"]))
        if all(field is None for _, field, _, _ in fields):  # the values then follow the text
            fields += [(" ", "", None, None)] * len(args)
        for literal, field, _, _ in fields:
            value: Any = ""
            if field is not None:
                value = formatter.get_field(field, args, kwargs)[0] if field else next(unnamed)
            if not hasattr(value, "shape"):
                text += _without_braces(f"{literal}{value}")
            elif not value.shape:
                text, scalars = text + _without_braces(literal) + "{}", [*scalars, value]
            else:
                if scalars:
                    pl.debug_print(text, *scalars)
                pl.debug_print(("" if scalars else text) + _without_braces(literal) + "{}", value)
                text, scalars = "", []
        if text:
            pl.debug_print(text, *scalars)


def _without_braces(text: str) -> str:
    return text.replace("{", "(").replace("}", ")")
