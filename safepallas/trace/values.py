"""Imports the primitives that compute on values, reducing JAX's many to the Program's few."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from safepallas.ir import numerics
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import BOOL, INT, Atom, Buffer, Const, Op, Space, Span, Var, View
from safepallas.trace import composites

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""Each rule takes the importer, the equation and its inputs, and returns a value, a list of values, or None."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _emit(im: Importer, eqn: Any, name: str, inputs: Any, /, **params: Any) -> list[Atom]:
    outputs = tuple(Var(tuple(var.aval.shape), var.aval.dtype) for var in eqn.outvars)
    return list(im.b.append(Op(name, tuple(inputs), outputs, params, source=im.b.source)))


def _shape(eqn: Any) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def foreign(im: Importer, eqn: Any, *inputs: Atom) -> list[Atom]:
    """A pure primitive that the back ends bind again as it is."""
    name = eqn.primitive.name
    known = name in ("gather", "bitcast") or name.startswith("scatter")
    return _emit(im, eqn, name if known else f"`{name}`", inputs, primitive=eqn.primitive, **eqn.params)


@rule("scatter")
def _scatter(im: Importer, eqn: Any, *inputs: Atom) -> Atom:
    return composites.scattered(im, eqn, foreign(im, eqn, *inputs)[0], inputs[0])


_MEANS = ("mean", "_mean", "_var", "average", "_average")


def _spreading(im: Importer, eqn: Any) -> Any:
    """In a mean's gradient the division comes first. Returns the broadcast that then gives each lane its share."""
    value = eqn.outvars[0]
    for other in im.equations:
        if other.invars and other.invars[0] is value and im.within(other, *_MEANS):
            if other.primitive.name == "broadcast_in_dim":
                return other
            value = other.outvars[0] if other.primitive.name in ("reduce_sum", "reshape", "squeeze") else value
    return None


@rule(*ELEMENTWISE, "add_any")
def _elementwise(im: Importer, eqn: Any, *inputs: Atom) -> list[Atom]:
    name, out = eqn.primitive.name.removesuffix("_any"), eqn.outvars[0].aval
    if name == "bitcast_convert_type" and inputs[0].shape != out.shape:
        return foreign(im, eqn, *inputs)
    params: dict[str, Any] = {"primitive": eqn.primitive, **eqn.params}
    if name in numerics.ELEMENTWISE or name in ("edge_mask", "absent_unless"):
        params = {}
    if name == "mul":
        inputs = tuple(im.b.convert(x, out.dtype) for x in inputs)
    if name == "div" and im.within(eqn, *_MEANS) and not im.within(eqn, "sem"):
        params = {"mean": True}
        if isinstance(inputs[1], Const) and (spread := _spreading(im, eqn)):
            im.shares.add(id(spread))
    elif name in ("div", "sub") and im.within(eqn, "cov", "logmeanexp", "sem") and not im.within(eqn, "corrcoef"):
        params = {"by_size": True}
    return _emit(im, eqn, name, (im.b.broadcast(x, _shape(eqn)) for x in inputs), **params)


