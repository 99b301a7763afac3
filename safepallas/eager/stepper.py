"""Walks the grid in Python, and serves the body's loads and stores from NumPy arrays."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from safepallas import _jax
from safepallas.backends.cpu.body import Body
from safepallas.checks.faults import in_program
from safepallas.eager.absence import Absence
from safepallas.errors import OutOfBoundsError, PaddingError, SafetyError, TargetError
from safepallas.ir.numerics import identity, is_float
from safepallas.ir.program import Buffer, Op, Operand, Program, Space
from safepallas.ir.prune import computing, placement
from safepallas.ir.source import calling_line

_ATOMICS = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _unsupported(what: str) -> TargetError:
    return TargetError(f"an eager run cannot do {what}.", calling_line(), "Use `debug_print` in an ordinary call.")


def _unset(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """What absent lanes and unwritten memory show: NaN, or the least integer."""
    return np.full(shape, np.nan if is_float(dtype) else identity("max", dtype).value, dtype)


def _positions(shape: Sequence[int], layers: Sequence[Any]) -> np.ndarray:
    """The flat position of each lane of a view, and -1 for a lane that is outside."""
    found = np.arange(int(np.prod(shape))).reshape(shape)
    for layer in layers:
        if not isinstance(indices := getattr(layer, "indices", layer), tuple | list):
            raise _unsupported("a reshape, transpose or bitcast of a ref")
        sizes, picks = found.shape, []
        found = np.pad(found, [(0, 1)] * found.ndim, constant_values=-1) if found.ndim else found
        for dim, (index, size) in enumerate(zip(indices, sizes)):
            is_window = isinstance(index, pl.Slice)
            wanted = int(index.start) + np.arange(index.size) * index.stride if is_window else np.asarray(index)
            wanted = np.where((wanted >= 0) & (wanted < size), wanted, size)
            found = np.take(found, wanted, dim) if is_window else found
            picks.append(slice(None) if is_window else wanted)
        found = np.asarray(found[tuple(picks)])
    return found


class Stepper(Body):
    """Runs a program whose `python` op calls `params["call"](stepper, *inputs)`."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program, self.absence = program, Absence(program.typed)
        self.real: dict[Buffer, np.ndarray] = {}
        self.initial: dict[Buffer, np.ndarray] = {}
        """The lanes that hold a stored value which no update has changed. One that is skipped reads as absent."""
        self.handles: dict[int, tuple[Any, Buffer]] = {}
        """The raw refs that stand for buffers, by id."""
        self.where = ""

    def handle(self, buffer: Buffer) -> Any:
        ref = _jax.ref_handle(buffer.shape, buffer.dtype)
        self.handles[id(ref)] = ref, buffer
        return ref

    # The grid

    def launch(self, arguments: Sequence[Any]) -> list[Any]:
        program = self.program
        if any(buffer.space is Space.SEMAPHORE for buffer in program.scratch):
            raise _unsupported("copies and semaphores")
        arguments = [*arguments, *program.constants]
        arrays = {
            o: np.array(_unset(o.shape, o.buffer.dtype) if o.argument is None else arguments[o.argument]).reshape(
                o.shape
            )
            for o in program.operands
        }
        self.held |= {o.buffer: arrays[o].copy() for o in program.operands if o.table or o.constant}
        sizes = [a.size if a.size_argument is None else int(arguments[a.size_argument]) for a in program.axes]
        index_maps, places = computing(program, placement(program)), dict[Operand, np.ndarray]()
        for buffer in program.scratch:
            self._reset(buffer)
        for ids in itertools.product(*(range(size or 0) for size in sizes)):
            self.env |= {axis.id: np.int32(index) for axis, index in zip(program.axes, ids)}
            self.absence.known.clear()
            self.run(index_maps)
            for operand, array in arrays.items():
                place = self._place(operand)
                if operand not in places or not np.array_equal(place, places[operand]):
                    self._write_back(operand, array, places.get(operand))
                    self._fetch(operand, array, place)
                    places[operand] = place
            self.where = in_program(program.axes, ids)
            with jax.disable_jit():
                self.run(program.body)
        for operand, place in places.items():
            self._write_back(operand, arrays[operand], place)
        return [jax.device_put(arrays[operand]) for operand in program.outputs]

    def _place(self, operand: Operand) -> np.ndarray:
        starts = (int(self.read(block.index)) * block.unit + block.offset for block in operand.block)
        lanes = [start + np.arange(block.size) for start, block in zip(starts, operand.block)]
        place, inside = np.zeros((), int), np.ones((), bool)
        for own, size in zip(lanes, operand.shape):
            place, inside = place[..., None] * size + own, inside[..., None] & (own >= 0) & (own < size)
        return np.where(inside, place, -1).reshape(operand.buffer.shape)

    def _reset(self, buffer: Buffer) -> None:
        self.held[buffer], self.real[buffer] = _unset(buffer.shape, buffer.dtype), np.ones(buffer.shape, bool)
        self.initial[buffer] = np.zeros(buffer.shape, bool)

    def _fetch(self, operand: Operand, array: np.ndarray, place: np.ndarray) -> None:
        block = _unset(place.shape, array.dtype)
        block[place >= 0] = array.flat[place[place >= 0]]
        self.held[operand.buffer] = block
        self.real[operand.buffer] = (place >= 0) | (operand.argument is None)
        self.initial[operand.buffer] = np.zeros(place.shape, bool)

    def _write_back(self, operand: Operand, array: np.ndarray, place: np.ndarray | None) -> None:
        if place is None or operand.result is None:
            return
        if not (self.real[operand.buffer] | self.initial[operand.buffer])[place >= 0].all():
            summary = f"a real lane of `{operand.buffer.name}` holds an absent value."
            remedy = f"{self.where} it is written back. An ordinary call names the operand that was short."
            raise PaddingError(summary, operand.buffer.source.line, remedy)
        array.flat[place[place >= 0]] = np.asarray(self.held[operand.buffer])[place >= 0]

    # The ops around the body

    def on_load(self, op: Op, mask: Any) -> Any:
        self.held[op.view.buffer] = jax.device_put(self.held[op.view.buffer])
        real = self.real[op.view.buffer] if op.view.is_whole and op.view.buffer in self.real else True
        return self.absence.note(super().on_load(op, mask), real & np.asarray(mask))

    def on_store(self, op: Op, mask: Any, value: Any) -> None:
        super().on_store(op, mask, value)
        self.real[op.view.buffer] = (
            self.absence.real(value) if op.view.is_whole else np.ones(op.view.buffer.shape, bool)
        )
        self.initial[op.view.buffer] = self.real[op.view.buffer].copy()

    def on_concatenate(self, op: Op, *parts: Any) -> Any:
        real = np.concatenate([self.absence.real(part) for part in parts], op.params["axis"])
        return self.absence.note(super().on_concatenate(op, *parts), real)

    def on_alloc(self, op: Op) -> None:
        self._reset(op.view.buffer)

    def on_cond(self, op: Op, which: Any) -> None:
        self.run(op.regions[int(which)])

    def on_fill(self, op: Op, x: Any, other: Any) -> Any:
        return jnp.where(self.absence.real(x), x, other)

    def on_edge_mask(self, op: Op, x: Any, *_: Any) -> Any:
        return x

    on_absent_unless = on_decides = on_assert = on_require_multiple = on_edge_mask

    def on_python(self, op: Op, *inputs: Any) -> None:
        with _jax.intercepting(self._apply):
            op.params["call"](self, *map(jax.device_put, inputs))

    # The body

    def _apply(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        name, args = primitive.name, self.absence.arriving(args)
        if name == "safepallas_access":
            raw, *operands = jax.tree.unflatten(params["tree"], args)
            buffer = params["buffer"] or self.handles[id(raw)][1]
            return [self._access(params["kind"], buffer, *operands)][: bool(params["result"])]
        if name in ("get", "swap", "addupdate") and id(args[0]) in self.handles:
            value, leaves = (None, args[1:]) if name == "get" else (args[1], args[2:])
            kind, layers = (
                {"get": "load", "addupdate": "sum"}.get(name, name),
                jax.tree.unflatten(params["tree"], leaves),
            )
            old = self._access(kind, self.handles[id(args[0])][1], layers, value)
            return [] if name == "addupdate" else old
        if name in ("masked_load", "masked_swap"):
            raw, layers, *rest = jax.tree.unflatten(params["args_tree"], args)
            kind, rest = ("load", [None, *rest]) if name == "masked_load" else ("swap", rest)
            return self._access(kind, self.handles[id(raw)][1], layers, *rest)
        if name in ("program_id", "num_programs"):
            axis = self.program.axes[params["axis"]]
            return jnp.asarray(self.env[axis.id] if name == "program_id" else self.read(axis.last) + 1)  # type: ignore[arg-type]
        if name == "multiple_of":
            return args[0]
        try:
            return self.absence.apply(name, partial(_jax.evaluate, primitive), args, params)
        except NotImplementedError:
            raise _unsupported(f"`{name}`") from None

    def _access(
        self, kind: str, buffer: Buffer, layers: Any, value: Any = None, mask: Any = None, other: Any = None
    ) -> Any:
        absence, place = self.absence, _positions(buffer.shape, layers)
        data, real = np.array(self.held[buffer]), np.array(self.real[buffer])
        enabled = np.ones(place.shape, bool) if mask is None else np.asarray(mask) & absence.real(mask)
        for index in jax.tree.leaves(layers):
            if not absence.real(index).all():  # moves the index's flags as the index moves the lanes
                flagged = jax.tree.map(lambda x, i=index: np.where(absence.real(x), 0, -1) if x is i else x * 0, layers)
                enabled = enabled & (_positions(buffer.shape, flagged) >= 0)
        inside = enabled & (place >= 0)
        present = absence.real(value) if value is not None else np.zeros(place.shape, bool)
        overhangs = inside.any() and not any(np.ndim(x) for x in jax.tree.leaves(layers))  # as a window may
        if (enabled & ~inside & (present | (kind == "load" and not overhangs))).any():
            raise self._outside(buffer)
        old, was_real = _unset(place.shape, buffer.dtype), np.zeros(place.shape, bool)
        old[inside], was_real[inside] = data.flat[place[inside]], real.flat[place[inside]]
        if kind != "load":
            skips = kind in _ATOMICS or buffer.space is Space.GLOBAL or buffer in absence.of(value).loaded
            chosen = inside & present if skips else inside
            if kind in _ATOMICS:
                _ATOMICS[kind].at(data.reshape(-1), place[chosen], np.asarray(value)[chosen])
            else:
                data.flat[place[chosen]], real.flat[place[chosen]] = np.asarray(value)[chosen], present[chosen]
            initial = self.initial[buffer]
            if skips and kind not in _ATOMICS and buffer.space is not Space.GLOBAL:
                real.flat[place[inside & ~present]] &= ~initial.flat[place[inside & ~present]]
            initial.flat[place[chosen]] = present[chosen] & (not skips)
            self.held[buffer], self.real[buffer] = data, real
        if other is not None:
            return jax.device_put(np.where(was_real, old, other))
        return absence.note(old, was_real, loaded=frozenset({buffer}))

    def _outside(self, buffer: Buffer) -> SafetyError:
        detail = f"{self.where}, `{buffer.name}` has shape {buffer.shape}. An ordinary call gives the index."
        return OutOfBoundsError(f"this access is outside `{buffer.name}`.", calling_line(), detail)
