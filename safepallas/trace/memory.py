"""Imports accesses to refs, giving each one form: a single view of a buffer, with a mask."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from safepallas import _jax
from safepallas.errors import RefTypeError
from safepallas.ir.builder import Builder
from safepallas.ir.program import INT, TRUE, Atom, Buffer, Const, Space, Span, View, const, is_const
from safepallas.trace.access import arrays_at
from safepallas.trace.values import rule

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer


class Unsupported(Exception):
    """The body uses a part of Pallas that a Program cannot hold, such as a copy to another device."""


def buffer_for(name: str, aval: Any, source: Any) -> Buffer:
    """The buffer behind a raw ref of this type."""
    if kind := _jax.semaphore_type(aval.dtype):
        return Buffer(name, tuple(aval.shape), INT, Space.SEMAPHORE, source, kind)
    if _jax.tpu_key_kind(aval.dtype) and not aval.shape:
        return Buffer(name, (1, 2), np.dtype(np.uint32), Space.SCALAR, source)
    spaces = {"smem": Space.SCALAR, "any": Space.GLOBAL, "hbm": Space.GLOBAL, "gmem": Space.GLOBAL}
    return Buffer(name, tuple(aval.shape), aval.dtype, spaces.get(str(aval.memory_space), Space.BLOCK), source)


def as_index(b: Builder, index: Atom | int) -> Atom:
    """An integer as int32. A huge one saturates, so that it does not wrap round to a valid index."""
    index = index if isinstance(index, Atom) else const(index, np.int64)
    if index.dtype.itemsize > 4:
        index = b.clamp(index, -(2**31) * (index.dtype.kind == "i"), 2**31 - 1)
    return b.convert(index, INT)


def _position(im: Importer, index: Any, size: int) -> Atom:
    """A static negative index counts from the end."""
    static, index = not im.is_traced(index), as_index(im.b, index)
    return im.b.add(index, size) if static and isinstance(index, Const) and -size <= index.value < 0 else index


def _narrow(im: Importer, outer: Span, whole: bool, index: Any) -> Span:
    assert outer.size is not None
    b, low, high = im.b, outer.low, outer.high
    if not whole:
        end = b.add(outer.start, b.add(b.mul(b.sub(outer.length or outer.size, 1), outer.stride), 1))
        low = outer.start if low is None else b.apply("max", low, outer.start)
        high = end if high is None else b.apply("min", high, end)
    start = _position(im, index.start if isinstance(index, pl.Slice) else index, outer.size)
    if outer.stride > 1:  # so that a huge index does not wrap round to a valid one
        start = b.clamp(start, -(2**30) // outer.stride, 2**30 // outer.stride)
    start = b.add(outer.start, b.mul(start, outer.stride))
    if not isinstance(index, pl.Slice):
        return Span(start, None, 1, low, high)
    size: Any = int(index.size.value) if isinstance(index.size, Const) else index.size
    if isinstance(size, Atom):
        return Span(start, outer.size, outer.stride * index.stride, low, high, b.convert(size, INT))
    return Span(start, int(size), outer.stride * index.stride, low, high)


def _index(im: Importer, view: View, indices: Sequence[Any]) -> tuple[View, int]:
    """Indexes a view again. Also returns how many windows NumPy would put before the index arrays."""
    spans, windows = list(view.spans), [dim for dim, span in enumerate(view.spans) if span.size is not None]
    if view.gather_shape:
        raise RefTypeError(
            f"a view of `{view.buffer.name}` that was made with an index array cannot be indexed again.",
            im.b.source.line,
            "Give all the indices at once, or load the view and index the value.",
        )
    for dim, index in zip(windows, indices):
        spans[dim] = _narrow(im, spans[dim], view.spans_all(dim) and spans[dim].low is None, index)
    shape = np.broadcast_shapes(*(span.start.shape for span in spans))
    spans = [span._replace(start=im.b.broadcast(span.start, shape)) if span.start.shape else span for span in spans]
    return View(view.buffer, tuple(spans)), arrays_at(indices) if shape else 0


def _reinterpret(im: Importer, x: Atom, transform: Any) -> tuple[Atom, Callable[[Atom], Atom]]:
    """Applies a ref's reshape, transpose or bitcast to its contents. Also returns the way back."""
    b = im.b
    if hasattr(transform, "permutation"):
        return b.transpose(x, transform.permutation), lambda y: b.transpose(
            y, map(int, np.argsort(transform.permutation))
        )
    if hasattr(transform, "dtype"):
        return im.call(_jax.bitcast_to(transform.dtype), x), lambda y: im.call(_jax.bitcast_to(x.dtype), y)
    if type(transform).__name__ == "ReshapeTransform":  # a padding has a `shape` too
        return b.reshape(x, transform.shape), lambda y: b.reshape(y, x.shape)
    raise Unsupported(type(transform).__name__)


