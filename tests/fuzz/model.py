"""Runs a drafted body in NumPy on blocks that are cut short at each edge. Nothing here pads, masks or uses JAX."""

import inspect
import itertools
from types import SimpleNamespace

import numpy as np

from fuzz import twins

_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_ATOMICS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


class Block:
    """`real` is a view of the array. `margins` say how many lanes the block lacks before and after each dimension."""

    def __init__(self, real, margins=(), index=...):
        self.real, self.margins, self.index = real, margins, index

    def __getitem__(self, index):
        return np.array(self.real[index])

    def __setitem__(self, index, value):
        self.real[index] = value

    def load(self, other):
        return np.pad(self.real, self.margins, constant_values=other)

    @property
    def mask(self):
        return np.pad(np.ones(self.real.shape, bool), self.margins)

    @property
    def at(self):
        return _Indexer(self.real)

    def __getattr__(self, name):
        return lambda value: _ATOMICS[name.removeprefix("atomic_")].at(self.real, self.index, value)


class _Indexer:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return Block(self.array, index=index)


class Scratch(Block):
    """Along a wide dimension it is as long as the longest block that has been stored since it was reset."""

    def __init__(self, shape, dtype, wide):
        self.array, self.wide = np.zeros(shape, dtype), wide
        self.reset(0)

    def reset(self, value):
        self.array[...], self.reach = value, np.zeros(self.array.ndim, int)

    def cut(self, lengths):
        return self.array[(*map(slice, lengths), ...)]

    def __setitem__(self, index, value):
        self.real[index], self.reach = value, np.maximum(self.reach, self.real.shape).astype(int)

    def everything(self):
        return self.cut(np.where(self.wide, self.reach, self.real.shape).astype(int)).copy()


def _wide(dtype):
    return bool if dtype == "bool" else np.float64 if "float" in dtype else np.int64


class _Run:
    def __init__(self, draft, arguments):
        self.draft, self.ids, self.steps, given = draft, {}, {}, iter(arguments)
        self.held = {ref.name: self._start(ref, given) for ref in draft.refs}
        atomics = {f"atomic_{k}": lambda ref, value, k=k: getattr(ref, k)(value) for k in _ATOMICS}
        self.scope = twins.NUMPY | {
            "sp": SimpleNamespace(
                when=lambda condition: lambda run: condition and run(),
                ds=lambda start, size: slice(start, start + size),
                index=self._index,
                **atomics,
            ),
            "step": self.ids.get,
            "is_first": lambda axis: self.ids[axis] == self.steps[axis][0],
            "is_last": lambda axis: self.ids[axis] == self.steps[axis][-1],
            "cast": lambda x, dtype: x.astype(_wide(dtype)),
            "everything": Scratch.everything,
            "padded": lambda ref: ref.load(0),
            "reset": Scratch.reset,
            "store": lambda ref, value: ref.__setitem__(..., value),
        }
        exec(draft.source, self.scope)
        sources = (*draft.steps.values(), *(source for ref in draft.refs for source in ref.window.values()))
        self.functions = {source: eval(source, self.scope) for source in sources}

    def _start(self, ref, given):
        if ref.kind == "Scratch":
            widths = self.draft.widths(ref.axes)
            return Scratch(list(widths.values()), _wide(ref.dtype), [axis in ref.wide for axis in widths])
        array = next(given) if "In" in ref.kind else np.full(self.draft.shape(ref), ref.init or 0)
        return np.array(array, _wide(ref.dtype))

    def _call(self, source):
        function = self.functions[source]
        return function(*((self.held | self.ids)[name] for name in inspect.getargs(function.__code__).args))

    def _place(self, axis):
        if (width := self.draft.block.get(axis, self.draft.sizes[axis])) is None:
            return self.ids[axis]
        return slice(self.ids.get(axis, 0) * width, (self.ids.get(axis, 0) + 1) * width)

    def _index(self, axis):
        return np.arange(self.draft.sizes[axis])[self._place(axis)]

    def _block(self, ref):
        held, index, margins = self.held[ref.name], [], []
        if ref.kind == "Scratch":
            held.real = held.cut(len(self._index(axis)) for axis in self.draft.widths(ref.axes))
            return held
        for dim, (axis, size) in enumerate(zip(ref.axes, held.shape) if ref.is_blocked else ()):
            place = self._call(ref.window[axis]) if axis in ref.window else self._place(axis)
            if isinstance(place, list):
                held, place = np.take(held, place, dim), slice(0, len(place))
            if isinstance(place, slice):
                margins.append((max(0, -place.start), max(0, place.stop - size)))
                place = slice(max(0, place.start), place.stop)
            index.append(place)
        return Block(held[(*index, ...)], margins)

    def _steps(self, axis, count):
        if (source := self.draft.steps.get(axis)) in (None, "reversed"):
            return range(count)[:: -1 if source else 1]
        return range(*np.clip(self._call(source), 0, count))

    def visit(self, grid):
        """Runs each program that has the ids fixed so far. `grid` holds the other axes."""
        for ref in self.draft.refs if len(grid) == len(self.draft.sequential) else ():
            if ref.kind == "Scratch" and ref.init is not None:
                self.held[ref.name].reset(ref.init)
        if not grid:
            return self.scope["body"](*map(self._block, self.draft.refs))
        axis, count = next(iter(grid.items()))
        self.steps[axis] = self._steps(axis, count)
        for step in self.steps[axis]:
            self.ids[axis] = step
            self.visit(dict(itertools.islice(grid.items(), 1, None)))


def expected(draft, arguments):
    """The kernel's outputs."""
    run = _Run(draft, arguments)
    run.visit(draft.grid)
    return [run.held[ref.name] for ref in draft.outputs]
