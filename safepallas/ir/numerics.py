"""NumPy's twin of each elementwise op that can be evaluated while tracing, and the algebra of reductions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from safepallas.ir.program import BOOL, Const, Shape, const

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


@cache
def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@cache
def is_int(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def _remainder(x: Any, y: Any) -> Any:
    return np.fmod(x, y) if is_float(x.dtype) else np.where(y == 0, x, np.fmod(x, y))


def _divide(x: Any, y: Any) -> Any:
    """XLA's integer division rounds toward zero, and gives -1 for a zero divisor."""
    return x / y if is_float(x.dtype) else np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _shift_right(signedness: str) -> Callable[[Any, Any], Any]:
    def shift(x: Any, y: Any) -> Any:
        dtype = f"{signedness}{x.dtype.itemsize}"
        return x.astype(dtype) >> y.astype(dtype)

    return shift


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": _remainder,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_logical": _shift_right("u"),
    "shift_right_arithmetic": _shift_right("i"),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select": np.where,
    "convert": lambda x: x,
    "multiple_of": lambda x: x,
}


def evaluate(name: str, values: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        if name == "convert" and is_float(values[0].dtype) and is_int(dtype):  # XLA saturates, and sends NaN to 0
            limits = jnp.iinfo(dtype)
            values = [np.clip(np.nan_to_num(np.asarray(values[0], np.float64)), limits.min, limits.max)]
        return np.asarray(ELEMENTWISE[name](*values)).astype(dtype, copy=False)


COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
"""The elementwise op behind each kind of reduction, running reduction and atomic."""


def _extreme(dtype: np.dtype, sign: int) -> Any:
    if dtype == BOOL:
        return sign > 0
    if is_int(dtype):
        return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min
    infinity = const(sign * np.inf, dtype).value
    return infinity if np.isinf(infinity) else sign * float(jnp.finfo(dtype).max)  # some 8-bit floats have none


def identity(kind: str, dtype: np.dtype, shape: Shape = ()) -> Const:
    """The value that a reduction of this kind ignores."""
    if kind in ("max", "logsumexp", "min"):
        return const(_extreme(dtype, 1 if kind == "min" else -1), dtype, shape)
    return const({"sum": 0, "or": 0, "xor": 0, "prod": 1, "and": -1}[kind], dtype, shape)