@rule("copy", "stage", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint", "optimization_barrier")
@rule("device_put", "xla_metadata_value")
def _unchanged(im: Importer, eqn: Any, *inputs: Atom) -> list[Atom]:
    return list(inputs)


@rule("empty")
def _empty(im: Importer, eqn: Any) -> Atom:
    """`lax.empty` and `jnp.empty_like` give unwritten memory."""
    space = Space.BLOCK if _shape(eqn) else Space.SCALAR
    return im.b.load(im.b.alloc(Buffer("an empty array", _shape(eqn), eqn.outvars[0].aval.dtype, space, im.b.source)))


@rule("select_n")
def _select(im: Importer, eqn: Any, which: Atom, *cases: Atom) -> Atom:
    if which.dtype == BOOL:
        return im.b.select(which, cases[-1], cases[0])
    return reduce(lambda rest, n: im.b.select(im.b.equal(which, n), cases[n], rest), range(1, len(cases)), cases[0])


@rule("clamp")
def _clamp(im: Importer, eqn: Any, low: Atom, x: Atom, high: Atom) -> Atom:
    return im.b.apply("min", im.b.apply("max", x, low), high)


@rule("convert_element_type")
def _convert(im: Importer, eqn: Any, x: Atom) -> Atom:
    return im.b.convert(x, eqn.outvars[0].aval.dtype)


@rule("multiple_of")
def _multiple_of(im: Importer, eqn: Any, x: Atom) -> Atom:
    if x.shape:  # a hint about runs of lanes, which only Triton read
        return x
    im.b.effect("require_multiple", [x], divisor=int(eqn.params["values"][0]))
    return im.b.apply("multiple_of", x, divisor=int(eqn.params["values"][0]))


@rule("iota")
def _iota(im: Importer, eqn: Any) -> Atom:
    return im.b.convert(im.b.iota(_shape(eqn), int(eqn.params["dimension"])), eqn.params["dtype"])


@rule("broadcast_in_dim", "broadcast_to")
def _broadcast(im: Importer, eqn: Any, x: Atom) -> Atom:
    dims = eqn.params.get("broadcast_dimensions")
    wide = im.b.broadcast(x, _shape(eqn), dims and _ints(dims))
    of_mean = id(eqn) in im.shares
    im.shares.discard(id(eqn))
    axes = tuple(dim for dim, size in enumerate(wide.shape) if dims is not None and dim not in dims and size > 1)
    # A sum itself never widens a value, so a broadcast that comes from one is its gradient.
    of_sum = axes and isinstance(x, Var) and im.within(eqn, "sum", "_reduce_sum") and not im.within(eqn, "_where")
    return im.b.apply("share", wide, axes=axes, divided=of_mean) if axes and (of_mean or of_sum) else wide


@rule("reshape")
def _reshape(im: Importer, eqn: Any, x: Atom) -> Atom:
    order = eqn.params["dimensions"]
    [out] = _emit(im, eqn, "reshape", [x if order is None else im.b.transpose(x, _ints(order))], merges=True)
    return composites.reshaped(im, eqn, out, x)


@rule("squeeze")
def _squeeze(im: Importer, eqn: Any, x: Atom) -> Atom:
    return im.b.reshape(x, _shape(eqn))


@rule("transpose")
def _transpose(im: Importer, eqn: Any, x: Atom) -> Atom:
    return im.b.transpose(x, _ints(eqn.params["permutation"]))


@rule("slice")
def _slice(im: Importer, eqn: Any, x: Atom) -> list[Atom]:
    strides = eqn.params["strides"] or [1] * len(x.shape)
    return _emit(im, eqn, "slice", [x], starts=_ints(eqn.params["start_indices"]), strides=_ints(strides))


@rule("split", "unstack")
def _split(im: Importer, eqn: Any, x: Atom) -> list[Atom]:
    sizes = _ints(eqn.params.get("sizes", [1] * len(eqn.outvars)))
    parts = (im.b.slice(x, int(eqn.params["axis"]), start, n) for start, n in zip(accumulate((0, *sizes)), sizes))
    return [im.b.reshape(part, var.aval.shape) for part, var in zip(parts, eqn.outvars)]


@rule("concatenate")
def _concatenate(im: Importer, eqn: Any, *parts: Atom) -> Atom:
    return im.b.concatenate(parts, int(eqn.params["dimension"]))


@rule("stack")
def _stack(im: Importer, eqn: Any, *parts: Atom) -> Atom:
    axis = int(eqn.params["axis"])
    shape, dims = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:]), range(len(parts[0].shape) + 1)
    return im.b.concatenate([im.b.broadcast(x, shape, (d for d in dims if d != axis)) for x in parts], axis)


@rule("tile")
def _tile(im: Importer, eqn: Any, x: Atom) -> Atom:
    for axis, count in enumerate(eqn.params["reps"]):
        x = im.b.concatenate([x] * count, axis) if count else im.b.slice(x, axis, 0, 0)
    return x


@rule("rev")
def _flip(im: Importer, eqn: Any, x: Atom) -> list[Atom]:
    return _emit(im, eqn, "flip", [x], axes=_ints(eqn.params["dimensions"]))


@rule("pad")
def _pad(im: Importer, eqn: Any, x: Atom, value: Atom) -> list[Atom]:
    return _emit(im, eqn, "pad", [x, value], config=tuple(map(_ints, eqn.params["padding_config"])))


