"""Elementwise ops with XLA's meaning, from the ones that Mosaic GPU has.

Mosaic lacks many functions and nearly all arithmetic on 8 bits, and leaves undefined what XLA defines: division by
zero, long shifts and conversions out of range. A lane of padding may hold any of those.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends.gpu.machine import stored_as
from safepallas.backends.supplied.functions import FUNCTIONS
from safepallas.backends.supplied.moves import Array, cast, wide
from safepallas.ir.numerics import COMPARISONS, is_float, is_int

_NATIVE: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "max", "min", "abs")},
    **{name: getattr(lax, name) for name in ("exp", "exp2", "log", "sqrt", "rsqrt", "tanh", "sin", "cos")},
    **{name: getattr(lax, "bitwise_" + name) for name in ("and", "or", "xor", "not")},
}
_LIBDEVICE: dict[str, tuple[str, Callable[..., Array]]] = {
    **{
        name: (name, getattr(lax, name))
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt")
    },
    **{
        name: (name, getattr(lax, name))
        for name in ("ceil", "cosh", "erf", "erfc", "expm1", "floor", "lgamma", "log1p")
    },
    **{name: (name, getattr(lax, name)) for name in ("nextafter", "pow", "sinh", "tan")},
    "erf_inv": ("erfinv", lax.erf_inv),
    "fmod": ("fmod", lax.rem),
    "log2": ("log2", jnp.log2),
    "rint": ("rint", partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)),
    "round_away": ("round", lax.round),
}
_SUPPLIED = ("bessel_i0e", "bessel_i1e", "digamma", "reduce_precision", "sinpi", "cospi", "tanpi")
_PARAMS = frozenset({"y", "rounding_method", "exponent_bits", "mantissa_bits"})
"""Those that change what an op means."""
_ON_BITS = frozenset({"shift_left", "shift_right_logical", "clz", "population_count"})
_THREEFRY_TURNS = ((13, 15, 26, 6), (17, 29, 16, 24))


class Unsupported(Exception):
    """No rule covers this op for these dtypes."""


def in_registers(dtype: np.dtype) -> np.dtype:
    """An integer of under 8 bits is held as an int8."""
    return stored_as(dtype) if is_int(dtype) else dtype


def reinterpret(x: Array, dtype: Any) -> Array:
    """Between integers this converts: Mosaic's bitcast would keep the old signedness (0.11.2 and 0.12.2)."""
    return cast(x, dtype) if is_int(x.dtype) and is_int(np.dtype(dtype)) else lax.bitcast_convert_type(x, dtype)


def _unsigned(x: Array) -> Array:
    return reinterpret(x, f"u{x.dtype.itemsize}")


def _bits(x: Array) -> int:
    return jnp.iinfo(x.dtype).bits


