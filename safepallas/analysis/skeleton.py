"""Evaluates the scalars that depend on program ids alone, over the whole grid at once."""

import math
from collections.abc import Sequence

import numpy as np

from safepallas.analysis import kleene
from safepallas.analysis.kleene import MAYBE, YES, Known
from safepallas.ir import numerics
from safepallas.ir.interpreter import Interpreter
from safepallas.ir.program import BOOL, Axis, Const, Op

MOST_PROGRAMS = 2**25
"""The largest grid that is checked. A loop that would take an array past this size has an unknown index."""


def _loop_depth(ops: Sequence[Op]) -> int:
    return max((_loop_depth(region) + (op.name == "loop") for op in ops for region in op.regions), default=0)


class Skeleton(Interpreter[Known]):
    """Each known scalar is a compact array with a dimension for each grid axis, then one for each level of loops."""

    def __init__(self, axes: Sequence[Axis], ops: Sequence[Op]) -> None:
        super().__init__()
        self.axes = axes
        self.rank = len(axes) + _loop_depth(ops)
        self.paths: dict[Op, Known] = {}
        """For each op, the programs and iterations in which it runs."""
        self.levels: dict[Op, int] = {}
        """For each loop, the dimension of its index."""
        self._sizes = [1 if axis.size is None else axis.size for axis in axes]
        self._path = np.full([min(size, 1) for size in self._sizes] + [1] * (self.rank - len(axes)), YES)
        for level, axis in enumerate(axes):
            self.env[axis.id] = None if axis.size is None else self._count(level, axis.size)
        self.run(ops)

    def _count(self, level: int, size: int) -> np.ndarray:
        return np.arange(size, dtype=np.int32).reshape([size if dim == level else 1 for dim in range(self.rank)])

    def constant(self, atom: Const) -> Known:
        return kleene.constant(atom, self.rank)

    def step(self, op: Op) -> None:
        self.paths[op] = self._path
        super().step(op)

    def default(self, op: Op, *inputs: Known) -> Known:
        if op.name in numerics.ELEMENTWISE and not op.output.shape:
            return kleene.elementwise(op, inputs, self.rank)
        return [kleene.unknown(var.dtype, self.rank) for var in op.outputs]

    def _run_where(self, condition: Known, ops: Sequence[Op]) -> None:
        outer, self._path = self._path, np.minimum(self._path, condition)
        self.run(ops)
        self._path = outer

    def on_cond(self, op: Op, which: Known) -> None:
        for number, region in enumerate(op.regions):
            if op.inputs[0].dtype == BOOL:
                self._run_where(which if number else YES - which, region)
            else:
                self._run_where(MAYBE if which is None else kleene.encode(which == number, BOOL), region)

    def on_loop(self, op: Op, count: Known) -> None:
        size = 0 if count is None else int(count.max(initial=1))
        known = 0 < size * math.prod(self._sizes) <= MOST_PROGRAMS
        self.levels[op] = len(self._sizes)
        index = self.env[op.output] = self._count(len(self._sizes), size) if known else None
        self._sizes.append(size if known else 1)
        if count is not None and (count == size).all():
            self._run_where(YES, op.regions[0])
        else:
            self._run_where(kleene.encode(index < count, BOOL) if known else MAYBE, op.regions[0])
        self._sizes.pop()

    def on_while(self, op: Op) -> None:
        self._run_where(MAYBE, op.regions[0])


def at(value: np.ndarray, position: Sequence[int]) -> np.ndarray:
    """The part of a compact array at a position along its leading dimensions."""
    return value[tuple(index if size > 1 else 0 for index, size in zip(position, value.shape))]
