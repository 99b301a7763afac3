"""Runs a drafted body in NumPy on blocks that are cut short at each edge. Nothing here pads, masks or uses JAX."""

import itertools
from functools import reduce
from types import SimpleNamespace

import numpy as np


class Block:
    """`real` is a view of the array. `margins` say how many lanes the block lacks before and after each dimension."""

    def __init__(self, real, margins=(), whole=None):
        self.real, self.margins, self.whole = real, margins, whole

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
        return _Atomics(self.real)


class _Atomics:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        functions = {"atomic_add": np.add, "atomic_max": np.maximum, "atomic_min": np.minimum}
        return SimpleNamespace(**{k: lambda v, f=f: f.at(self.array, index, v) for k, f in functions.items()})


def _argsort(x, axis, descending=False):
    return np.argsort(-x.astype(float) if descending else x, axis, kind="stable")


class _NumPy:
    argsort = staticmethod(_argsort)

    def __getattr__(self, name):
        return getattr(np, name)

    def sort(self, x, axis, descending):
        return np.take_along_axis(x, _argsort(x, axis, descending), axis)


def _fori_loop(start, stop, step, carry):
    return reduce(lambda carry, i: step(i, carry), range(start, stop), carry)


def _scan(step, x, axis):
    rows = np.moveaxis(x, axis, 0)
    carries = list(itertools.accumulate(rows, step, initial=np.ones_like(rows[0])))
    return carries[-1], np.stack(carries[1:])


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _widened(x):
    return np.array(x, {"b": bool, "i": np.int64, "u": np.int64}.get(x.dtype.kind, np.float64))


def _block(draft, ref, array, ids):
    index, margins = [], []
    for axis, size in zip(ref.axes, draft.shape(ref)):
        if (width := draft.block.get(axis, size)) is None:
            index.append(0 if ref.kind == "Scratch" else ids[axis])
            continue
        before, after = ref.halo[1:] if ref.halo and ref.halo[0] == axis else (0, 0)
        start, stop = ids.get(axis, 0) * width - before, (ids.get(axis, 0) + 1) * width + after
        margins.append((max(0, -start), max(0, stop - size)))
        index.append(slice(min(stop, size) - start) if ref.kind == "Scratch" else slice(max(0, start), stop))
    # In the end a scratch is as long as its longest block along each sequential axis.
    whole = [
        slice(draft.block[axis]) if axis in draft.sequential and draft.block[axis] else part
        for axis, part in zip(ref.axes, index)
    ]
    return Block(array[(*index, ...)], margins, array[(*whole, ...)])


def expected(draft, shared):
    """The kernel's output. `shared` holds the helpers that are the same for NumPy and JAX."""
    ids, given = {}, iter(draft.arguments())
    steps = {axis: range(count)[:: -1 if axis in draft.backwards else 1] for axis, count in draft.grid.items()}

    def index(axis):
        width = draft.block.get(axis, draft.sizes[axis])
        return np.arange(draft.sizes[axis])[ids.get(axis, 0) * width :][:width]

    scope = shared | {
        "jnp": _NumPy(),
        "lax": SimpleNamespace(cond=lambda which, yes, no: yes() if which else no(), fori_loop=_fori_loop),
        "sp": SimpleNamespace(
            when=lambda condition: lambda run: condition and run(),
            ds=lambda start, size: slice(start, start + size),
            index=index,
        ),
        "step": ids.get,
        "is_last": lambda axis: ids[axis] == steps[axis][-1],
        "cast": lambda x, dtype: x.astype(bool if dtype == "bool" else float if "float" in dtype else int),
        "everything": lambda ref: ref.whole.copy(),
        "padded": lambda ref: ref.load(0),
        "positions": lambda x, axis: np.indices(x.shape)[axis],
        "scan": _scan,
        "softmax": _softmax,
        "store": lambda ref, value: ref.__setitem__(..., value),
        "while_loop": lambda count, step, carry: _fori_loop(0, count, step, carry),
    }
    exec(draft.source, scope)
    arrays = {
        ref.name: _widened(next(given) if "In" in ref.kind else np.full(draft.shape(ref), ref.init or 0, ref.dtype))
        for ref in draft.refs
    }
    for position in itertools.product(*steps.values()):
        ids.update(zip(steps, position))
        for ref in draft.refs:
            if ref.kind == "Scratch" and all(ids[axis] == steps[axis][0] for axis in draft.sequential):
                arrays[ref.name][...] = ref.init
        scope["body"](*(_block(draft, ref, arrays[ref.name], ids) for ref in draft.refs))
    return arrays["o"]
