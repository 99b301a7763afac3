"""Traces where each program stands: its step along each axis, and the position of each ref's block."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from safepallas.body import Standing, standing_in
from safepallas.errors import PaddingError, ShapeError
from safepallas.grid import Grid
from safepallas.ir.numerics import is_int
from safepallas.ir.program import Buffer, Shape, Space
from safepallas.ir.source import calling_line, defining_line
from safepallas.refs import SmemIn
from safepallas.typed.binding import Binding
from safepallas.typed.options import Options, wanted_names
from safepallas.typed.signature import Parameter, Signature


class Step(NamedTuple):
    id: Any
    first: Any
    last: Any


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["starts", "reads"], meta_fields=["kind", "size", "length", "axis"]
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
    reads: Sequence[tuple[Any, Any]] = ()
    """For a list: each table entry that its function read, and whether that entry is real."""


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
            sequential |= names if any(name in signature.refs and name not in block for name in names) else set()
        sequential |= block.keys() - has - (set(ref.axes) - windows.keys())
    return Grid(binding.sizes, block, sequential & block.keys())


def _all(flags: Iterable[Any]) -> Any:
    """The conjunction of the flags that are not None, or None."""
    given = [flag for flag in flags if flag is not None]
    return functools.reduce(operator.and_, given) if given else None


class _Table(SmemIn):
    """A table as a `window` or `steps` function sees it: read only where some step will use the result."""

    live: Any = None
    reads: list[tuple[Any, Any]] | None = None
    """Where entries may be absent, as in a list, it collects `Position.reads`."""

    def _view(self, index: Any, value_shape: Shape | None = None) -> _Table:
        view = super()._view(index, value_shape)
        view.live, view.reads = self.live, self.reads
        return view

    def load(self, *, mask: Any = None, other: Any = None) -> jax.Array:
        if other is None and self.reads is not None:
            mask = _all([mask, *(inside for inside, _ in self._real())] if not self.shape else [mask])
        elif other is None and mask is not None:
            raise PaddingError(
                f"an entry of `{self._buffer.name}` that is masked off would decide where a block lies.",
                calling_line(),
                "Pass `other=`. Only an entry of a gathered list can be absent.",
            )
        enabled = _all([mask, self.live])
        value = super().load(mask=enabled, other=0 if other is None and enabled is not None else other)
        if other is None and self.reads is not None and mask is not None:
            self.reads.append((value, jnp.all(mask)))
        return value


class Placer:
    def __init__(
        self, signature: Signature, options: Options, binding: Binding, grid: Grid, tables: dict[str, Buffer]
    ) -> None:
        self.signature, self.options, self.binding, self.grid, self.tables = signature, options, binding, grid, tables
        self.steps: dict[str, Step] = {}
        self.running: Any = True
        self.has_steps: dict[str, Any] = {}
        """For each axis with a range of steps, whether the range holds any."""

    def _call(self, function: Callable[..., Any], live: Any, reads: list[tuple[Any, Any]] | None = None) -> Any:
        def argument(name: str) -> Any:
            if (axis := self.signature.spelled(name)) in self.grid.axes:
                if axis not in self.steps:
                    raise ShapeError(
                        f"these `steps` depend on `{axis}`, which runs inside them.",
                        defining_line(function),
                        f"Put `{axis}` earlier in `block`.",
                    )
                return self.steps[axis].id
            if name in self.tables:
                table = _Table(self.tables[name], [None] * len(self.tables[name].shape))
                table.live, table.reads = live, reads
                return table if table.shape else table[...]
            if name == "block" and name not in self.binding.statics:
                return {axis.lstrip("*"): size for axis, size in self.grid.block.items()} | self.grid.block
            return self.binding.statics.get(name)

        with standing_in(Standing(self.grid, None, self.signature.spelled)):
            return function(**{name: argument(name) for name in wanted_names(function)})

    def _scalar(self, x: Any, function: Callable[..., Any], what: str) -> Any:
        if isinstance(x, int | np.integer) and not isinstance(x, bool):
            return np.int32(min(max(int(x), -(2**31)), 2**31 - 1))
        if not isinstance(x, np.ndarray | jax.Array) or x.shape or not is_int(x.dtype):
            shown = f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray | jax.Array) else repr(x)
            raise ShapeError(f"this function returns {shown}.", defining_line(function), f"It must return {what}.")
        return jnp.asarray(x).astype(np.int32)

    def _range(self, function: Callable[..., Any], count: int) -> list[Any]:
        bounds, what = self._call(function, _all(self.has_steps.values())), "two ints, `(start, stop)`"
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            found = f"{len(bounds)} values" if isinstance(bounds, tuple | list) else "one value"
            raise ShapeError(f"this function returns {found}.", defining_line(function), f"It must return {what}.")
        ends = (self._scalar(x, function, what) for x in bounds)
        return [(np if isinstance(x, np.integer) else jnp).clip(x, np.int32(0), np.int32(count)) for x in ends]

    def place_steps(self, ids: list[Any]) -> None:
        """A skipped step stands on the nearest step that runs, so the pipeline fetches nothing for it."""
        waits: list[tuple[Any, bool]] = []  # whether an outer axis is being skipped, and whether after its range
        for axis, count, step in zip(self.grid.axes, self.grid.shape, ids):
            function, count = self.options.steps.get(axis), max(count, 1)
            for skipped, after in reversed(waits) if count > 1 else ():
                step = lax.select(skipped, np.int32(count - 1 if after else 0), step)
            if function is None or function is reversed:
                self.steps[axis] = Step(step if function is None else count - 1 - step, step == 0, step == count - 1)
                continue
            start, stop = self._range(function, count)
            nearest = lax.max(lax.min(lax.max(step, start), stop - np.int32(1)), np.int32(0))
            self.steps[axis] = Step(nearest, step == start, step == stop - 1)
            self.running &= (start <= step) & (step < stop)
            self.has_steps[axis] = jnp.less(start, stop)
            waits.append(((step >= stop) | (start >= stop), True))
            if not isinstance(start, np.integer) or start:
                waits.append((step < start, False))

    def _window(self, ref: Parameter, axis: str, length: int) -> Position:
        function, live = self.options.window[ref.name][axis], _all(self.has_steps.values())
        reads: list[tuple[Any, Any]] = []
        found = self._call(function, live, reads)
        if isinstance(found, list | tuple) and found and not ref.kind.returned:
            kind, starts, size = "list", found, len(found)
        else:
            found, reads = self._call(function, live) if reads else found, []
            if isinstance(found, pl.Slice) and not found.is_dynamic_size and found.stride == 1 and found.size > 0:
                kind, starts, size = "window", [found.start], operator.index(found.size)
            else:
                kind, starts, size = "element", [found], 1
        what = "an int, `sp.ds(start, size)` with a static size and no stride, or for an input a list of ints"
        starts = [self._scalar(start, function, what) for start in starts]
        if kind != "window":
            starts = [x + length if isinstance(x, np.integer) and -length <= x < 0 else x for x in starts]
        if live is not None:  # with no steps to run, any block that exists will do
            low = 1 - size if kind == "window" else 0
            starts = [lax.select(live | ((low <= x) & (x < length)), x, np.int32(0)) for x in starts]
        return Position(starts, kind, size, length, axis, reads)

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
