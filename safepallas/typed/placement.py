"""Traces where each program stands: its step along each axis, and the position of each ref's block."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from safepallas.body import Standing, standing_in
from safepallas.errors import RefTypeError, ShapeError
from safepallas.grid import Grid
from safepallas.ir.numerics import is_int
from safepallas.ir.program import Buffer, Shape, Space
from safepallas.ir.source import defining_line
from safepallas.typed.binding import Binding
from safepallas.typed.options import Options, wanted_names
from safepallas.typed.resting import Resting
from safepallas.typed.signature import Dim, Parameter, Signature
from safepallas.typed.tables import Table, conjunction


class Step(NamedTuple):
    id: Any
    first: Any
    last: Any


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["starts", "reads", "live"],
    meta_fields=["kind", "size", "length", "axis"],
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
    live: Any = None
    """For a window under `steps`: whether any step will use it."""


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
            names = {signature.spelled(name) for name in wanted_names(signature, function)}
            has |= names
            sequential |= names if any(name in signature.refs and name not in block for name in names) else set()
        sequential |= block.keys() - has - (set(ref.axes) - windows.keys())
    return Grid(binding.sizes, block, sequential & block.keys())


def _whole(grid: Grid, dim: Dim, sizes: Shape) -> Shape:
    return (grid.sizes[dim.axis],) if dim.is_variadic and dim.axis in grid.block else sizes


def whole_shape(ref: Parameter, binding: Binding, grid: Grid) -> Shape:
    """The shape of a ref that is not blocked. A `*batch` of the grid is flat, so that its program id indexes it."""
    return tuple(size for dim, sizes in binding.dims[ref.name] for size in _whole(grid, dim, sizes))


class Placer:
    def __init__(
        self, signature: Signature, options: Options, binding: Binding, grid: Grid, tables: dict[str, Buffer]
    ) -> None:
        self.signature, self.options, self.binding, self.grid, self.tables = signature, options, binding, grid, tables
        self.arrays: Mapping[str, Any] = {}
        """The tables themselves, before the call."""
        self.steps: dict[str, Step] = {}
        self.runs: dict[str, Any] = {}
        """For each axis with a range of steps, whether this step is in it."""
        self.has_steps: dict[str, Any] = {}
        """For each axis with a range of steps, whether the range holds any."""

    def _call(
        self, function: Callable[..., Any], live: Any, reads: list[tuple[Any, Any]] | None = None, lazy: bool = False
    ) -> Any:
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
                table = Table(self.tables[name], [None] * len(self.tables[name].shape))
                table.live, table.reads, table.array, table.lazy = live, reads, self.arrays.get(name), lazy
                return table if table.shape else table[...]
            if name == "block" and name not in self.binding.statics:
                return {axis.lstrip("*"): size for axis, size in self.grid.block.items()} | self.grid.block
            return self.binding.statics.get(name)

        placed = self.steps if len(self.steps) == len(self.grid.axes) else {}  # not yet, for a `steps` function
        ids = {axis: step.id for axis, step in placed.items() if not axis.lstrip("*").isidentifier()}
        with standing_in(Standing(self.grid, None, self.signature.spelled, ids)):
            return function(**{name: argument(name) for name in wanted_names(self.signature, function)})

    def _scalar(self, x: Any, function: Callable[..., Any], what: str) -> Any:
        if isinstance(x, int | np.integer) and not isinstance(x, bool):
            return np.int32(min(max(int(x), -(2**31)), 2**31 - 1))
        if not isinstance(x, np.ndarray | jax.Array) or x.shape or not is_int(x.dtype):
            shown = f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray | jax.Array) else repr(x)
            raise ShapeError(f"this function returns {shown}.", defining_line(function), f"It must return {what}.")
        if not np.can_cast(x.dtype, np.int32):  # a plain cast could wrap a huge entry round to a valid one
            x = jnp.clip(x, max(np.iinfo(x.dtype).min, -(2**31)), 2**31 - 1)
        return jnp.asarray(x).astype(np.int32)

    def _range(self, function: Callable[..., Any], count: int) -> list[Any]:
        bounds, what = self._call(function, conjunction(self.has_steps.values())), "two ints, `(start, stop)`"
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            found = f"{len(bounds)} values" if isinstance(bounds, tuple | list) else "one value"
            raise ShapeError(f"this function returns {found}.", defining_line(function), f"It must return {what}.")
        ends = (self._scalar(x, function, what) for x in bounds)
        return [(np if isinstance(x, np.integer) else jnp).clip(x, np.int32(0), np.int32(count)) for x in ends]

    def place_steps(self, ids: list[Any]) -> None:
        """A skipped step stands on the nearest step that runs, so the pipeline fetches nothing for it."""
        self.steps, self.runs, self.has_steps = {}, {}, {}
        waits: list[tuple[Any, bool]] = []  # whether an outer axis is being skipped, and whether after its range
        for axis, count, step in zip(self.grid.axes, self.grid.shape, ids):
            function, empty, count = self.options.steps.get(axis), not count, max(count, 1)
            if empty and self.grid.block[axis] is None:
                self.has_steps[axis] = jnp.array(False)
            for skipped, after in reversed(waits) if count > 1 else ():
                step = lax.select(skipped, np.int32(count - 1 if after else 0), step)
            if function is None or function is reversed:
                self.steps[axis] = Step(step if function is None else count - 1 - step, step == 0, step == count - 1)
                continue
            start, stop = self._range(function, 0 if empty else count)
            nearest = lax.max(lax.min(lax.max(step, start), stop - np.int32(1)), np.int32(0))
            self.steps[axis] = Step(nearest, step == start, step == stop - 1)
            self.runs[axis] = (start <= step) & (step < stop)
            self.has_steps[axis] = jnp.less(start, stop)
            waits.append(((step >= stop) | (start >= stop), True))
            if not isinstance(start, np.integer) or start:
                waits.append((step < start, False))

    def _entries(self, function: Callable[..., Any], live: Any) -> tuple[Any, list[tuple[Any, Any]]]:
        """Calls a function that may return a list. Also returns `Position.reads`."""
        reads: list[tuple[Any, Any]] = []
        try:
            return self._call(function, live, reads, lazy=True), reads
        except RefTypeError, TypeError, AttributeError:  # it computes with a whole row of a table
            reads.clear()
            return self._call(function, live, reads), reads

    def _window(self, ref: Parameter, axis: str, length: int) -> Position:
        function, live = self.options.window[ref.name][axis], conjunction(self.has_steps.values())
        found, reads = self._entries(function, live)
        if isinstance(found, list | tuple) and found and not ref.kind.returned:
            kind, starts, size = "list", found, len(found)
        else:
            found, reads = self._call(function, live) if reads or isinstance(found, Table) else found, []
            if isinstance(found, pl.Slice) and not found.is_dynamic_size and found.stride == 1 and found.size > 0:
                kind, starts, size = "window", [found.start], operator.index(found.size)
            else:
                kind, starts, size = "element", [found], 1
        what = "an int, `sp.ds(start, size)` with a static size and no stride, or for an input a list of ints"
        starts = [self._scalar(start, function, what) for start in starts]
        if kind != "window":
            starts = [x + length if isinstance(x, np.integer) and -length <= x < 0 else x for x in starts]
        return Position(starts, kind, size, length, axis, reads, live)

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
                found += [Position([np.int32(0)], "block", n, n, axis) for n in _whole(self.grid, dim, sizes)]
        return found

    def has_steps_at(self, ids: Mapping[int, Any]) -> Any:
        """Whether any step runs with these ids, by level, for the axes outside the innermost range."""
        self.place_steps([ids.get(level, jnp.int32(0)) for level in range(len(self.grid.axes))])
        *outer, innermost = self.has_steps
        return conjunction([self.has_steps[innermost], *(self.runs[axis] for axis in outer)])

    def place(self, resting: Resting | None, ids: list[Any]) -> tuple[dict[str, Step], Any, dict[str, list[Position]]]:
        """The steps, whether this one runs, and the positions of every ref."""
        self.place_steps(ids)
        running = conjunction(self.runs.values())
        if resting:
            self.place_steps(resting.moved(ids))
        refs = (ref for ref in self.signature.refs.values() if ref.name in self.binding.dims)
        return self.steps, True if running is None else running, {ref.name: self.positions(ref) for ref in refs}
