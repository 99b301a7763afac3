"""Finds where a program rests while its range of steps is empty.

A pipeline holds some block of every output in every step. If an empty range moved an output to a block of its own
choosing, that would be a visit out of turn. So it rests on the step that ran last, which a small table gives: finding
that step is a search, and an index map cannot make one.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.grid import Grid
from safepallas.ir.program import INT, Buffer, Space
from safepallas.refs import SmemIn
from safepallas.typed.options import Options, wanted_names
from safepallas.typed.signature import Signature

HasSteps = Callable[[Mapping[int, Any]], Any]
"""Takes the ids of a point and of the parallel axes, by level."""


@dataclass(frozen=True)
class Resting:
    grid: Grid
    parallel: list[int]
    """The levels of the parallel axes on which a range depends."""
    outer: range
    """The levels of the sequential axes outside the innermost range. A point is one id of each, as a flat number."""
    buffer: Buffer
    """For each point: itself if it has steps, else the last point before it that has, else the first after, else -1."""

    @staticmethod
    def of(signature: Signature, options: Options, grid: Grid, has_steps: HasSteps) -> Resting | None:
        """None if an empty range cannot move an output."""
        ranges = {axis: f for axis, f in options.steps.items() if f is not reversed and axis in grid.axes}
        names = {signature.spelled(name) for function in ranges.values() for name in wanted_names(signature, function)}
        first, levels = len(grid.axes) - len(grid.sequential), sorted(map(grid.axes.index, ranges))
        nested = [level for level in levels if math.prod(grid.shape[first:level]) > 1]
        if not nested or 0 in grid.shape:
            return None
        blocked = (ref for ref in signature.outputs if ref.kind.space is Space.BLOCK)
        if not any(ref.name in options.window or set(ref.axes) & set(grid.axes[nested[0] :]) for ref in blocked):
            return None
        parallel, outer = [level for level in range(first) if grid.axes[level] in names], range(first, levels[-1])
        size = math.prod(grid.shape[level] for level in (*parallel, *outer))
        resting = Resting(grid, parallel, outer, Buffer("resting points", (size,), INT, Space.SCALAR))
        if any(name in signature.refs for name in names):
            return resting
        with jax.ensure_compile_time_eval():  # without the table, tracing can still see which blocks are visited
            return None if resting._live(has_steps).all() else resting

    def _flat(self, ids: list[Any], levels: Any) -> Any:
        number = np.int32(0)
        for level in levels:
            number = number * np.int32(self.grid.shape[level]) + ids[level]
        return number

    def _unflat(self, number: Any, levels: Any) -> dict[int, Any]:
        ids = {}
        for level in reversed(levels[1:]):
            size = np.int32(self.grid.shape[level])
            number, ids[level] = lax.div(number, size), lax.rem(number, size)
        return ids | {levels[0]: number}

    def _live(self, has_steps: HasSteps) -> jax.Array:
        """Whether each point has steps, with a row for each set of parallel ids."""
        levels, count = [*self.parallel, *self.outer], math.prod(self.grid.shape[level] for level in self.outer)
        numbers = jnp.arange(self.buffer.shape[0], dtype=INT)
        return jax.vmap(lambda number: has_steps(self._unflat(number, levels)))(numbers).reshape(-1, count)

    def table(self, has_steps: HasSteps) -> jax.Array:
        """Runs before the call."""
        live = self._live(has_steps)
        latest = lax.cummax(jnp.where(live, jnp.arange(live.shape[1], dtype=INT), np.int32(-1)), axis=1)
        first = jnp.where(live.any(1), live.argmax(1).astype(INT), np.int32(-1))
        return jnp.where(latest < 0, first[:, None], latest).ravel()

    def moved(self, ids: list[Any]) -> list[Any]:
        """The ids of the step whose blocks this one holds."""
        own = self._flat(ids, self.outer)
        point = SmemIn(self.buffer, [None])[self._flat(ids, (*self.parallel, *self.outer))]
        outer = self._unflat(lax.max(point, np.int32(0)), self.outer)
        return [
            *ids[: self.outer.start],
            *(lax.min(outer[level], np.int32(self.grid.shape[level] - 1)) for level in self.outer),
            *(
                lax.select(point == own, index, lax.select(point < own, np.int32(count - 1), np.int32(0)))
                for index, count in zip(ids[self.outer.stop :], self.grid.shape[self.outer.stop :])
            ),
        ]