def refuse_transform(name: str, line: Any) -> RefTypeError:
    return RefTypeError(
        f"`{name}` is in global memory, where a ref can only be indexed: not transposed, reshaped or bitcast.",
        line,
        f"Load a window and transform the value, as in `{name}[rows, columns].T`, "
        "or transform the array before the call.",
    )


class Place:
    """A buffer under a chain of index layers and transforms. A transformed ref is staged in a register."""

    def __init__(self, im: Importer, buffer: Buffer, layers: Sequence[Any]) -> None:
        self.b, self.view, self.before = im.b, View.of(buffer), 0
        self.staged: list[tuple[View, View, Callable[[Atom], Atom]]] = []
        for layer in layers:
            indices = layer if isinstance(layer, tuple) else getattr(layer, "indices", None)
            if indices is not None:
                if any(isinstance(index, Buffer) for index in jax.tree.leaves(indices)):
                    raise Unsupported("a ref used as an index")
                self.view, self.before = _index(im, self.view, indices)
            elif buffer.space is Space.GLOBAL:
                raise refuse_transform(buffer.name, im.b.source.line)
            else:
                value, undo = _reinterpret(im, self.load(), layer)
                register = im.b.alloc(Buffer(buffer.name, value.shape, value.dtype, Space.REGISTER, buffer.source))
                im.b.store(register, value)
                self.staged.append((self.view, register, undo))
                self.view = register
        count, dims = len(self.view.gather_shape), list(range(len(self.view.shape)))
        self.order = dims[count : count + self.before] + dims[:count] + dims[count + self.before :]
        """The dimension of the view behind each one that the user sees."""

    def _inward(self, x: Atom) -> Atom:
        seen = self.b.broadcast(x, tuple(self.view.shape[dim] for dim in self.order))
        return self.b.transpose(seen, map(int, np.argsort(self.order)))

    def load(self, mask: Atom = TRUE) -> Atom:
        if is_const(mask, True) and not self.view.gather_shape:
            return self.b.load(self.view)
        return self.b.transpose(self.b.load(self.view, self._inward(mask)), self.order)

    def store(self, value: Atom, mask: Atom = TRUE, **params: Any) -> None:
        self.b.store(self.view, self._inward(value), self._inward(mask), **params)
        for original, register, undo in reversed(self.staged):
            self.b.store(original, undo(self.b.load(register)))


def _access(
    im: Importer,
    eqn: Any,
    kind: str,
    buffer: Buffer,
    layers: Any,
    value: Any = None,
    mask: Any = None,
    other: Any = None,
) -> list[Atom]:
    place, mask = Place(im, buffer, layers), TRUE if mask is None else mask
    if any(span.length for span in place.view.spans):
        raise RefTypeError(
            f"a window of `{buffer.name}` that is loaded or stored needs a static size.",
            im.b.source.line,
            "Use the largest size, and pass mask= to say which lanes count.",
        )
    old = place.load(mask) if kind == "load" or (kind == "swap" and im.is_used(eqn.outvars[0])) else value
    if other is not None:
        old = im.b.apply("fill", old, im.b.convert(other, old.dtype))
    if kind in ("store", "swap"):
        place.store(value, mask)
    elif kind != "load":
        place.store(value, mask, name="atomic", kind=kind)
    return [old][: len(eqn.outvars)]


