"""Evaluates a jaxpr with NumPy. On arrays this small, XLA takes far longer to compile one than this takes to run it."""

import math
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from safepallas import _jax
from safepallas.ir import numerics

_FUNCTIONS = {"exp": np.exp, "log": np.log, "cos": np.cos, "tanh": np.tanh, "square": np.square}
_COMBINERS = {kind: numerics.ELEMENTWISE[name] for kind, name in numerics.COMBINERS.items()}


def _broadcast(x, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


def _slice(x, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(x, starts, sizes):
    places = (min(max(int(start), 0), n - size) for start, size, n in zip(starts, sizes, x.shape))
    return (*(slice(place, place + size) for place, size in zip(places, sizes)), ...)


def _update(x, value, *starts):
    x = x.copy()
    x[_window(x, starts, value.shape)] = value
    return x


def _pad(x, value, padding_config):
    places = [low + np.arange(n) * (gap + 1) for (low, _, gap), n in zip(padding_config, x.shape)]
    shape = [low + n + max(n - 1, 0) * gap + high for (low, high, gap), n in zip(padding_config, x.shape)]
    out, kept = np.full(shape, value, x.dtype), [(p >= 0) & (p < n) for p, n in zip(places, shape)]
    out[np.ix_(*(p[k] for p, k in zip(places, kept)))] = x[np.ix_(*kept)]
    return out


def _dot(x, y, dimension_numbers, **_):
    (ours, theirs), (batch, their_batch) = dimension_numbers
    shared, wide = dict(zip((*theirs, *their_batch), (*ours, *batch))), float if numerics.is_float(x.dtype) else int
    left, right = list(range(x.ndim)), [shared.get(dim, x.ndim + dim) for dim in range(y.ndim)]
    kept = [*batch, *(label for label in (*left, *right) if label not in shared.values())]
    return np.einsum(x.astype(wide), left, y.astype(wide), right, kept)


def _sort(*operands, dimension, num_keys, **_):
    order = np.lexsort([x.astype(float) for x in reversed(operands[:num_keys])], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


def _cumulate(combine, x, axis, reverse):
    turn = partial(np.flip, axis=axis if reverse else ())
    return turn(combine.accumulate(turn(x), axis))


def _places(x, indices, shape, sizes, window_dims, dropped, indexed, batching, index_batching):
    """For each lane of a gather's result or a scatter's updates: its place in `x`, and whether its window fits."""
    lanes, outer = np.indices(shape), [dim for dim in range(len(shape)) if dim not in window_dims]
    offsets = dict(zip((dim for dim in range(x.ndim) if dim not in (*dropped, *batching)), lanes[list(window_dims)]))
    offsets |= {dim: lanes[outer[other]] for dim, other in zip(batching, index_batching)}
    starts = {dim: indices[(*lanes[outer], column)].astype(int) for column, dim in enumerate(indexed)}
    clipped = {dim: np.clip(start, 0, x.shape[dim] - sizes[dim]) for dim, start in starts.items()}
    fits = math.prod((clipped[dim] == starts[dim] for dim in starts), start=np.ones(shape, bool))
    return tuple(np.broadcast_to(clipped.get(dim, 0) + offsets.get(dim, 0), shape) for dim in range(x.ndim)), fits


def _gather(eqn, x, indices, dimension_numbers, slice_sizes, mode, fill_value, **_):
    places, fits = _places(x, indices, eqn.outvars[0].aval.shape, slice_sizes, *dimension_numbers)
    return np.where(fits, x[places], fill_value) if mode == lax.GatherScatterMode.FILL_OR_DROP else x[places]


def _scatter(combine, x, indices, updates, dimension_numbers, mode, **_):
    window_dims, dropped, _, batching, _ = dimension_numbers
    windows = (updates.shape[dim] for dim in window_dims)
    sizes = [1 if dim in (*dropped, *batching) else next(windows) for dim in range(x.ndim)]
    places, fits = _places(x, indices, updates.shape, sizes, *dimension_numbers)
    x, fits = x.copy(), fits | (mode == lax.GatherScatterMode.CLIP)
    (combine.at if combine else np.ndarray.__setitem__)(x, tuple(place[fits] for place in places), updates[fits])
    return x


def _while(*inputs, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
    tested, fixed = inputs[:cond_nconsts], inputs[cond_nconsts:][:body_nconsts]
    carries = inputs[cond_nconsts + body_nconsts :]
    while (going := evaluate(cond_jaxpr, *tested, *carries)[0]).any():  # under `vmap` there is one flag an element
        pairs = zip(evaluate(body_jaxpr, *fixed, *carries), carries)
        carries = [np.where(_broadcast(going, new.shape, range(going.ndim)), new, old) for new, old in pairs]
    return carries


def _scan(eqn, *inputs, jaxpr, length, reverse, **_):
    consts, carried = _jax.scan_counts(eqn)
    carries, ys = inputs[consts:][:carried], [np.zeros(y.aval.shape, y.aval.dtype) for y in eqn.outvars[carried:]]
    for i in range(length)[:: -1 if reverse else 1]:
        results = evaluate(jaxpr, *inputs[:consts], *carries, *(x[i] for x in inputs[consts + carried :]))
        carries = results[:carried]
        for y, row in zip(ys, results[carried:]):
            y[i] = row
    return [*carries, *ys]


def _elementwise(name, eqn, *inputs, **_):
    return numerics.evaluate(name, inputs, eqn.outvars[0].aval.dtype)


_PLAIN = {
    **{name: lambda x, f=f, **_: f(x) for name, f in _FUNCTIONS.items()},
    **{f"reduce_{kind}": lambda x, axes, f=f, **_: f.reduce(x, tuple(axes)) for kind, f in _COMBINERS.items()},
    **{f"cum{kind}": partial(_cumulate, f) for kind, f in _COMBINERS.items()},
    **{f"scatter{c}{f}": partial(_scatter, numerics.ELEMENTWISE[f]) for f in ("add", "max", "min") for c in "-_"},
    **dict.fromkeys(("copy", "stop_gradient", "stage"), lambda x, **_: x),
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    "argmin": lambda x, axes, **_: x.argmin(*axes),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "cond": lambda which, *inputs, branches, **_: evaluate(branches[which], *inputs),
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "jit": lambda *inputs, jaxpr, **_: evaluate(jaxpr, *inputs),
    "pad": _pad,
    "pmax": lambda x, axes, **_: x.max(axes),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "scatter": partial(_scatter, None),
    "select_n": lambda which, *cases: np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases),
    "slice": _slice,
    "sort": _sort,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: np.moveaxis(x, axis, 0),
    "while": _while,
}
_RULES = {
    **{name: lambda eqn, *inputs, f=f, **params: f(*inputs, **params) for name, f in _PLAIN.items()},
    **{name: partial(_elementwise, name) for name in numerics.ELEMENTWISE},
    "convert_element_type": partial(_elementwise, "convert"),
    "gather": _gather,
    "scan": _scan,
}
"""Each takes the equation, its inputs and its params. Any other primitive is left to XLA."""


def _bind(eqn, *inputs, **params):
    return _jax.bind(eqn.primitive, inputs, params)


def evaluate(closed, *inputs, rules=_RULES):
    jaxpr = getattr(closed, "jaxpr", closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], map(np.asarray, [*getattr(closed, "consts", ()), *inputs])))
    read = lambda x: np.asarray(x.val, x.aval.dtype) if isinstance(x, Literal) else env[x]
    for eqn in jaxpr.eqns:
        results = rules.get(eqn.primitive.name, _bind)(eqn, *map(read, eqn.invars), **eqn.params)
        for var, x in zip(eqn.outvars, results if eqn.primitive.multiple_results else [results]):
            env[var] = np.asarray(x).astype(var.aval.dtype, copy=False)
            assert env[var].shape == var.aval.shape, eqn
    return list(map(read, jaxpr.outvars))


def emulate(function, *arguments, **rules):
    """The call's result. `rules` are for primitives that the function binds directly."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    with np.errstate(all="ignore"):
        return jax.tree.unflatten(jax.tree.structure(result), evaluate(jaxpr, *arguments, rules=_RULES | rules))
