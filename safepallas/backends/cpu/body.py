"""Runs one program's body, with every buffer a JAX value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas import _jax
from safepallas.backends.emitter import Array, Emitter
from safepallas.backends.supplied.reductions import arg_reduce
from safepallas.ir import numerics
from safepallas.ir.program import BOOL, INT, Buffer, Op, Shape, Space, View, is_const, walk

RECORD = Buffer("the fault record", (), INT, Space.SCALAR)
RANDOM_STATE = Buffer("the generator's state", (), INT, Space.SCALAR)
PRINTED = Buffer("the number of prints", (), INT, Space.SCALAR)
_STATE = {"check": RECORD, "prng_seed": RANDOM_STATE, "prng_bits": RANDOM_STATE, "print": PRINTED, "effect": PRINTED}
_SCATTERS = {"sum": "add", "max": "max", "min": "min"}


def hostile(shape: Shape, dtype: Any) -> Array:
    """What padding and unwritten memory hold: values that no reduction or comparison can absorb by luck."""
    if _jax.is_key(dtype):
        return jnp.zeros(shape, dtype)
    if numerics.is_float(dtype):
        return jnp.full(shape, jnp.nan, dtype)
    odd = sum((lax.broadcasted_iota(INT, shape, dim) for dim in range(len(shape))), jnp.zeros(shape, INT)) & 1 == 1
    return jnp.where(odd, *(numerics.identity(kind, dtype).value for kind in ("max", "min")))


def window(x: Array, starts: Sequence[Any], sizes: Sequence[int]) -> Array:
    if tuple(sizes) == x.shape:
        return x
    return lax.dynamic_slice(x, [jnp.asarray(start, INT) for start in starts], sizes, allow_negative_indices=False)


def with_window(x: Array, starts: Sequence[Any], value: Array) -> Array:
    if value.shape == x.shape:
        return value
    return lax.dynamic_update_slice(
        x, value, [jnp.asarray(start, INT) for start in starts], allow_negative_indices=False
    )


class Body(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.placed: dict[Buffer, tuple[Array, list[Any], list[int]]] = {}
        """For a block that is only read: its padded array, its start there, and the dimensions that it keeps."""

    def changed_by(self, ops: Sequence[Op]) -> list[Buffer]:
        state = dict.fromkeys(_STATE[op.name] for op in walk(ops) if op.name in _STATE)
        return [*super().changed_by(ops), *(buffer for buffer in state if buffer in self.held)]

    def on_arg_reduce(self, op: Op, x: Array) -> Array:
        """Two plain reductions are several times as fast here as XLA's one over pairs."""
        return arg_reduce(op.params["kind"], x, op.params["axes"][0]).astype(op.output.dtype)

    def on_dot(self, op: Op, x: Array, y: Array) -> Array:
        """XLA's CPU back end refuses some products of narrow floats. Widening them first changes no product."""
        dtype, numbers = op.output.dtype, op.params["dimension_numbers"]
        if not numerics.is_float(dtype):
            return lax.dot_general(x, y, numbers, preferred_element_type=dtype)
        wide = dtype if dtype.itemsize > 2 else np.float32
        return lax.dot_general(x.astype(wide), y.astype(wide), numbers).astype(dtype)

    # Memory

    def _locate(self, view: View) -> tuple[Array, list[tuple[Any, int | None, int]]]:
        """The array that holds a view, and the start, size and stride along each of its dimensions."""
        spans = [(self.read(span.start), span.size, span.stride) for span in view.spans]
        if view.buffer in self.held:
            return self.held[view.buffer], spans
        array, origin, kept = self.placed[view.buffer]
        located: list[tuple[Any, int | None, int]] = [(start, None, 1) for start in origin]
        for dim, (start, size, stride) in zip(kept, spans):
            located[dim] = (origin[dim] + start, size, stride)
        return array, located

    def _is_box(self, view: View) -> bool:
        return not view.gather_shape and not any(
            s.spills or s.length or (s.stride > 1 and s.size != 1) for s in view.spans
        )

    def _positions(self, view: View, spans: Sequence[tuple[Any, int | None, int]]) -> tuple[Array, ...]:
        """For each dimension, the position of every lane."""
        shape, found = view.shape, []
        dims = iter(range(len(view.gather_shape), len(shape)))
        for start, size, stride in spans:
            start = lax.broadcast_in_dim(jnp.asarray(start, INT), shape, range(jnp.ndim(start)))
            found.append(start if size is None else start + lax.broadcasted_iota(INT, shape, next(dims)) * stride)
        return tuple(found)

    def _rows(
        self, view: View, spans: Sequence[tuple[Any, int | None, int]]
    ) -> tuple[Array, tuple[int, ...], tuple[int, ...]] | None:
        """For a gather of plain windows: their starts, the lanes' window dimensions, and the array's others."""
        if not view.gather_shape or not self._is_box(
            View(view.buffer, tuple(s for s in view.spans if s.size is not None))
        ):
            return None
        starts = jnp.stack([jnp.broadcast_to(jnp.asarray(start, INT), view.gather_shape) for start, _, _ in spans], -1)
        picked = tuple(dim for dim, (_, size, _) in enumerate(spans) if size is None)
        return starts, tuple(range(len(view.gather_shape), len(view.shape))), picked

    def on_alloc(self, op: Op) -> None:
        self.held[op.view.buffer] = hostile(op.view.buffer.shape, op.view.buffer.dtype)

    def on_load(self, op: Op, mask: Array) -> Array:
        view = op.view
        if 0 in view.shape or 0 in view.buffer.shape:
            return hostile(view.shape, op.output.dtype)
        array, spans = self._locate(view)
        sizes = [size or 1 for _, size, _ in spans]
        if self._is_box(view):
            return window(array, [start for start, _, _ in spans], sizes).reshape(view.shape)
        if rows := self._rows(view, spans):
            numbers = lax.GatherDimensionNumbers(rows[1], rows[2], tuple(range(array.ndim)))
            return lax.gather(array, rows[0], numbers, sizes, mode="clip")
        return array.at[self._positions(view, spans)].get(mode="clip", wrap_negative_indices=False)

    def on_store(self, op: Op, mask: Array, value: Array) -> None:
        view, kind = op.view, op.params.get("kind")
        if 0 in view.shape or 0 in view.buffer.shape:
            return
        array, spans = self._locate(view)
        masked = not is_const(op.inputs[0], True)
        if self._is_box(view):
            starts, sizes = [start for start, _, _ in spans], [size or 1 for _, size, _ in spans]
            old = window(array, starts, sizes).reshape(view.shape) if masked or kind else value
            value = self._combine(kind, old, value) if kind else value
            self.held[view.buffer] = with_window(
                array, starts, jnp.reshape(lax.select(mask, value, old) if masked else value, sizes)
            )
        elif kind == "sum" and value.dtype != BOOL and (rows := self._rows(view, spans)):
            numbers = lax.ScatterDimensionNumbers(rows[1], rows[2], tuple(range(array.ndim)))
            self.held[view.buffer] = lax.scatter_add(
                array, rows[0], jnp.where(mask, value, jnp.zeros_like(value)), numbers, mode="clip"
            )
        else:
            first, *rest = self._positions(view, spans)
            self.held[view.buffer] = self._scatter(kind, array, (jnp.where(mask, first, array.shape[0]), *rest), value)

    on_atomic = on_store

    def _combine(self, kind: str, x: Array, y: Array) -> Array:
        name = numerics.COMBINERS[kind]
        return getattr(lax, name if kind in _SCATTERS else f"bitwise_{name}")(x, y)

    def _scatter(self, kind: str | None, array: Array, positions: tuple[Array, ...], value: Array) -> Array:
        if kind is None or kind in _SCATTERS:
            return getattr(array.at[positions], _SCATTERS.get(kind or "", "set"))(
                value, mode="drop", wrap_negative_indices=False
            )
        flat, values = [p.ravel() for p in positions], value.ravel()

        def one(i: Array, array: Array) -> Array:  # XLA has no bitwise scatter
            place = array.at[tuple(p[i] for p in flat)]
            return place.set(self._combine(kind, place.get(mode="clip"), values[i]), mode="drop")

        return lax.fori_loop(0, values.size, one, array)

    # Effects

    def on_check(self, op: Op, failed: Array, *record: Array) -> None:
        old = self.held[RECORD]
        self.held[RECORD] = jnp.where(failed & (record[0] < old[0]), jnp.stack(record), old)

    def on_signal(self, op: Op, amount: Array) -> None:
        """Copies land at once here, and the check for them does the counting."""

    on_wait = on_signal

    def on_prng_seed(self, op: Op, *seeds: Array) -> None:
        key = jax.random.key(0, impl="threefry2x32")
        for seed in seeds:
            key = jax.random.fold_in(key, jnp.asarray(seed).astype(np.uint32))
        self.held[RANDOM_STATE] = jax.random.key_data(key)

    def on_prng_bits(self, op: Op) -> Array:
        kept, used = jax.random.split(jax.random.wrap_key_data(self.held[RANDOM_STATE], impl="threefry2x32"))
        self.held[RANDOM_STATE] = jax.random.key_data(kept)
        return lax.bitcast_convert_type(jax.random.bits(used, op.output.shape, np.uint32), op.output.dtype)

    def _on_host(self, primitive: Any, params: Any, values: Sequence[Array]) -> None:
        """Each call takes the last one's result, which keeps them in program order."""

        def call(count: Any, *values: Any) -> Any:
            primitive.impl(*values, **params)
            return np.int32(count + 1)

        self.held[PRINTED] = jax.pure_callback(call, jax.ShapeDtypeStruct((), INT), self.held[PRINTED], *values)

    def on_print(self, op: Op, *values: Array) -> None:
        self._on_host(op.params["original"].primitive, op.params["original"].params, values)

    def on_effect(self, op: Op, *values: Array) -> None:
        params = dict(op.params)
        if (primitive := params.pop("primitive")).name == "debug_callback":
            self._on_host(primitive, params, values)
