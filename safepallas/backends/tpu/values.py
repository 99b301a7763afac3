"""The ops on values, in forms that Mosaic has."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from safepallas import _jax
from safepallas.backends.emitter import Emitter
from safepallas.backends.supplied import contractions, moves, reductions, sorting
from safepallas.backends.supplied.bits import bits, on_narrow_bits, regroup_bits
from safepallas.backends.supplied.functions import FUNCTIONS, options
from safepallas.backends.supplied.moves import Array, cast, wide, widen, widened
from safepallas.backends.tpu.access import extract, rotation_size
from safepallas.backends.tpu.chips import Chip
from safepallas.errors import TargetError
from safepallas.ir import numerics
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import BOOL, Const, Op

F32, BF16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_BITWISE = frozenset({"and", "or", "xor", "not"})
_ON_BITS = frozenset({"bitcast_convert_type", "nextafter", "stochastic_round"})
"""Elementwise ops whose meaning would change with the width of a lane."""
_IN_BF16 = numerics.COMPARISONS | {"add", "sub", "mul", "div", "max", "min", "neg", "abs", "exp", "tanh"}


def _is_highest(precision: Any) -> bool:
    """Mosaic has two precisions. Anything above the default gets the higher."""
    each = precision if type(precision) is tuple else (precision,)
    return any(one not in (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT) for one in each)


class Values(Emitter):
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.chip = chip

    def constant(self, atom: Const) -> Array:
        if atom.shape and atom.dtype not in (BOOL, BF16):
            return cast(super().constant(Const(atom.value.astype(wide(atom.dtype)), atom.shape)), atom.dtype)
        return super().constant(atom)

    def native(self, op: Op, *inputs: Array) -> Array:
        primitive = op.params.get("primitive")
        if op.name in FUNCTIONS:
            return FUNCTIONS[op.name](*inputs, **options(op))
        if op.name == "`bitcast_convert_type`":  # the elementwise one keeps the width of a lane
            return regroup_bits(inputs[0], op.output.dtype)
        if primitive is None:
            return super().default(op, *inputs)
        if not _jax.mosaic_tpu_lowers(primitive):
            raise TargetError(
                f"a TPU kernel cannot compute `{op.name.strip('`')}`.",
                op.source.line,
                "Neither Mosaic nor safepallas has this op. Compute it outside the kernel, and pass the result in.",
            )
        return _jax.bind(primitive, inputs, options(op) | ({"accuracy": None} if "accuracy" in op.params else {}))

    def default(self, op: Op, *inputs: Array) -> Array:
        if op.name not in ELEMENTWISE or op.name in _ON_BITS or len(op.outputs) > 1:
            return self.native(op, *inputs)
        if op.output.shape or op.name in numerics.ELEMENTWISE or op.name == "integer_pow":
            return self.elementwise(op, *inputs)
        vectors = (widened(lax.broadcast, x, (1, 1)) for x in inputs)  # the scalar unit has only arithmetic
        return widened(lax.reshape, self.elementwise(op, *vectors), ())

    def elementwise(self, op: Op, *inputs: Array) -> Array:
        name, dtype = op.name, inputs[0].dtype
        if name in _BITWISE and dtype == BOOL:
            return self.native(op, *inputs)
        if name in ("clz", "population_count", "shift_right_logical", "shift_right_arithmetic") and bits(dtype) < 32:
            return cast(on_narrow_bits(name, *inputs), dtype)
        if not (dtype == BF16 and name in _IN_BF16 and inputs[0].shape):
            inputs = tuple(map(widen, inputs))
        if name == "ne" and numerics.is_float(dtype):  # jax 0.11 lowers `ne` to a comparison that is false for NaN
            return ~lax.eq(*inputs)
        if name in ("max", "min"):
            return cast(reductions.as_signed(partial(self.native, op), name, *inputs), dtype)
        return cast(self.native(op, *inputs), op.output.dtype)

    def on_select(self, op: Op, condition: Array, yes: Array, no: Array) -> Array:
        if yes.dtype == BOOL or (yes.dtype == BF16 and yes.shape):
            return lax.select(condition, yes, no)
        return cast(lax.select(condition, widen(yes), widen(no)), yes.dtype)

    def on_convert(self, op: Op, x: Array) -> Array:
        """By way of 32 bits, since Mosaic converts few pairs of narrow dtypes directly."""
        dtype = op.output.dtype
        if dtype == BOOL:
            return ~(widen(x) == 0)
        if numerics.is_float(x.dtype) and numerics.is_int(dtype) and bits(dtype) < 32:  # XLA saturates
            x = jnp.clip(widen(x), jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return cast(cast(widen(x), wide(dtype)), dtype)

    def on_multiple_of(self, op: Op, x: Array) -> Array:
        return x if x.shape or op.params["divisor"] == 1 else pl.multiple_of(x, op.params["divisor"])

    def on_iota(self, op: Op) -> Array:
        dtype = op.output.dtype
        return cast(cast(moves.positions(op.output.shape, op.params["axis"]), wide(dtype)), dtype)

    def on_broadcast(self, op: Op, x: Array) -> Array:
        """A mask keeps its form, unless it has to be laid out afresh."""
        trailing = op.params["dims"] == tuple(range(len(op.output.shape)))[len(op.output.shape) - x.ndim :]
        broadcast = partial(super().on_broadcast, op)
        return (
            broadcast(x) if (x.dtype == BOOL and trailing) or (x.dtype == BF16 and x.shape) else widened(broadcast, x)
        )

    def on_reshape(self, op: Op, x: Array) -> Array:
        reshape = partial(super().on_reshape, op)
        return reshape(x) if x.dtype != BOOL and x.shape[-1:] == op.output.shape[-1:] else widened(reshape, x)

    def on_transpose(self, op: Op, x: Array) -> Array:
        transpose = partial(super().on_transpose, op)
        return transpose(x) if x.dtype == BF16 else widened(transpose, x)

    def on_concatenate(self, op: Op, *parts: Array) -> Array:
        if parts[0].dtype == BF16:
            return super().on_concatenate(op, *parts)
        return cast(super().on_concatenate(op, *map(widen, parts)), op.output.dtype)

    def on_slice(self, op: Op, x: Array) -> Array:
        if x.dtype != BOOL and set(op.params["strides"]) <= {1}:
            return super().on_slice(op, x)
        x = widen(x)
        for axis, window in enumerate(zip(op.params["starts"], op.output.shape, op.params["strides"])):
            x = moves.strided(x, axis, *window)
        return cast(x, op.output.dtype)

    def on_flip(self, op: Op, x: Array) -> Array:
        x = widen(x)
        for axis in op.params["axes"]:
            x = moves.flip(x, axis)
        return cast(x, op.output.dtype)

    def on_pad(self, op: Op, x: Array, value: Array) -> Array:
        x, value = widen(x), widen(value)
        for axis, (low, high, interior) in enumerate(op.params["config"]):
            x = moves.pad(moves.dilate(x, axis, interior + 1, value), axis, low, high, value)
        return cast(x, op.output.dtype)

    def on_roll(self, op: Op, x: Array, shift: Array) -> Array:
        axis, amount = op.params["axis"], op.inputs[1]
        if x.ndim > 1 and x.shape[axis] % rotation_size(x, axis) == 0:
            return widened(pltpu.roll, x, int(amount.value) if isinstance(amount, Const) else shift, axis)
        if isinstance(amount, Const):
            return widened(moves.roll, x, axis, int(amount.value))
        twice = lax.concatenate([widen(x)] * 2, axis)
        return cast(extract(twice, axis, x.shape[axis] - shift, x.shape[axis]), x.dtype)

    def on_take_along(self, op: Op, x: Array, index: Array) -> Array:
        axis = op.params["axis"]
        numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), (1 - axis,), (1 - axis,))
        take = lambda x: lax.gather(x, lax.reshape(index, (*x.shape, 1)), numbers, (1, 1), mode="promise_in_bounds")
        return widened(take, x)

    def on_reduce(self, op: Op, x: Array) -> Array:
        kind = op.params["kind"]
        if x.dtype == BOOL:
            kind = {"and": "min", "or": "max"}.get(kind, kind)
        return widened(partial(reductions.reduce, kind), x, op.params["axes"])

    def on_arg_reduce(self, op: Op, x: Array) -> Array:
        return cast(reductions.arg_reduce(op.params["kind"], widen(x), op.params["axes"][0]), op.output.dtype)

    def on_cumulate(self, op: Op, x: Array) -> Array:
        return widened(partial(reductions.cumulate, op.params["kind"]), x, op.params["axis"], op.params["reverse"])

    def on_sort(self, op: Op, *operands: Array) -> list[Array]:
        results = sorting.sort([widen(x) for x in operands], op.params["axis"], op.params["keys"])
        return [cast(x, var.dtype) for x, var in zip(results, op.outputs)]

    def on_top_k(self, op: Op, x: Array) -> list[Array]:
        results = sorting.top_k(widen(x), op.output.shape[op.params["axis"]], op.params["axis"])
        return [cast(x, var.dtype) for x, var in zip(results, op.outputs)]

    def on_dot(self, op: Op, x: Array, y: Array) -> Array:
        floats = [numerics.is_float(z.dtype) for z in (x, y, op.output)]
        # At the default precision the matrix unit rounds to bfloat16, which would spoil a large integer.
        large = any(numerics.is_int(z.dtype) and bits(z.dtype) > 8 for z in (x, y))
        highest = large or _is_highest(op.params["precision"])

        def product(x: Array, y: Array, numbers: Any) -> Array:
            unsigned = any(jnp.issubdtype(z.dtype, jnp.unsignedinteger) for z in (x, y))
            one_row = y.shape[0] == 1  # which Pallas lowers as a sum of products, and gets wrong for narrow dtypes
            native = self.chip.multiplies(x.dtype, y.dtype) and x.dtype == y.dtype and not unsigned and not one_row
            if native and not floats[0]:
                return lax.dot_general(x, y, numbers, preferred_element_type=np.int32)
            if not any(floats):
                return contractions.integer_product(x, y, numbers)
            if not native:
                x, y = cast(widen(x), F32), cast(widen(y), F32)
            return lax.dot_general(x, y, numbers, lax.Precision.HIGHEST if highest and x.dtype == F32 else None, F32)

        if x.dtype == BOOL:
            x, y = cast(widen(x), np.int8), cast(widen(y), np.int8)
        return cast(contractions.as_matrices(product, x, y, op.params["dimension_numbers"]), op.output.dtype)
