"""Names that JAX has removed from Pallas. Each works if it still has a meaning, and otherwise says what to write."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from safepallas import _jax
from safepallas.errors import SafetyError
from safepallas.ir.source import calling_line


class RemovedError(SafetyError, AttributeError):
    """An `AttributeError` too, so that code which tests for a name with `hasattr` takes its other path."""


def _dot(
    a: Any, b: Any, trans_a: bool = False, trans_b: bool = False, allow_tf32: bool | None = None, precision: Any = None
) -> jax.Array:
    if allow_tf32 is not None:
        precision = jax.lax.Precision.HIGH if allow_tf32 else jax.lax.Precision.HIGHEST
    dtype = jnp.promote_types(a.dtype, b.dtype)
    result = jnp.int32 if jnp.issubdtype(dtype, jnp.integer) else jnp.promote_types(dtype, jnp.float32)
    numbers = (((0 if trans_a else 1,), (1 if trans_b else 0,)), ((), ()))
    return jax.lax.dot_general(a, b, numbers, precision, result)


def _instead(name: str, remedy: str) -> Callable[[], NoReturn]:
    def refuse() -> NoReturn:
        raise RemovedError(f"Pallas no longer has `{name}`.", calling_line(), remedy)

    return refuse


_REMEDIES = {
    "atomic_cas": "Use `atomic_max`, `atomic_min` or `atomic_or`, or make the axis sequential and use `swap`.",
    "atomic_xchg": "Make the axis sequential, and use `swap(ref, index, value)`.",
    "Unblocked": "Put `pl.Element(size)` in the block shape.",
    "unblocked": "Put `pl.Element(size)` in the block shape.",
    "IndexingMode": "Put `pl.Element(size)` or `pl.Blocked(size)` in the block shape.",
}
REPLACEMENTS: dict[str, Callable[[], Any]] = {
    "dot": lambda: _dot,
    "max_contiguous": lambda: lambda x, values: x,
    "reciprocal": lambda: pltpu.reciprocal,
    "GridSpec": lambda: _jax.GridSpec,
    **{name: _instead(name, remedy) for name, remedy in _REMEDIES.items()},
}
