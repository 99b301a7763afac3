"""Marks the functions of JAX that take a size from their operand's shape, so that masking can use its real extent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from safepallas.ir import numerics
from safepallas.ir.builder import Builder
from safepallas.ir.program import INT, Atom, Op, const
from safepallas.ir.source import is_user_file

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer

Body = Callable[..., Atom]


def _first(jaxpr: Any, name: str) -> Any:
    return next((eqn for eqn in jaxpr.eqns if eqn.primitive.name == name), None)


def _maker(b: Builder, x: Atom, name: str) -> Op | None:
    op = b.definitions.get(x)  # type: ignore[arg-type]
    return op if op and op.name == name else None


def _as_rows(b: Builder, v: Atom, square: Atom) -> Atom:
    """Each row of the result is `v`."""
    rank = len(square.shape)
    return b.broadcast(v, square.shape, (*range(rank - 2), rank - 1))


def _diag(b: Builder, jaxpr: Any, body: Body, v: Atom) -> Atom:
    """A column is absent if the lane of `v` that lies in it is."""
    out, pad = body(v), _first(jaxpr, "pad")
    if not pad or not (select := _maker(b, out, "select")):
        return out
    last, size = len(out.shape) - 1, out.shape[-1]
    columns = b.transpose(select.inputs[1], (*range(last - 1), last, last - 1))
    if offset := sum(int(high - low) for low, high, _ in pad.params["padding_config"]) % size:
        parts = b.slice(columns, last, size - offset, offset), b.slice(columns, last, 0, size - offset)
        columns = b.concatenate(parts, last)
    return b.apply("absent_like", out, columns)


def _vander(b: Builder, jaxpr: Any, body: Body, v: Atom) -> Atom:
    """The trace does not say whether a square result was asked for with `N=`, so masking decides."""
    out = body(v)
    if out.shape != (*v.shape, *v.shape[-1:]) or _first(jaxpr, "transpose"):
        return out
    if _first(jaxpr, "sub"):
        return b.apply("sized", out, _as_rows(b, v, out), axis=len(v.shape), function="vander", if_width=True)
    return b.apply("absent_like", out, _as_rows(b, v, out), if_width=True)


def _polynomial(function: str) -> Callable[..., Atom]:
    def rule(b: Builder, jaxpr: Any, body: Body, p: Atom, *others: Atom) -> Atom:
        shape = jaxpr.outvars[0].aval.shape
        axes = [dim for dim, (old, new) in enumerate(zip(p.shape, shape)) if old != new]
        known = len(axes) == 1 and len(p.shape) == len(shape)
        return body(b.apply("sized", p, p, axis=axes[0], function=function) if known else p, *others)

    return rule


def _matrix_power(b: Builder, jaxpr: Any, body: Body, a: Atom) -> Atom:
    """The zeroth power is an identity of the operand's shape."""
    out = body(a)
    return b.apply("absent_like", out, a) if _first(jaxpr, "iota") and out.shape == a.shape else out


def _searchsorted(b: Builder, jaxpr: Any, body: Body, table: Atom, queries: Atom) -> Atom:
    """The table's absent lanes sort after every query, and no answer is past its real ones."""
    (*batch, size), shape = table.shape, jaxpr.outvars[0].aval.shape
    # Under `vmap` only the sizes say which dimension is searched.
    unclear = batch and (size in batch or {*table.shape} & {*shape[len(batch) :]})
    if unclear or tuple(batch) != shape[: len(batch)] or table.dtype.kind in "bc":
        return body(table, queries)
    top = const(np.nan, table.dtype) if numerics.is_float(table.dtype) else numerics.identity("min", table.dtype)
    start = len(b.ops)
    out = body(b.apply("fill", table, top, sorted_along=len(batch)), queries)
    # A binary search stores the width as its upper bound, which is then no count.
    b.ops[start:] = [replace(op, params={"capped": True}) if op.name == "store" else op for op in b.ops[start:]]
    lanes = b.reduce("sum", b.apply("absent_like", const(1, INT, table.shape), table), [len(batch)])
    out = b.apply("capped", out, b.broadcast(b.convert(lanes, out.dtype), out.shape, range(len(batch))))
    return b.apply("absent_like", out, queries) if len(shape) == 1 and shape == queries.shape else out


_CALLS: dict[tuple[str | None, int], Callable[..., Atom]] = {
    ("_diag", 1): _diag,
    ("vander", 1): _vander,
    ("polyder", 1): _polynomial("polyder"),
    ("polyint", 1): _polynomial("polyint"),
    ("polyint", 2): _polynomial("polyint"),
    ("matrix_power", 1): _matrix_power,
    ("searchsorted", 2): _searchsorted,
}
"""By name and number of operands, since a derivative keeps the name."""


def call(im: Importer, closed: Any, inputs: Sequence[Any], name: str | None) -> list[Any]:
    """Inlines a call, and marks it if it is one of these functions."""
    jaxpr, rule = getattr(closed, "jaxpr", closed), _CALLS.get((name, len(inputs)))
    if not rule or len(jaxpr.outvars) != 1 or is_user_file(jaxpr.debug_info.func_filename or ""):
        return im.inline(closed, inputs, name)
    return [rule(im.b, jaxpr, lambda *xs: im.inline(closed, xs, name)[0], *inputs)]


def scattered(im: Importer, eqn: Any, out: Atom, target: Atom) -> Atom:
    """`fill_diagonal` leaves the absent part of the diagonal absent."""
    return im.b.apply("absent_like", out, target) if im.within(eqn, "fill_diagonal") else out


def reshaped(im: Importer, eqn: Any, out: Atom, flat: Atom) -> Atom:
    """`diagflat` scatters its operand into zeros, and reshapes them to a square."""
    b, scatter = im.b, _maker(im.b, flat, "scatter")
    if not scatter or len(out.shape) != 2 or len((v := scatter.inputs[2]).shape) != 1 or not im.within(eqn, "diagflat"):
        return out
    # Only for a diagonal below the main one does it subtract, between making its positions and here.
    earlier = reversed(list(takewhile(lambda other: other is not eqn, im.equations)))
    below = next((name for other in earlier if (name := other.primitive.name) in ("sub", "iota")), None) == "sub"
    extra = out.shape[0] - v.shape[0]
    for dim in range(2):
        config = (extra, 0, 0) if below == (dim == 0) else (0, extra, 0)
        line = b.emit("pad", [v, const(0, v.dtype)], out.shape[:1], v.dtype, config=(config,))
        out = b.apply("absent_like", out, b.broadcast(line, out.shape, [dim]))
    return out
