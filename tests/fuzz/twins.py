"""The functions on values that a drafted body may call, once for JAX and once for NumPy."""

import itertools
import math
from functools import partial, reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _merge(x, axis):
    return x.reshape(*x.shape[: axis - 1], math.prod(x.shape[axis - 1 : axis + 1]), *x.shape[axis + 1 :])


def _bordered(xp, x, axis, margin):
    before, after = (xp.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), 2, x.dtype) for n in margin)
    return xp.concatenate([before, x, after], axis)


def _jax_scan(step, x, axis):
    rows = jnp.moveaxis(x, axis, 0)
    return lax.scan(lambda carry, row: (step(carry, row),) * 2, jnp.ones_like(rows[0]), rows)


def _jax_while_loop(count, step, carry):
    return lax.while_loop(lambda state: state[0] != count, lambda state: (state[0] + 1, step(*state)), (0, carry))[1]


JAX = {
    "jnp": jnp,
    "lax": lax,
    "associative_scan": lambda combine, x, axis, reverse: lax.associative_scan(combine, x, reverse, axis),
    "bordered": partial(_bordered, jnp),
    "merge": _merge,
    "positions": lambda x, axis: lax.broadcasted_iota(np.int32, x.shape, axis),
    "scan": _jax_scan,
    "softmax": jax.nn.softmax,
    "top_k": lambda x, count, axis: lax.top_k(x, count, axis=axis),
    "while_loop": _jax_while_loop,
}


def _argsort(x, axis, descending=False):
    return np.argsort(-x.astype(float) if descending else x, axis, kind="stable")


class _NumPy:
    argsort = staticmethod(_argsort)

    def __getattr__(self, name):
        return getattr(np, name)

    def sort(self, x, axis, descending):
        return np.take_along_axis(x, _argsort(x, axis, descending), axis)

    def einsum(self, *arguments, preferred_element_type=None):
        return np.einsum(*arguments)


def _fori_loop(start, stop, step, carry):
    return reduce(lambda carry, i: step(i, carry), range(start, stop), carry)


def _scan(step, x, axis):
    rows = np.moveaxis(x, axis, 0)
    carries = list(itertools.accumulate(rows, step, initial=np.ones_like(rows[0])))
    return carries[-1], np.stack(carries[1:])


def _running(combine, x, axis, reverse):
    rows = np.moveaxis(x := x.copy(), axis, 0)[:: -1 if reverse else 1]
    for i in range(1, len(rows)):
        rows[i] = combine(rows[i - 1], rows[i])
    return x


def _top_k(x, count, axis):
    places = _argsort(x, axis, descending=True)[(*[slice(None)] * axis, slice(count))]
    return np.take_along_axis(x, places, axis), places


NUMPY = {
    "jnp": _NumPy(),
    "lax": SimpleNamespace(
        cond=lambda which, yes, no: yes() if which else no(),
        cummax=partial(_running, np.maximum),
        cumsum=partial(_running, np.add),
        fori_loop=_fori_loop,
    ),
    "associative_scan": _running,
    "bordered": partial(_bordered, np),
    "merge": _merge,
    "positions": lambda x, axis: np.indices(x.shape)[axis],
    "scan": _scan,
    "softmax": lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
    "top_k": _top_k,
    "while_loop": lambda count, step, carry: _fori_loop(0, count, step, carry),
}
