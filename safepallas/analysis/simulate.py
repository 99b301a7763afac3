"""Runs the part of a body that data does not decide, with its arrays and memory, once for each kind of program.

Programs that agree on every scalar that feeds an array or a branch behave alike, so a grid of millions usually has a
handful of kinds. A run of equal steps is followed only until memory stops changing.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from safepallas.analysis import kleene
from safepallas.analysis.kleene import NO, YES, Known
from safepallas.analysis.skeleton import Skeleton, at
from safepallas.ir import numerics
from safepallas.ir.dims import MOVES
from safepallas.ir.interpreter import Interpreter
from safepallas.ir.program import BOOL, Atom, Buffer, Const, Op, Var, View, walk

WORK = 4 * 10**8
"""How many lanes a simulation may touch. What it has not settled by then is checked at run time."""
LAST_LOOK = WORK // 20
"""The same, where settling anything has become unlikely."""
_LANES_AN_OP = 4000
EVALUATED = frozenset(numerics.ELEMENTWISE) | MOVES | {"iota", "reduce", "load"}
Memory = dict[Buffer, Known]


class OutOfWork(Exception):
    pass


def _compact(x: np.ndarray) -> np.ndarray:
    return x[(*(slice(0, 1) if stride == 0 else slice(None) for stride in x.strides), ...)]


def _pad(op: Op, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    out = np.full(op.output.shape, value)
    places = [low + np.arange(n) * (gap + 1) for (low, _, gap), n in zip(op.params["config"], x.shape)]
    inside = [(place >= 0) & (place < n) for place, n in zip(places, out.shape)]
    out[np.ix_(*(place[keep] for place, keep in zip(places, inside)))] = x[np.ix_(*inside)]
    return out


def _slice(op: Op, x: np.ndarray) -> np.ndarray:
    windows = zip(op.params["starts"], op.params["strides"], op.output.shape)
    return x[tuple(slice(start, start + size * stride, stride) for start, stride, size in windows)]


def _broadcast(op: Op, x: np.ndarray) -> np.ndarray:
    return np.expand_dims(x, [dim for dim in range(len(op.output.shape)) if dim not in op.params["dims"]])


_MOVES: dict[str, Any] = {
    "broadcast": _broadcast,
    "reshape": lambda op, x: x.reshape(op.output.shape),
    "transpose": lambda op, x: x.transpose(op.params["permutation"]),
    "slice": _slice,
    "flip": lambda op, x: np.flip(x, op.params["axes"]),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.params["axis"]),
    "roll": lambda op, x, shift: np.roll(x, shift, op.params["axis"]),
    "pad": _pad,
}


class Simulation(Interpreter[Known]):
    """`given` holds the scalars that come from the skeleton, and `telling` those of them that tell programs apart."""

    def __init__(
        self, skeleton: Skeleton, ops: Sequence[Op], levels: dict[Var, int], given: set[Var], telling: set[Var]
    ):
        super().__init__()
        self.skeleton, self.ops, self.levels, self.given, self.telling = skeleton, ops, levels, given, telling
        self.memory: Memory = {}
        self.position = [0] * skeleton.rank
        self.certain = True
        """Whether the current op is sure to run."""
        self.doubted: set[Hashable] = set()
        self.failed: dict[Hashable, tuple[list[int], list[Known]]] = {}
        """For each question, the ids and numbers of the first program in which it surely fails."""
        self._questions = {op.params["question"] for op in walk(ops) if op.name == "check"}
        self._work = WORK
        self._outcomes: dict[Hashable, Memory] = {}

    def constant(self, atom: Const) -> Known:
        return kleene.constant(atom, len(atom.shape))

    def read(self, atom: Atom) -> Known:
        if isinstance(atom, Const):
            return self.constant(atom)
        if atom in self.given:
            return np.asarray(at(self.skeleton.env[atom], self.position))
        return self.env[atom] if atom in self.env else kleene.unknown(atom.dtype, len(atom.shape))

    def _spend(self, *values: Known) -> None:
        self._work -= _LANES_AN_OP + sum(value.size for value in values if value is not None)
        if self._work < 0:
            raise OutOfWork

    # Values

    def default(self, op: Op, *inputs: Known) -> Known:
        self._spend(*inputs)
        if op.name not in MOVES:
            return kleene.elementwise(op, inputs, len(op.output.shape))
        if any(x is None for x in inputs):
            return kleene.unknown(op.output.dtype, len(op.output.shape))
        return _compact(_MOVES[op.name](op, *(np.broadcast_to(x, a.shape) for x, a in zip(inputs, op.inputs))))

    def on_iota(self, op: Op) -> Known:
        shape = [size if dim == op.params["axis"] else 1 for dim, size in enumerate(op.output.shape)]
        return np.arange(np.prod(shape), dtype=op.output.dtype).reshape(shape)

    def on_reduce(self, op: Op, x: Known) -> Known:
        self._spend(x)
        kind, axes, dtype = op.params["kind"], op.params["axes"], op.output.dtype
        if x is None or (dtype == BOOL and kind == "xor"):
            return kleene.unknown(dtype, len(op.output.shape))
        combiner = {"or": "max", "and": "min"}.get(kind, kind) if dtype == BOOL else numerics.COMBINERS[kind]
        x = x if combiner in ("max", "min") else np.broadcast_to(x, op.inputs[0].shape)
        start = kleene.constant(numerics.identity(kind, dtype), 0)
        return np.asarray(numerics.ELEMENTWISE[combiner].reduce(x, axes, x.dtype, initial=start))  # type: ignore[attr-defined]

    # Memory

    def _contents(self, buffer: Buffer, memory: Memory | None = None) -> Known:
        return (self.memory if memory is None else memory).get(buffer, kleene.unknown(buffer.dtype, len(buffer.shape)))

    def _places(self, view: View) -> list[np.ndarray] | None:
        """For each dimension, the position of each lane: 0 where the view takes the whole of a uniform dimension."""
        places, rank = [], len(view.shape)
        for span, dim in zip(view.spans, view.lane_dims):
            if (start := self.read(span.start)) is None:
                return None
            start = start.reshape(start.shape + (1,) * (rank - start.ndim))
            along = [-1 if d == dim else 1 for d in range(rank)]
            steps = 0 if span.size is None else np.arange(span.size).reshape(along)
            places.append(start + steps * span.stride)
        return places

    def on_alloc(self, op: Op) -> None:
        self.memory = {buffer: value for buffer, value in self.memory.items() if buffer is not op.view.buffer}

    def on_load(self, op: Op, mask: Known) -> Known:
        view, rank = op.view, len(op.view.shape)
        contents = self._contents(view.buffer)
        if contents is None or view.is_whole:
            return contents
        places = self._places(view)
        if places is None:  # only a dimension along which the contents are uniform can be indexed blindly
            for dim, span in enumerate(view.spans):
                if contents is not None and self.read(span.start) is None:
                    contents = kleene.join(
                        contents.min(dim, keepdims=True), contents.max(dim, keepdims=True), op.output.dtype
                    )
            spans = tuple(
                span if self.read(span.start) is not None else span._replace(start=Const(np.int32(0), span.start.shape))
                for span in view.spans
            )
            places = self._places(View(view.buffer, spans))
        if contents is None or places is None:
            return None
        uniform = np.zeros((1,) * rank, int)
        value = contents[tuple(np.clip(p, 0, n - 1) if n > 1 else uniform for p, n in zip(places, contents.shape))]
        self._spend(value)
        return np.asarray(value)

    def on_store(self, op: Op, mask: Known, value: Known, *present: Known) -> None:
        view, buffer = op.view, op.view.buffer
        old = self._contents(buffer)
        self._spend(old, value)
        if view.is_whole:
            new = kleene.select(mask, value, old, buffer.dtype)
        elif old is None and value is not None and buffer.shape == (1,) * len(buffer.shape):
            new = kleene.select(mask.reshape(buffer.shape), value.reshape(buffer.shape), old, buffer.dtype)
        elif old is None or value is None:
            new = None
        elif (places := self._places(view)) is None:
            ends = (np.asarray(end).reshape((1,) * old.ndim) for end in (value.min(), value.max()))
            new = reduce(lambda x, y: kleene.join(x, y, buffer.dtype), ends, old)
        else:
            new = self._scatter(view, places, old, mask, value)
        self.memory = self.memory | {buffer: new}

    def _scatter(self, view: View, places: list[np.ndarray], old: np.ndarray, mask: Known, value: Known) -> Known:
        shape = list(view.buffer.shape)
        for dim, lanes in enumerate(view.lane_dims):
            if (
                lanes is not None
                and view.spans_all(dim)
                and old.shape[dim] == mask.shape[lanes] == value.shape[lanes] == 1
            ):
                shape[dim], places[dim] = 1, np.zeros((1,) * value.ndim, int)
        *places, mask, value = np.broadcast_arrays(*places, mask, value)
        chosen = reduce(np.logical_and, ((p >= 0) & (p < n) for p, n in zip(places, shape)), mask != NO)
        new, where = np.broadcast_to(old, shape).copy(), tuple(p[chosen] for p in places)
        if (stored := kleene.select(mask[chosen], value[chosen], new[where], view.buffer.dtype)) is None:
            return None
        new[where] = stored
        self._spend(new, *[mask] * 8)
        for dim in range(new.ndim):
            new = first if (new == (first := new.take([0], dim))).all() else new
        return new

    def on_atomic(self, op: Op, mask: Known, value: Known) -> None:
        self.on_alloc(op)

    def on_check(self, op: Op, failed: Known, *numbers: Known) -> None:
        if failed == YES and self.certain:
            self.failed.setdefault(op.params["question"], (list(self.position), list(numbers)))
        elif failed != NO:
            self.doubted.add(op.params["question"])
        if self.doubted | self.failed.keys() == self._questions:  # all that is left to find is a sure failure
            self._work = min(self._work, LAST_LOOK)

    # Control flow

    def _state(self) -> Hashable:
        self._spend(*self.memory.values())
        return frozenset((buffer, x.shape, x.tobytes()) for buffer, x in self.memory.items() if x is not None)

    def _one_of(self, runs: Sequence[Callable[[], object]]) -> None:
        before, certain, outcomes = self.memory, self.certain, []
        for run in runs:
            self.memory, self.certain = before, False
            run()
            outcomes.append(self.memory)
        self.certain = certain
        self.memory = {
            buffer: reduce(lambda x, y: kleene.join(x, y, buffer.dtype), (self._contents(buffer, m) for m in outcomes))
            for buffer in outcomes[0]
        }

    def _any_number_of(self, run: Callable[[], object]) -> None:
        state = None
        while state != (state := self._state()):
            self._one_of([lambda: None, run])

    def on_cond(self, op: Op, which: Known) -> None:
        if (which := kleene.decode(which, op.inputs[0])) is None:
            self._one_of([lambda region=region: self.run(region) for region in op.regions])  # type: ignore[misc]
        else:
            self.run(op.regions[int(which)])

    def on_while(self, op: Op) -> None:
        state = None
        while self._contents(op.view.buffer) == YES and state != (state := self._state()):
            self.run(op.regions[0])
        if self._contents(op.view.buffer) != NO:
            self._any_number_of(lambda: self.run(op.regions[0]))

    def on_loop(self, op: Op, count: Known) -> None:
        if count is None or op.output not in self.levels:
            self._any_number_of(lambda: self.run(op.regions[0]))
        else:
            used = {atom for inner in walk(op.regions[0]) for atom in inner.uses()}
            self._repeat(self.levels[op.output], int(count), self.telling & used, lambda: self.run(op.regions[0]))

    def _repeat(
        self, level: int, count: int, telling: set[Var], run: Callable[[], object], fresh: bool = False
    ) -> None:
        """Calls `run` at each position along a level that could differ from the one before."""
        differs = np.arange(max(count, 0)) == 0
        for var in telling:
            if len(rows := at(self.skeleton.env[var], self.position[:level])[:count]) > 1:
                differs[1:] |= (rows[1:] != rows[:-1]).reshape(len(rows) - 1, -1).any(1)
        starts = np.flatnonzero(differs)
        for start, stop in zip(starts, np.append(starts[1:], count)):
            state = None
            for self.position[level] in range(start, start + 1 if fresh else stop):
                self.memory = {} if fresh else self.memory
                if state == (state := self._state()):
                    break
                run()
        self.position[level] = 0

    def run_grid(self, level: int = 0) -> None:
        axes = self.skeleton.axes
        scalars = tuple(at(self.skeleton.env[var], self.position[:level]).tobytes() for var in self.telling)
        if (key := (level, self.certain, scalars, self._state())) not in self._outcomes:
            if level == len(axes):
                self.run(self.ops)
            elif (size := axes[level].size) is None and not axes[level].parallel:
                self._any_number_of(lambda: self.run_grid(level + 1))
            else:
                count = 1 if size is None else size
                self._repeat(level, count, self.telling, lambda: self.run_grid(level + 1), axes[level].parallel)
            self._outcomes[key] = self.memory
        self.memory = self._outcomes[key]
