"""The functions on values that a drafted body may call, once for JAX and once for NumPy."""

import itertools
import math
from functools import reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _merge(x, axis):
    return x.reshape(*x.shape[: axis - 1], math.prod(x.shape[axis - 1 : axis + 1]), *x.shape[axis + 1 :])


def _jax_scan(step, x, axis):
    rows = jnp.moveaxis(x, axis, 0)
    return lax.scan(lambda carry, row: (step(carry, row),) * 2, jnp.ones_like(rows[0]), rows)


def _jax_while_loop(count, step, carry):
    return lax.while_loop(lambda state: state[0] != count, lambda state: (state[0] + 1, step(*state)), (0, carry))[1]


JAX = {
    "jnp": jnp,
    "lax": lax,
    "merge": _merge,
    "positions": lambda x, axis: lax.broadcasted_iota(np.int32, x.shape, axis),
    "scan": _jax_scan,
    "softmax": jax.nn.softmax,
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


def _running(function):
    def run(x, axis, reverse):
        return np.flip(function.accumulate(np.flip(x, axis), axis), axis) if reverse else function.accumulate(x, axis)

    return run


NUMPY = {
    "jnp": _NumPy(),
    "lax": SimpleNamespace(
        cond=lambda which, yes, no: yes() if which else no(),
        cummax=_running(np.maximum),
        cumsum=_running(np.add),
        fori_loop=_fori_loop,
    ),
    "merge": _merge,
    "positions": lambda x, axis: np.indices(x.shape)[axis],
    "scan": _scan,
    "softmax": lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
    "while_loop": lambda count, step, carry: _fori_loop(0, count, step, carry),
}
