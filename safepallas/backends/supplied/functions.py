"""Elementwise functions of float32, from `exp`, `log`, `log1p`, `sqrt`, `tanh`, `sin`, `cos` and `atan2`."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends.supplied.moves import Array, reinterpret
from safepallas.backends.supplied.reductions import SIGN
from safepallas.backends.supplied.sorting import total_order
from safepallas.errors import TargetError
from safepallas.ir.program import Op

_HUGE = 1e9
"""Beyond this, adding 1 to a square changes nothing, and the square may overflow."""


def _with_sign_of(x: Array, magnitude: Array) -> Array:
    return reinterpret(reinterpret(magnitude, np.int32) ^ (reinterpret(x, np.int32) & SIGN), np.float32)


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    total = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def expm1(x: Array) -> Array:
    series = x * _horner([1 / math.factorial(n) for n in range(1, 9)], x)
    return jnp.where(abs(x) < 0.5, series, lax.exp(x) - 1)


def cosh(x: Array) -> Array:
    root = lax.exp(abs(x) / 2)  # exp(x) overflows before cosh(x) does
    return root / 2 * root + 0.5 / root / root


def sinh(x: Array) -> Array:
    series = x * _horner([1 / math.factorial(n) for n in range(1, 12, 2)], x * x)
    root = lax.exp(abs(x) / 2)
    return jnp.where(abs(x) < 1, series, _with_sign_of(x, root / 2 * root - 0.5 / root / root))


def asinh(x: Array) -> Array:
    a = abs(x)
    near = lax.log1p(a + a * a / (1 + lax.sqrt(1 + a * a)))
    return _with_sign_of(x, jnp.where(a > _HUGE, lax.log(a) + math.log(2), near))


def acosh(x: Array) -> Array:
    return jnp.where(x > _HUGE, lax.log(x) + math.log(2), lax.log1p(x - 1 + lax.sqrt(x - 1) * lax.sqrt(x + 1)))


def cbrt(x: Array) -> Array:
    a = abs(x)
    guess = lax.exp(lax.log(a) / 3)
    refined = guess + (a / (guess * guess) - guess) / 3
    return _with_sign_of(x, jnp.where((a > 0) & (a < np.inf), refined, a))


@cache
def _fit(function: Callable[[float], float], scale: float) -> Sequence[float]:
    """A polynomial in `(x - scale) / (x + scale)` for a function that is smooth from 0 to infinity."""
    sampled = np.vectorize(lambda t: function(scale * (1 + t) / (1 - t)))
    return list(np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(sampled, 15)))


def _fitted(function: Callable[[float], float], scale: float, x: Array) -> Array:
    return _horner(_fit(function, scale), 1 - 2 * scale / (x + scale))


def _scaled_erfc(x: float) -> float:
    tail = (1 - 0.5 / x**2 + 0.75 / x**4) / (x * math.sqrt(math.pi))
    return (1 + 2 * x) * (math.erfc(x) * math.exp(x * x) if x < 25 else tail)


def erfc(x: Array) -> Array:
    a = abs(x)
    upper = lax.exp(-a * a) * _fitted(_scaled_erfc, 3.0, a) / (1 + 2 * a)
    return jnp.where(x < 0, 2 - upper, upper)


def _scaled_bessel(order: int, x: float) -> float:
    angles = (np.arange(4096) + 0.5) * np.pi / 4096
    value = float(np.mean(np.exp(x * (np.cos(angles) - 1)) * np.cos(order * angles)))
    return value * math.sqrt(1 + x) * ((1 + x) / x) ** order


_I0, _I1 = partial(_scaled_bessel, 0), partial(_scaled_bessel, 1)


def bessel_i1e(x: Array) -> Array:
    a = abs(x)
    return _with_sign_of(x, _fitted(_I1, 4.0, a) * lax.rsqrt(1 + a) * jnp.where(a > _HUGE, 1, a / (1 + a)))


_SHIFT = 4
"""The asymptotic series of the gamma functions are used from here on, and the recurrence below."""


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _half_turns(x: Array) -> Array:
    """Pi times the distance from the nearest integer, which loses no bits as `pi * x` would."""
    return math.pi * (x - _nearest(x))


def _negated_if_odd(x: Array, value: Array) -> Array:
    return jnp.where(_nearest(_nearest(x) / 2) * 2 == _nearest(x), value, -value)


def sinpi(x: Array) -> Array:
    return _negated_if_odd(x, lax.sin(_half_turns(x)))


def cospi(x: Array) -> Array:
    return _negated_if_odd(x, lax.sin(math.pi * (0.5 - abs(x - _nearest(x)))))


def lgamma(x: Array) -> Array:
    a = jnp.where(x < 0.5, 1 - x, x)
    z = jnp.where(a < _SHIFT, a + _SHIFT, a)
    stirling = (z - 0.5) * (lax.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    stirling += _horner([1 / 12, -1 / 360, 1 / 1260], 1 / (z * z)) / z
    value = stirling - lax.log(jnp.where(a < _SHIFT, math.prod(a + n for n in range(_SHIFT)), 1))
    reflected = math.log(math.pi) - lax.log(abs(lax.sin(_half_turns(x)))) - value
    return jnp.where(abs(x) == np.inf, np.inf, jnp.where(x < 0.5, reflected, value))


def digamma(x: Array) -> Array:
    a = jnp.where(x < 0.5, 1 - x, x)
    z = a + _SHIFT
    value = lax.log(z) - 0.5 / z - _horner([0, 1 / 12, -1 / 120, 1 / 252], 1 / (z * z))
    value -= sum(1 / (a + n) for n in range(_SHIFT))
    angle = _half_turns(x)
    reflected = jnp.where((angle == 0) & (x != 0), np.nan, value - math.pi * lax.cos(angle) / lax.sin(angle))
    return jnp.where(x < 0.5, reflected, value)


def reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    bits = reinterpret(abs(x), np.int32)
    if (dropped := 23 - mantissa_bits) > 0:  # to nearest, with ties to even
        bits = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) & -(1 << dropped)
    if exponent_bits < 8:
        bias, exponent = (1 << exponent_bits - 1) - 1, (bits >> 23) - 127
        bits = jnp.where(exponent > bias, 0x7F800000, jnp.where(exponent <= -bias, 0, bits))
    return jnp.where(x == x, _with_sign_of(x, reinterpret(bits, np.float32)), x)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "acos": lambda x: lax.atan2(lax.sqrt((1 - x) * (1 + x)), x),
    "acosh": acosh,
    "asin": lambda x: lax.atan2(x, lax.sqrt((1 - x) * (1 + x))),
    "asinh": asinh,
    "atan": lambda x: lax.atan2(x, lax.full_like(x, 1)),
    "atanh": lambda x: (lax.log1p(x) - lax.log1p(-x)) / 2,
    "bessel_i0e": lambda x: _fitted(_I0, 4.0, abs(x)) * lax.rsqrt(1 + abs(x)),
    "bessel_i1e": bessel_i1e,
    "cbrt": cbrt,
    "cosh": cosh,
    "cospi": cospi,
    "digamma": digamma,
    "erfc": erfc,
    "expm1": expm1,
    "le_to": lambda x, y: total_order(x) <= total_order(y),
    "lgamma": lgamma,
    "lt_to": lambda x, y: total_order(x) < total_order(y),
    "reduce_precision": reduce_precision,
    "sinh": sinh,
    "sinpi": sinpi,
    "tanpi": lambda x: sinpi(x) / cospi(x),
}
"""By the name of the op. Each takes the op's inputs and its `options`."""


def options(op: Op) -> dict[str, Any]:
    """The params of an op's primitive. No accelerator can honour an `accuracy`, so one that the user gives is refused.

    From 0.12, `jnp` and `jax.scipy` ask for the highest of their own accord.
    """
    if op.params.get("accuracy") not in (None, lax.AccuracyMode.DEFAULT) and op.source.callers()[-1:] == [op.name]:
        summary = f"a TPU or GPU kernel cannot choose the `accuracy` of `{op.name}`."
        raise TargetError(summary, op.source.line, "Leave it out, or compute this outside the kernel.")
    return {key: value for key, value in op.params.items() if key not in ("primitive", "accuracy")}