@rule("safepallas_access")
def _own_access(im: Importer, eqn: Any, *leaves: Any) -> list[Atom]:
    raw, *operands = jax.tree.unflatten(eqn.params["tree"], leaves)
    return _access(im, eqn, eqn.params["kind"], raw or eqn.params["buffer"], *operands)


@rule("get")
def _get(im: Importer, eqn: Any, buffer: Buffer, *leaves: Any) -> list[Atom]:
    [x] = _access(im, eqn, "load", buffer, jax.tree.unflatten(eqn.params["tree"], leaves))
    is_words = (dtype := eqn.outvars[0].aval.dtype) != x.dtype and _jax.is_key(dtype) and not _jax.tpu_key_kind(dtype)
    return [im.call(lambda words: _jax.wrapped_key(words, dtype), x) if is_words else x]


@rule("swap", "addupdate")
def _swap(im: Importer, eqn: Any, buffer: Buffer, value: Atom, *leaves: Any) -> list[Atom]:
    kind = "swap" if eqn.primitive.name == "swap" else "sum"
    return _access(im, eqn, kind, buffer, jax.tree.unflatten(eqn.params["tree"], leaves), value)


@rule("masked_load")
def _masked_load(im: Importer, eqn: Any, *leaves: Any) -> list[Atom]:
    buffer, layers, mask, other = jax.tree.unflatten(eqn.params["args_tree"], leaves)
    return _access(im, eqn, "load", buffer, layers, None, mask, other)


@rule("masked_swap")
def _masked_swap(im: Importer, eqn: Any, *leaves: Any) -> list[Atom]:
    buffer, layers, value, mask = jax.tree.unflatten(eqn.params["args_tree"], leaves)
    return _access(im, eqn, "swap", buffer, layers, value, mask, None if mask is None else value)


@rule("atomic_rmw")
def _triton_atomic(im: Importer, eqn: Any, *leaves: Any) -> list[Atom]:
    """JAX's own atomics, before 0.12."""
    kind = {"add": "sum"}.get(name := eqn.params["atomic_type"].value, name)
    if kind == "xchg" or im.is_used(eqn.outvars[0]):
        raise Unsupported("the old value of an atomic")
    return _access(im, eqn, kind, *jax.tree.unflatten(eqn.params["args_tree"], leaves))


@rule("run_state")
def _run_state(im: Importer, eqn: Any, *values: Any) -> list[Atom]:
    jaxpr = eqn.params["jaxpr"]
    if not all(eqn.params["is_initialized"]) or any(isinstance(x, Buffer) for x in values):
        raise Unsupported("`run_state` over other refs")
    views = [im.b.alloc(buffer_for("a ref of `run_state`", var.aval, im.b.source)) for var in jaxpr.invars]
    for view, value in zip(views, values):
        im.b.store(view, value)
    im.inline(jaxpr, [view.buffer for view in views])
    return list(map(im.b.load, views))


@rule("run_scoped")
def _run_scoped(im: Importer, eqn: Any, *inputs: Any) -> list[Any]:
    jaxpr = eqn.params["jaxpr"]
    if eqn.params.get("collective_axes"):
        raise Unsupported("memory shared between cores")
    fresh = [*jaxpr.constvars, *jaxpr.invars][len(inputs) :]
    names = _jax.argument_names(jaxpr)[-len(fresh) :] or ["a scoped ref"] * len(fresh)
    buffers = [im.b.alloc(buffer_for(name, var.aval, im.b.source)).buffer for name, var in zip(names, fresh)]
    return im.inline(jaxpr, [*inputs, *buffers])


@rule("new_ref", "empty_ref")
def _new_ref(im: Importer, eqn: Any, *value: Atom) -> Buffer:
    view = im.b.alloc(buffer_for("a new ref", eqn.outvars[0].aval, im.b.source))
    if value:
        im.b.store(view, value[0])
    return view.buffer


@rule("freeze")
def _freeze(im: Importer, eqn: Any, buffer: Buffer) -> Atom:
    return im.b.load(View.of(buffer))
