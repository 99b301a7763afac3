"""Runs a batch of programs under `vmap`, and still skips what none of them does.

`vmap` would run every branch that differs between programs, and copy all that the branch reads for each. Here a region
runs if any program takes it, and its writes are masked for the others.
"""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import lax

from safepallas.analysis.scalars import Scalars
from safepallas.backends.cpu.body import Body
from safepallas.backends.cpu.windows import Extent
from safepallas.backends.emitter import Array
from safepallas.ir.program import INT, Atom, Op, Var, View


class Lockstep(Body):
    def __init__(self, scalars: Scalars, batched: Sequence[Var]) -> None:
        """`batched` are the ids of the mapped axes, which are also their names under `vmap`."""
        super().__init__()
        self.scalars, self.batched = scalars, tuple(batched)
        self.exists: Array = True
        """False in the programs that fill up an axis's last batch. They compute on padding, and nothing is kept."""
        self.active: Array = True
        """Whether this program takes every branch that encloses the current op."""

    def diverges(self, x: Atom) -> bool:
        ids = self.scalars.ids(x)
        return bool(self.batched) and (ids is None or not ids.isdisjoint(self.batched))

    def _most(self, x: Array) -> Array:
        return lax.pmax(jnp.where(self.exists & self.active, x, 0).astype(INT), self.batched)

    def _run_where(self, taken: Array, ops: Sequence[Op]) -> None:
        outer, self.active = self.active, self.active & taken
        self.run(ops)
        self.active = outer

    def on_cond(self, op: Op, which: Array) -> None:
        if not self.diverges(op.inputs[0]):
            return super().on_cond(op, which)
        for number, region in enumerate(op.regions):
            if region:
                run = partial(self._run_where, taken := which == number, region)
                self.branch(self._most(taken) > 0, self.changed_by(region), [lambda: None, run])

    def on_loop(self, op: Op, count: Array, **options: object) -> None:
        if not self.diverges(op.inputs[0]):
            return super().on_loop(op, count)

        def run(index: Array) -> None:
            self.env[op.output] = index
            self._run_where(index < count, op.regions[0])

        self.repeat(self._most(count), self.changed_by([op]), run)

    def on_while(self, op: Op) -> None:
        if not self.batched:
            return super().on_while(op)
        run = lambda: self._run_where(self.held[op.view.buffer], op.regions[0])
        self.repeat_while(op, lambda flag: self._most(flag) > 0, run)

    def _is_box(self, view: View, extents: Sequence[Extent]) -> bool:
        """A window that may hang over needs a branch, so one that differs between programs goes lane by lane."""
        hangs = any(any(extent.margin) for extent in extents)
        return super()._is_box(view, extents) and not (hangs and any(self.diverges(s.start) for s in view.spans))

    def _store(self, op: Op, mask: Array | None, value: Array) -> None:
        if self.active is not True:
            mask = self.active if mask is None else mask & self.active
        super()._store(op, mask, value)

    def on_check(self, op: Op, failed: Array, *record: Array) -> None:
        super().on_check(op, failed & self.exists & self.active, *record)
