"""Runs one program's body, with every buffer a JAX value."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends import NO_FAULT
from safepallas.backends.cpu.windows import FLUSH, Extent, hostile, read, write
from safepallas.backends.emitter import Array, Emitter
from safepallas.backends.supplied.reductions import arg_reduce
from safepallas.ir import numerics
from safepallas.ir.program import BOOL, INT, Buffer, Op, Space, View, is_const, walk

RECORD = Buffer("the fault record", (), INT, Space.SCALAR)
RANDOM_STATE = Buffer("the generator's state", (), INT, Space.SCALAR)
PRINTED = Buffer("the number of prints", (), INT, Space.SCALAR)
_STATE = {"check": RECORD, "prng_seed": RANDOM_STATE, "prng_bits": RANDOM_STATE, "print": PRINTED, "effect": PRINTED}
_SCATTERS = {"sum": "add", "max": "max", "min": "min"}


class Body(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.placed: dict[Buffer, tuple[Array, list[Extent]]] = {}
        """For a block that is only read: its array, and where it lies there. Each load reads the array itself."""
        self._checks: list[tuple[Array, Sequence[Array]]] = []
        """Those of the current region so far: whether each failed, and its record."""

    def run(self, ops: Iterable[Op]) -> None:
        outer, self._checks = self._checks, []
        super().run(ops)
        if self._checks:
            self._record_first_fault()
        self._checks = outer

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

    def on_reciprocal(self, op: Op, x: Array) -> Array:
        """As Pallas lowers it. The primitive itself cannot be mapped."""
        return jnp.reciprocal(x.astype(jnp.bfloat16 if op.params["approx"] else x.dtype)).astype(x.dtype)

    def on_stochastic_round(self, op: Op, x: Array, bits: Array) -> Array:
        """Only Mosaic lowers it. Each neighbour is as likely as it is near."""
        near = x.astype(op.output.dtype)
        error = x - near.astype(x.dtype)
        far = lax.nextafter(near, jnp.copysign(float(jnp.finfo(near.dtype).max), error).astype(near.dtype))
        share = error / (far.astype(x.dtype) - near.astype(x.dtype))
        return jnp.where((far != near) & ((bits >> 8).astype(np.float32) < share * 2**24), far, near)

    # Memory

    def _locate(self, view: View) -> tuple[Array, list[Extent]]:
        """The array that holds a view, and the view's extent along each of its dimensions."""
        extents = [
            Extent(
                self.read(s.start), s.size, s.stride, (s.size, s.size) if s.size and (s.spills or s.length) else FLUSH
            )
            for s in view.spans
        ]
        if view.buffer in self.held:
            return self.held[view.buffer], extents
        array, block = self.placed[view.buffer]
        own = iter(extents)

        def within(block: Extent) -> Extent:
            if block.size is None:
                return block
            start, size, stride, margin = next(own)
            hangs = FLUSH if size is None else (min(size, block.margin[0]), min(size, block.margin[1]))
            return Extent(block.start + start, size, stride, max(margin, hangs))

        return array, list(map(within, block))

    def _is_box(self, view: View, extents: Sequence[Extent]) -> bool:
        return not view.gather_shape and all(extent.stride == 1 or extent.size == 1 for extent in extents)

    def _positions(self, view: View, extents: Sequence[Extent]) -> tuple[Array, ...]:
        """For each dimension, the position of every lane."""
        shape, found = view.shape, []
        dims = iter(range(len(view.gather_shape), len(shape)))
        for start, size, stride, _ in extents:
            start = lax.broadcast_in_dim(jnp.asarray(start, INT), shape, range(jnp.ndim(start)))
            found.append(start if size is None else start + lax.broadcasted_iota(INT, shape, next(dims)) * stride)
        return tuple(found)

    def _rows(self, view: View, extents: Sequence[Extent]) -> tuple[Array, tuple[int, ...], tuple[int, ...]] | None:
        """For a gather of plain windows: their starts, the lanes' window dimensions, and the array's others."""
        if not view.gather_shape or any(any(e.margin) or (e.stride > 1 and e.size != 1) for e in extents):
            return None
        starts = jnp.stack([jnp.broadcast_to(jnp.asarray(e.start, INT), view.gather_shape) for e in extents], -1)
        picked = tuple(dim for dim, extent in enumerate(extents) if extent.size is None)
        return starts, tuple(range(len(view.gather_shape), len(view.shape))), picked

    def on_alloc(self, op: Op) -> None:
        self.held[op.view.buffer] = hostile(op.view.buffer.shape, op.view.buffer.dtype)

    def on_load(self, op: Op, mask: Array) -> Array:
        view = op.view
        if 0 in view.shape or 0 in view.buffer.shape:
            return hostile(view.shape, op.output.dtype)
        array, extents = self._locate(view)
        if self._is_box(view, extents):
            return read(array, extents).reshape(view.shape)
        if rows := self._rows(view, extents):
            numbers = lax.GatherDimensionNumbers(rows[1], rows[2], tuple(range(array.ndim)))
            return lax.gather(array, rows[0], numbers, [extent.width for extent in extents], mode="clip")
        return array.at[self._positions(view, extents)].get(mode="clip", wrap_negative_indices=False)

    def on_store(self, op: Op, mask: Array, value: Array) -> None:
        self._store(op, None if is_const(op.inputs[0], True) else mask, value)

    def on_atomic(self, op: Op, mask: Array, value: Array) -> None:
        self.on_store(op, mask, value)

    def _store(self, op: Op, mask: Array | None, value: Array) -> None:
        view, kind = op.view, op.params.get("kind")
        if 0 in view.shape or 0 in view.buffer.shape:
            return
        array, extents = self._locate(view)
        where = lambda yes, no: yes if mask is None else jnp.where(mask, yes, no)
        if self._is_box(view, extents):
            old = read(array, extents).reshape(view.shape) if kind or mask is not None else value
            array = write(array, extents, where(self._combine(kind, old, value) if kind else value, old))
        elif kind == "sum" and value.dtype != BOOL and (rows := self._rows(view, extents)):
            numbers = lax.ScatterDimensionNumbers(rows[1], rows[2], tuple(range(array.ndim)))
            array = lax.scatter_add(array, rows[0], where(value, jnp.zeros_like(value)), numbers, mode="clip")
        else:
            first, *rest = self._positions(view, extents)
            array = self._scatter(kind, array, (where(first, array.shape[0]), *rest), value)
        self.held[view.buffer] = array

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
        self._checks.append((failed, record))

    def _record_first_fault(self) -> None:
        """One update for a whole region. XLA takes quadratic time to compile a chain of them."""
        old = self.held[RECORD]
        first: list[Array] = [np.int32(NO_FAULT)] * len(old)
        for failed, record in sorted(self._checks, key=lambda check: -check[1][0]):
            first = [y if x is y else lax.select(failed, y, x) for x, y in zip(first, record)]
        self.held[RECORD] = jnp.where(first[0] < old[0], jnp.stack(first), old)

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