@rule("roll")
def _roll(im: Importer, eqn: Any, x: Atom, shift: Atom) -> Atom:
    b, axis, stride, along = im.b, eqn.params["axis"], eqn.params["stride"], eqn.params["stride_axis"]

    def roll(part: Atom, extra: int) -> Atom:
        size = x.shape[axis]
        amount = b.apply("rem", b.add(b.apply("rem", b.convert(shift, INT), size), size + extra % size), size)
        return b.emit("roll", [part, amount], part.shape, part.dtype, axis=axis)

    if not stride:
        return roll(x, 0)
    return b.concatenate([roll(b.slice(x, along, i, 1), i * stride) for i in range(x.shape[along])], along)


def _window(im: Importer, x: Atom, starts: tuple[Atom, ...], sizes: tuple[int, ...]) -> View:
    """A traced window of a value is one of a register. As in XLA, it is moved to lie inside."""
    whole = im.b.register("a value", x, x)
    places = (
        im.b.clamp(im.b.convert(start, INT), 0, n - size) if n > size else Const(np.int32(0))
        for start, size, n in zip(starts, sizes, x.shape)
    )
    return View(whole.buffer, tuple(map(Span, places, sizes)))


@rule("dynamic_slice")
def _dynamic_slice(im: Importer, eqn: Any, x: Atom, *starts: Atom) -> Atom:
    return im.b.load(_window(im, x, starts, _shape(eqn)))


@rule("dynamic_update_slice")
def _dynamic_update_slice(im: Importer, eqn: Any, x: Atom, update: Atom, *starts: Atom) -> Atom:
    view = _window(im, x, starts, update.shape)
    im.b.store(view, update)
    return im.b.load(View.of(view.buffer))


@rule(*(f"reduce_{kind}" for kind in numerics.COMBINERS))
def _reduce(im: Importer, eqn: Any, x: Atom) -> Atom:
    return im.b.reduce(eqn.primitive.name.removeprefix("reduce_"), x, _ints(eqn.params["axes"]))


@rule("argmax", "argmin")
def _arg_reduce(im: Importer, eqn: Any, x: Atom) -> list[Atom]:
    return _emit(im, eqn, "arg_reduce", [x], kind=eqn.primitive.name[3:], axes=_ints(eqn.params["axes"]))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulate(im: Importer, eqn: Any, x: Atom) -> list[Atom]:
    axis, reverse = int(eqn.params["axis"]), eqn.params["reverse"]
    # `nonzero` finds a position by counting the lanes before it, so there absent lanes must count.
    params = {"gapless": True} if im.b.source.inside("nonzero") else {}
    return _emit(im, eqn, "cumulate", [x], kind=eqn.primitive.name[3:], axis=axis, reverse=reverse, **params)


@rule("sort")
def _sort(im: Importer, eqn: Any, *operands: Atom) -> list[Atom]:
    # `jnp.sort(descending=True)` flips an ascending sort, so there the absent lanes must come first.
    flipped = im.within(eqn, "sort", "argsort") and any(other.primitive.name == "rev" for other in im.equations)
    quantile = im.within(eqn, "_quantile")
    axis, keys = int(eqn.params["dimension"]), eqn.params["num_keys"]
    return _emit(im, eqn, "sort", operands, axis=axis, keys=keys, flipped=flipped, quantile=quantile)


@rule("top_k")
def _top_k(im: Importer, eqn: Any, x: Atom) -> list[Atom]:
    partition = im.within(eqn, "partition", "argpartition")
    return _emit(im, eqn, "top_k", [x], axis=int(eqn.params["axis"]) % len(x.shape), partition=partition)


@rule("dot_general")
def _dot(im: Importer, eqn: Any, x: Atom, y: Atom) -> list[Atom]:
    numbers = tuple(tuple(map(_ints, pair)) for pair in eqn.params["dimension_numbers"])
    return _emit(im, eqn, "dot", [x, y], dimension_numbers=numbers, precision=eqn.params["precision"])


@rule("debug_print")
def _print(im: Importer, eqn: Any, *values: Atom) -> None:
    im.b.effect("print", values, format=eqn.params["fmt"], original=eqn)


@rule("delay", "trace_value", "request_p_state", "debug_callback")
def _effect(im: Importer, eqn: Any, *values: Atom) -> None:
    im.b.effect("effect", values, primitive=eqn.primitive, **eqn.params)
