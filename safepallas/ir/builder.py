"""Appends ops to a body, folding constants and reusing equal ops as it goes."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from safepallas.ir import numerics
from safepallas.ir.dims import ELEMENTWISE, MOVES
from safepallas.ir.program import (
    BOOL,
    FALSE,
    INT,
    TRUE,
    Atom,
    Buffer,
    Const,
    Op,
    Shape,
    Space,
    Var,
    View,
    const,
    is_const,
)
from safepallas.ir.source import NOWHERE, Source

Value = Atom | int | float | bool
PURE = ELEMENTWISE | MOVES | {"iota", "reduce"}
_BOOLEAN = numerics.COMPARISONS | {"is_finite"}


def _simplify(op: Op) -> Atom | None:
    """An existing value or a constant that equals the op's output, if there is one."""
    name, inputs, out = op.name, op.inputs, op.output
    if name in numerics.ELEMENTWISE and all(isinstance(x, Const) for x in inputs):
        return Const(numerics.evaluate(name, [x.value for x in inputs], out.dtype)[()], out.shape)  # type: ignore[union-attr]
    if name == "iota":
        return const(0, out.dtype, out.shape) if out.shape[op.params["axis"]] == 1 else None
    x, y = inputs[0], inputs[-1]
    if name in MOVES or (name == "reduce" and op.params["kind"] in ("and", "or") and 0 not in x.shape):
        moved = inputs[:1] if name == "roll" else inputs
        if isinstance(x, Const) and all(isinstance(z, Const) and Const(z.value) == Const(x.value) for z in moved):
            return Const(x.value, out.shape)
        unchanged = name in ("broadcast", "reshape", "slice", "concatenate", "reduce") and x.shape == out.shape
        return x if unchanged else None
    if name == "convert":
        return x if x.dtype == out.dtype else None
    if name == "select":
        if isinstance(x, Const):
            return inputs[1] if x.value else y
        if out.dtype == BOOL and is_const(inputs[1], True) and is_const(y, False):
            return x
        return y if inputs[1] == y else None
    if len(inputs) != 2 or numerics.is_float(x.dtype):
        return None
    if x == y and name in numerics.COMPARISONS:
        return const(name in ("eq", "le", "ge"), BOOL, out.shape)
    if x == y and name in ("and", "or", "min", "max"):
        return x
    if name == "sub" and x == y:
        return const(0, out.dtype, out.shape)
    if (name == "sub" and is_const(y, 0)) or (name == "div" and is_const(y, 1)):
        return x
    for one, other in ((x, y), (y, x)):
        if x.dtype == out.dtype and isinstance(one, Const):
            full = one.value == const(-1, one.dtype).value
            if (name in ("add", "or") and one.value == 0) or (name == "mul" and one.value == 1):
                return other
            if name == "and" and full:
                return other
            if (name in ("mul", "and") and one.value == 0) or (name == "or" and full):
                return one
    return None