class Arithmetic:
    """All inputs of an op have one shape. The rule for op `name` is the method `on_name`, and gets 32 bits or more."""

    def __init__(self, primitives: ModuleType) -> None:
        self.primitives = primitives

    def full(self, like: Array, value: Any, dtype: Any = None) -> Array:
        scalar = np.asarray(value).astype(dtype or like.dtype)
        return self.primitives.spread(scalar, like.shape[:-1]) if like.shape else scalar

    def apply(self, name: str, inputs: list[Array], dtype: np.dtype, params: Mapping[str, Any]) -> Any:
        params = {key: value for key, value in params.items() if key in _PARAMS}
        x = inputs[-1]
        if name == "convert" or (name == "bitcast_convert_type" and is_int(x.dtype) and is_int(dtype)):
            return self.convert(x, dtype)
        if name == "bitcast_convert_type":
            return reinterpret(x, dtype)
        if name == "multiple_of":
            return x
        if name == "select" and (x.dtype.itemsize > 1 or x.dtype == bool):
            return lax.select(*inputs)
        if name in ("and", "or", "xor", "not") and x.dtype == bool:
            return _NATIVE[name](*inputs)
        if name == "select":
            words = (cast(_unsigned(y), np.uint32) for y in inputs[1:])
            return reinterpret(cast(lax.select(inputs[0], *words), np.uint8), x.dtype)
        if x.dtype.itemsize < 4 and name in ("nextafter", "mulhi"):
            raise Unsupported
        if in_registers(dtype) != dtype and name in _ON_BITS - {"shift_left"}:
            raise Unsupported
        if name in _ON_BITS and x.dtype.itemsize < 4:
            excess = 32 - _bits(x) if name == "clz" else 0
            result = self.apply(name, [cast(_unsigned(y), np.uint32) for y in inputs], np.dtype(np.uint32), params)
            return self.convert(result - np.uint32(excess), dtype)
        result = self._rule(name, x.dtype)(*(self.convert(y, wide(y.dtype)) for y in inputs), **params)
        return result if isinstance(result, list) else self.convert(result, dtype)

    def _rule(self, name: str, dtype: np.dtype) -> Callable[..., Any]:
        if rule := getattr(self, "on_" + name, None) or _NATIVE.get(name):
            return rule
        if name in _LIBDEVICE and is_float(dtype):
            return partial(self.call, name)
        if name in _SUPPLIED and dtype.itemsize <= 4:
            return FUNCTIONS[name]
        raise Unsupported

    def call(self, name: str, *inputs: Array) -> Array:
        function, meaning = _LIBDEVICE[name]
        return self.primitives.library(
            f"__nv_{function}{'f' if inputs[0].dtype == np.float32 else ''}", meaning, *inputs
        )

    # Conversions

    def convert(self, x: Array, dtype: np.dtype) -> Array:
        if x.dtype == dtype:
            return x
        if is_float(x.dtype) and x.dtype.itemsize == 1:
            return self.convert(self._from_byte(x), dtype)
        if x.dtype.itemsize < 4:
            return self.convert(cast(x, wide(x.dtype)), dtype)
        if dtype == np.bool_:
            return lax.ne(x, self.full(x, 0))
        if is_float(dtype) and dtype.itemsize < 4 and x.dtype != np.float32:
            return self.convert(cast(x, np.float32), dtype)
        if is_float(dtype) and dtype.itemsize == 1:
            return self._to_byte(x, dtype)
        if not (is_float(x.dtype) and is_int(dtype)):
            return self._wrapped(x, dtype)
        limits = jnp.iinfo(dtype)  # XLA saturates, and sends NaN to 0
        top = self.full(x, float(limits.max) + 1)
        safe = lax.select(x < top, lax.max(x, self.full(x, float(limits.min))), self.full(x, 0))
        return self._wrapped(
            lax.select(x >= top, self.full(x, limits.max, wide(dtype)), cast(safe, wide(dtype))), dtype
        )

    def _wrapped(self, x: Array, dtype: np.dtype) -> Array:
        if in_registers(dtype) != dtype:
            limits = jnp.iinfo(dtype)
            x = ((cast(x, np.int32) - int(limits.min)) & 2**limits.bits - 1) + int(limits.min)
        return cast(x, in_registers(dtype))

    def _from_byte(self, x: Array) -> Array:
        """An 8-bit float as a float32. The hardware's conversions work on pairs, and saturate."""
        if x.dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2):
            raise Unsupported
        byte = cast(_unsigned(x), np.uint32)
        if x.dtype == jnp.float8_e5m2:
            return cast(reinterpret(cast(byte << 8, np.uint16), np.float16), np.float32)
        half = lax.select((byte & 0x7F) == 0x7F, self.full(byte, 0x7E00), ((byte & 0x80) << 8) | ((byte & 0x7F) << 7))
        return cast(reinterpret(cast(half, np.uint16), np.float16), np.float32) * np.float32(256)

    def _to_byte(self, x: Array, dtype: np.dtype) -> Array:
        if dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2):
            raise Unsupported
        info, size = jnp.finfo(dtype), lax.abs(x)
        bits, dropped = _unsigned(size), 23 - info.nmant
        normal = ((bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped) - (
            (126 + info.minexp) << info.nmant
        )
        ruler = np.float32(2.0 ** (info.minexp + dropped))  # adding it rounds to a multiple of the least subnormal
        byte = lax.select(size < np.float32(info.tiny), _unsigned(size + ruler) & 0x7F, normal)
        byte = lax.min(byte, self.full(byte, 0x7C if dtype == jnp.float8_e5m2 else 0x7F))
        byte = lax.select(x == x, byte, self.full(byte, 0x7F)) | ((_unsigned(x) >> 24) & 0x80)
        return reinterpret(cast(byte, np.uint8), dtype)

    # Integers

    def _divisor(self, x: Array, y: Array) -> Array:
        """`y`, or 1 where dividing by it would be undefined."""
        least = jnp.iinfo(x.dtype).min
        undefined = (y == 0) | ((x == self.full(x, least)) & (y == -1)) if least else y == 0
        return lax.select(undefined, self.full(y, 1), y)

    def on_div(self, x: Array, y: Array) -> Array:
        return (
            lax.div(x, y)
            if is_float(x.dtype)
            else lax.select(y == 0, self.full(x, -1), lax.div(x, self._divisor(x, y)))
        )

    def on_rem(self, x: Array, y: Array) -> Array:
        return self.call("fmod", x, y) if is_float(x.dtype) else lax.select(y == 0, x, lax.rem(x, self._divisor(x, y)))

    def on_shift_left(self, x: Array, y: Array) -> Array:
        return lax.select(_unsigned(y) < _bits(x), lax.shift_left(x, y), self.full(x, 0))

    def on_shift_right_logical(self, x: Array, y: Array) -> Array:
        return lax.select(_unsigned(y) < _bits(x), lax.shift_right_logical(x, y), self.full(x, 0))

    def on_shift_right_arithmetic(self, x: Array, y: Array) -> Array:
        return lax.shift_right_arithmetic(x, lax.select(_unsigned(y) < _bits(x), y, self.full(y, _bits(x) - 1)))

    def on_population_count(self, x: Array) -> Array:
        x, every = _unsigned(x), lambda byte: self.full(x, int(f"{byte:02x}" * x.dtype.itemsize, 16))
        x = x - ((x >> 1) & every(0x55))
        x = (x & every(0x33)) + ((x >> 2) & every(0x33))
        return (((x + (x >> 4)) & every(0x0F)) * every(1)) >> (_bits(x) - 8)

    def on_clz(self, x: Array) -> Array:
        x = _unsigned(x)
        for bit in range(int(math.log2(_bits(x)))):
            x |= x >> (1 << bit)
        return self.on_population_count(~x)

    def on_mulhi(self, x: Array, y: Array) -> Array:
        name = "__nv_" + ("u" if x.dtype.kind == "u" else "") + ("mulhi" if _bits(x) == 32 else "mul64hi")
        return self.primitives.library(name, lax.mulhi, x, y)

    def on_threefry2x32(self, key: Array, other_key: Array, x: Array, y: Array) -> list[Array]:
        keys = [key, other_key, key ^ other_key ^ np.uint32(0x1BD11BDA)]
        x, y = x + keys[0], y + keys[1]
        for block in range(1, 6):
            for turn in _THREEFRY_TURNS[(block - 1) % 2]:
                x = x + y
                y = x ^ ((y << turn) | (y >> 32 - turn))
            x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + np.uint32(block)
        return [x, y]

    # Either

    def on_sign(self, x: Array) -> Array:
        positive = lax.select(x > 0, self.full(x, 1), x)
        return positive if x.dtype.kind == "u" else lax.select(x < 0, self.full(x, -1), positive)

    def on_square(self, x: Array) -> Array:
        return x * x

    def on_integer_pow(self, x: Array, y: int) -> Array:
        if y < 0:
            return self.on_div(self.full(x, 1), self.on_integer_pow(x, -y))
        if y < 2:
            return x if y else self.full(x, 1)
        root = self.on_integer_pow(x, y // 2)
        return root * root * x if y % 2 else root * root

    def on_pow(self, x: Array, y: Array) -> Array:
        return self.call("pow", x, cast(y, x.dtype))

    # Floats

    def on_round(self, x: Array, rounding_method: lax.RoundingMethod) -> Array:
        return self.call("rint" if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else "round_away", x)

    def on_is_finite(self, x: Array) -> Array:
        return lax.abs(x) < np.inf

    def on_logistic(self, x: Array) -> Array:
        return 1 / (1 + lax.exp(-x))

    def on_reciprocal(self, x: Array) -> Array:
        return 1 / x

    def on_one_minus_square(self, x: Array) -> Array:
        return (1 + x) * (1 - x)

    def on_polynomial(self, x: Array, *coefficients: Array) -> Array:
        return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))

    def on_fmuladd(self, x: Array, y: Array, z: Array) -> Array:
        return x * y + z
