"""Traces where each program stands: its step along each axis, and the position of each ref's block."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from safepallas.errors import ShapeError
from safepallas.grid import Grid
from safepallas.ir.numerics import is_int
from safepallas.ir.program import Buffer, Space
from safepallas.ir.source import defining_line
from safepallas.refs import Ref, SmemIn
from safepallas.typed.binding import Binding
from safepallas.typed.options import Options, wanted_names
from safepallas.typed.signature import Parameter, Signature


class Step(NamedTuple):
    id: Any
    first: Any
    last: Any


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["starts"], meta_fields=["kind", "size", "length", "axis"]
)
@dataclass
class Position:
    """Where a block lies along one dimension. `starts` has one entry, or one for each element of a gathered list."""

    starts: list[Any]
    kind: str
    """ "block": the start counts blocks. "window": it counts elements. "element" and "list": each start picks one."""
    size: int
    length: int
    """The array's size."""
    axis: str


def is_blocked(ref: Parameter) -> bool:
    return ref.kind.space is Space.BLOCK


def make_grid(signature: Signature, options: Options, binding: Binding) -> Grid:
    """The grid, with each axis sequential that some blocked output lacks."""
    blocked = [ref for ref in signature.refs.values() if ref.name in binding.dims and is_blocked(ref)]
    batches = dict.fromkeys(axis for ref in blocked for axis in ref.axes if axis.startswith("*"))
    block = {axis: size for axis, size in (batches | (options.block or {})).items() if axis in binding.sizes}
    sequential = {*options.sequential, *options.steps}
    for ref in (ref for ref in blocked if ref.kind.returned):
        windows, has = options.window.get(ref.name, {}), set()
        for function in windows.values():
            names = {signature.spelled(name) for name in wanted_names(function)}
            has |= names
            sequential |= names if names - block.keys() - signature.statics.keys() else set()
        sequential |= block.keys() - has - (set(ref.axes) - windows.keys())
    return Grid(binding.sizes, block, sequential & block.keys())


class _Table(SmemIn):
    """A table as a `window` or `steps` function sees it: read only where some step will use the result."""

    def __init__(self, buffer: Buffer, edges: Any, layers: Any = ()) -> None:
        super().__init__(buffer, edges, layers)
        self.enabled: Any = None
        self.lenient = False
        """Whether an entry past the end is absent, rather than a fault."""

    def __getitem__(self, index: Any) -> jax.Array:
        view = self._view(index)
        masks = [mask for mask in (self.enabled, view.mask if self.lenient else None) if mask is not None]
        if not masks:
            return Ref.load(view)
        return Ref.load(view, mask=functools.reduce(operator.and_, masks), other=0)


class Placer:
    def __init__(
        self, signature: Signature, options: Options, binding: Binding, grid: Grid, tables: dict[str, Buffer]
    ) -> None:
        self.signature, self.options, self.binding, self.grid, self.tables = signature, options, binding, grid, tables
        self.steps: dict[str, Step] = {}
        self.running: Any = True
        self.has_steps: dict[str, Any] = {}
        """For each axis with a range of steps, whether the range holds any."""

    def _call(self, function: Callable[..., Any], enabled: Any = None, lenient: bool = False) -> Any:
        def argument(name: str) -> Any:
            if (axis := self.signature.spelled(name)) in self.grid.axes:
                if axis not in self.steps:
                    raise ShapeError(
                        f"these `steps` depend on `{axis}`, which runs inside them.",
                        defining_line(function),
                        f"Put `{axis}` earlier in `block`.",
                    )
                return self.steps[axis].id
            if name not in self.tables:
                return self.binding.statics.get(name)
            table = _Table(self.tables[name], [None] * len(self.tables[name].shape))
            table.enabled, table.lenient = enabled, lenient
            return table if table.shape else table[...]

        return function(**{name: argument(name) for name in wanted_names(function)})

    def _scalar(self, x: Any, function: Callable[..., Any], what: str) -> Any:
        if not isinstance(x, int | np.integer | jax.Array) or jnp.shape(x) or not is_int(jnp.result_type(x)):
            raise ShapeError(f"this function returns {x!r}.", defining_line(function), f"It must return {what}.")
        return jnp.asarray(x).astype(np.int32)

    def place_steps(self, ids: list[Any]) -> None:
        for axis, count, step in zip(self.grid.axes, self.grid.shape, ids):
            function, count = self.options.steps.get(axis), max(count, 1)
            if function is None or function is reversed:
                self.steps[axis] = Step(step if function is None else count - 1 - step, step == 0, step == count - 1)
                continue
            bounds = self._call(function, self._live(self.has_steps))
            bounds = bounds if isinstance(bounds, tuple | list) and len(bounds) == 2 else [bounds] * 2 + [None]
            start, stop, *_ = [
                jnp.clip(self._scalar(x, function, "two ints, `(start, stop)`"), 0, count) for x in bounds
            ]
            # A skipped step stands on the nearest block that runs, so the pipeline fetches nothing for it.
            self.steps[axis] = Step(
                lax.max(lax.min(lax.max(step, start), stop - 1), np.int32(0)), step == start, step == stop - 1
            )
            self.running &= (start <= step) & (step < stop)
            self.has_steps[axis] = start < stop

    def _live(self, axes: Any) -> Any:
        flags = [self.has_steps[axis] for axis in axes if axis in self.has_steps]
        return functools.reduce(operator.and_, flags) if flags else None

    def _window(self, ref: Parameter, axis: str, length: int) -> Position:
        function = self.options.window[ref.name][axis]
        live = self._live(map(self.signature.spelled, wanted_names(function)) if ref.kind.returned else self.has_steps)
        found = self._call(function, live)
        what = "an int, `sp.ds(start, size)` with a static size and no stride, or for an input a list of ints"
        if isinstance(found, list | tuple) and found and not ref.kind.returned:
            kind, starts, size = "list", self._call(function, live, lenient=True), len(found)
        elif isinstance(found, pl.Slice) and not found.is_dynamic_size and found.stride == 1 and found.size > 0:
            kind, starts, size = "window", [found.start], operator.index(found.size)
        else:
            kind, starts, size = "element", [found], 1
        starts = [self._scalar(start, function, what) for start in starts]
        return Position(
            [start if live is None else lax.select(live, start, np.int32(0)) for start in starts],
            kind,
            size,
            length,
            axis,
        )

    def positions(self, ref: Parameter) -> list[Position]:
        """One for each dimension of the array, once each `*batch` is flattened."""
        found = []
        for dim, sizes in self.binding.dims[ref.name]:
            axis, length = dim.axis, math.prod(sizes)
            if is_blocked(ref) and axis in self.options.window.get(ref.name, ()):
                found.append(self._window(ref, axis, length))
            elif is_blocked(ref) and axis in self.grid.block:
                size, stretched = self.grid.block[axis], length == 1 != self.grid.sizes[axis]
                index = np.int32(0) if stretched else self.steps[axis].id
                length = length if stretched else self.grid.sizes[axis]
                found.append(
                    Position([index], "block" if size else "element", 1 if stretched else size or 1, length, axis)
                )
            else:
                found += [Position([np.int32(0)], "block", size, size, axis) for size in sizes]
        return found

    def place(self, ids: list[Any]) -> tuple[dict[str, Step], Any, dict[str, list[Position]]]:
        """The steps, whether this one runs, and the positions of every ref."""
        self.place_steps(ids)
        refs = (ref for ref in self.signature.refs.values() if ref.name in self.binding.dims)
        return self.steps, self.running, {ref.name: self.positions(ref) for ref in refs}