class Builder:
    """Python numbers and smaller shapes are converted and broadcast, as in NumPy."""

    def __init__(self, source: Source = NOWHERE) -> None:
        self.ops: list[Op] = []
        self.source = source
        """The source given to new ops."""
        self.definitions: dict[Var, Op] = {}
        self.constant_buffers: set[Buffer] = set()
        """Buffers that nothing writes, so that two equal loads are one."""
        self.keeps_arrays = False
        """Whether to leave `x * 0` and `x == x` as they are, since masking has yet to see which lanes they lack."""
        self._known: dict[Hashable, Any] = {}

    def append(self, op: Op) -> tuple[Atom, ...]:
        """Adds the op, unless values that equal its outputs exist. Returns the values to use."""
        if op.name in PURE or (op.name == "load" and op.view.buffer in self.constant_buffers and not op.params):
            if len(op.outputs) == 1 and op.name != "load" and (simpler := _simplify(op)) is not None:
                deciding = op.inputs[:1] if op.name == "select" else op.inputs
                arrays = any(isinstance(x, Var) and x.shape for x in deciding)
                if not (self.keeps_arrays and isinstance(simpler, Const) and arrays):
                    return (simpler,)
            key = (op.name, op.inputs, op.views, op.output.shape, op.output.dtype, tuple(op.params.items()))
            if (known := self._known.get(key)) is not None:
                return known
            self._known[key] = op.outputs
        self.ops.append(op)
        self.definitions.update(dict.fromkeys(op.outputs, op))
        return op.outputs

    def remembered(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """What `compute` returned for this key before, if the values that it built are still in scope."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def restart(self, ops: Iterable[Op]) -> None:
        """Forgets everything but these ops."""
        self.ops, self._known = [], {}
        for op in ops:
            self.append(op)

    def emit(self, name: str, inputs: Iterable[Atom], shape: Shape, dtype: Any, /, **params: Any) -> Atom:
        return self.append(Op(name, tuple(inputs), (Var(shape, dtype),), params, source=self.source))[0]

    def effect(self, name: str, inputs: Iterable[Atom] = (), views: Iterable[View] = (), /, **params: Any) -> None:
        self.append(Op(name, tuple(inputs), (), params, tuple(views), source=self.source))

    # Elementwise ops

    def apply(self, name: str, *values: Value, **params: Any) -> Atom:
        typed = values[1:] if name == "select" else values
        dtype = next((x.dtype for x in typed if isinstance(x, Atom)), BOOL if isinstance(typed[0], bool) else INT)
        atoms = [x if isinstance(x, Atom) else const(x, dtype) for x in values]
        shapes = {x.shape for x in atoms} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        inputs = [x if x.shape == shape else self.broadcast(x, shape) for x in atoms]
        return self.emit(name, inputs, shape, BOOL if name in _BOOLEAN else dtype, **params)

    def add(self, x: Value, y: Value) -> Atom:
        return self.apply("add", x, y)

    def sub(self, x: Value, y: Value) -> Atom:
        return self.apply("sub", x, y)

    def mul(self, x: Value, y: Value) -> Atom:
        return self.apply("mul", x, y)

    def less(self, x: Value, y: Value) -> Atom:
        return self.apply("lt", x, y)

    def equal(self, x: Value, y: Value) -> Atom:
        return self.apply("eq", x, y)

    def negate(self, x: Atom) -> Atom:
        op = self.definitions.get(x)  # type: ignore[arg-type]
        return op.inputs[0] if op and op.name == "not" else self.apply("not", x)

    def all_of(self, *conditions: Atom) -> Atom:
        return reduce(partial(self.apply, "and"), (TRUE, *conditions))

    def any_of(self, *conditions: Atom) -> Atom:
        return reduce(partial(self.apply, "or"), (FALSE, *conditions))

    def select(self, condition: Atom, yes: Value, no: Value, **params: Any) -> Atom:
        return self.apply("select", condition, yes, no, **params)

    def clamp(self, x: Value, low: Value, high: Value) -> Atom:
        return self.apply("max", self.apply("min", x, high), low)

    def convert(self, x: Atom, dtype: Any) -> Atom:
        return self.emit("convert", [x], x.shape, np.dtype(dtype))

    # Shapes

    def iota(self, shape: Shape, axis: int) -> Atom:
        return self.emit("iota", [], shape, INT, axis=axis)

    def broadcast(self, x: Atom, shape: Shape, dims: Iterable[int] | None = None) -> Atom:
        """`dims` says where each dimension of `x` goes, in any order. By default they are the trailing ones."""
        dims = tuple(range(len(shape) - len(x.shape), len(shape)) if dims is None else dims)
        if x.shape == shape and dims == tuple(range(len(shape))):
            return x
        x = self.transpose(x, sorted(range(len(dims)), key=dims.__getitem__))
        return self.emit("broadcast", [x], shape, x.dtype, dims=tuple(sorted(dims)))

    def reshape(self, x: Atom, shape: Iterable[int]) -> Atom:
        return self.emit("reshape", [x], tuple(shape), x.dtype)

    def transpose(self, x: Atom, permutation: Iterable[int]) -> Atom:
        order = tuple(permutation)
        if order == tuple(range(len(order))):
            return x
        return self.emit("transpose", [x], tuple(x.shape[dim] for dim in order), x.dtype, permutation=order)

    def slice(self, x: Atom, axis: int, start: int, size: int, stride: int = 1) -> Atom:
        def one(value: int, others: Sequence[int]) -> tuple[int, ...]:
            return (*others[:axis], int(value), *others[axis + 1 :])

        starts, strides = one(start, [0] * len(x.shape)), one(stride, [1] * len(x.shape))
        return self.emit("slice", [x], one(size, x.shape), x.dtype, starts=starts, strides=strides)

    def concatenate(self, parts: Sequence[Atom], axis: int) -> Atom:
        first = parts[0]
        shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
        return self.emit("concatenate", [x for x in parts if x.shape[axis]] or [first], shape, first.dtype, axis=axis)

    def reduce(self, kind: str, x: Atom, axes: Iterable[int] | None = None) -> Atom:
        axes = tuple(range(len(x.shape)) if axes is None else sorted(axes))
        shape = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
        return self.emit("reduce", [x], shape, x.dtype, kind=kind, axes=axes)

    def any(self, x: Atom) -> Atom:
        return self.reduce("or", x)

    # Memory

    def alloc(self, buffer: Buffer) -> View:
        self.effect("alloc", (), [View.of(buffer)])
        return View.of(buffer)

    def register(self, name: str, like: Any, value: Atom | None = None) -> View:
        """A new local with the shape and dtype of `like`."""
        view = self.alloc(Buffer(name, tuple(like.shape), like.dtype, Space.REGISTER, self.source))
        if value is not None:
            self.store(view, value)
        return view

    def load(self, view: View, mask: Atom = TRUE, **params: Any) -> Atom:
        out = Var(view.shape, view.buffer.dtype)
        return self.append(Op("load", (self.broadcast(mask, view.shape),), (out,), params, (view,), (), self.source))[0]

    def store(self, view: View, value: Value, mask: Atom = TRUE, name: str = "store", **params: Any) -> None:
        value = value if isinstance(value, Atom) else const(value, view.buffer.dtype)
        if not is_const(mask, False):
            self.effect(name, [self.broadcast(x, view.shape) for x in (mask, value)], [view], **params)

    # Control flow

    def region(self, build: Callable[[], object]) -> tuple[Op, ...]:
        outer, source, known, self.ops = self.ops, self.source, len(self._known), []
        build()
        ops, self.ops, self.source = self.ops, outer, source
        while len(self._known) > known:  # the region's values go out of scope
            self._known.popitem()
        return tuple(ops)

    def cond(self, which: Atom, branches: Sequence[Callable[[], object]]) -> None:
        """Runs branch number `which`: a bool, or an int32 in range."""
        if isinstance(which, Const):
            branches[int(which.value)]()
        elif any(regions := tuple(self.region(branch) for branch in branches)):
            op = Op("cond", (which,), regions=regions, source=self.source)
            if (
                self.ops
                and (last := self.ops[-1]).name == "cond"
                and (last.inputs, last.source) == ((which,), op.source)
            ):
                op = replace(op, regions=tuple(map(operator.add, self.ops.pop().regions, regions)))
            self.append(op)

    def when(self, condition: Atom, build: Callable[[], object]) -> None:
        self.cond(condition, [lambda: None, build])

    def loop(self, count: Atom, build: Callable[[Atom], object], index: Var | None = None, **params: Any) -> None:
        """Runs the body for each index from 0 up to `count`."""
        index = index or Var((), INT)
        self.definitions[index] = Op("loop", (count,), (index,))
        if not (isinstance(count, Const) and count.value <= 0):
            self.append(Op("loop", (count,), (index,), params, (), (self.region(lambda: build(index)),), self.source))
