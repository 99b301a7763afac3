"""Replays a body as JAX operations. Each back end subclasses this, and supplies memory and what its target lacks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas import _jax
from safepallas.ir.interpreter import Interpreter
from safepallas.ir.program import BOOL, Buffer, Const, Op, is_const, written

Array = Any
_LAX_NAMES = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "bitwise_not"}


class Emitter(Interpreter[Array]):
    """Buffers in `held` are JAX values, which this class threads through control flow. The rest are the subclass's."""

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[Buffer, Array] = {}

    def constant(self, atom: Const) -> Array:
        return lax.full(atom.shape, atom.value, atom.dtype) if atom.shape else np.asarray(atom.value)

    def step(self, op: Op) -> None:
        with _jax.attributed_to(op.source.origin):
            super().step(op)

    # Values

    def default(self, op: Op, *inputs: Array) -> Array:
        if "primitive" in op.params:
            params = {key: value for key, value in op.params.items() if key != "primitive"}
            return _jax.bind(op.params["primitive"], inputs, params)
        return getattr(lax, _LAX_NAMES.get(op.name, op.name))(*inputs)

    def on_select(self, op: Op, condition: Array, yes: Array, no: Array) -> Array:
        return lax.select(condition, yes, no)

    def on_convert(self, op: Op, x: Array) -> Array:
        return lax.convert_element_type(x, op.output.dtype)

    def on_multiple_of(self, op: Op, x: Array) -> Array:
        return x

    def on_iota(self, op: Op) -> Array:
        return lax.broadcasted_iota(op.output.dtype, op.output.shape, op.params["axis"])

    def on_broadcast(self, op: Op, x: Array) -> Array:
        return lax.broadcast_in_dim(x, op.output.shape, op.params["dims"])

    def on_reshape(self, op: Op, x: Array) -> Array:
        return lax.reshape(x, op.output.shape)

    def on_transpose(self, op: Op, x: Array) -> Array:
        return lax.transpose(x, op.params["permutation"])

    def on_slice(self, op: Op, x: Array) -> Array:
        starts, strides = op.params["starts"], op.params["strides"]
        stops = [max(start, start + (n - 1) * step + 1) for start, step, n in zip(starts, strides, op.output.shape)]
        return lax.slice(x, starts, stops, strides)

    def on_concatenate(self, op: Op, *parts: Array) -> Array:
        return lax.concatenate(parts, op.params["axis"])

    def on_flip(self, op: Op, x: Array) -> Array:
        return lax.rev(x, op.params["axes"])

    def on_pad(self, op: Op, x: Array, value: Array) -> Array:
        return lax.pad(x, value, op.params["config"])

    def on_roll(self, op: Op, x: Array, shift: Array) -> Array:
        return jnp.roll(x, shift, op.params["axis"])

    def on_reduce(self, op: Op, x: Array) -> Array:
        return getattr(lax, "reduce_" + op.params["kind"])(x, op.params["axes"])

    def on_arg_reduce(self, op: Op, x: Array) -> Array:
        return getattr(lax, "arg" + op.params["kind"])(x, op.params["axes"][0], op.output.dtype)

    def on_cumulate(self, op: Op, x: Array) -> Array:
        return getattr(lax, "cum" + op.params["kind"])(x, op.params["axis"], op.params["reverse"])

    def on_sort(self, op: Op, *operands: Array) -> list[Array]:
        return list(lax.sort(operands, op.params["axis"], True, op.params["keys"]))

    def on_top_k(self, op: Op, x: Array) -> list[Array]:
        return list(lax.top_k(x, op.output.shape[op.params["axis"]], axis=op.params["axis"]))

    def on_dot(self, op: Op, x: Array, y: Array) -> Array:
        return lax.dot_general(x, y, op.params["dimension_numbers"], op.params["precision"], op.output.dtype)

    # Memory. These rules cover whole accesses to held buffers.

    def on_alloc(self, op: Op) -> None:
        self.held[op.view.buffer] = self.constant(Const(np.zeros((), op.view.buffer.dtype)[()], op.view.buffer.shape))

    def on_load(self, op: Op, mask: Array) -> Array:
        assert op.view.is_whole
        return self.held[op.view.buffer]

    def on_store(self, op: Op, mask: Array, value: Array) -> None:
        assert op.view.is_whole
        buffer = op.view.buffer
        self.held[buffer] = value if is_const(op.inputs[0], True) else lax.select(mask, value, self.held[buffer])

    # Control flow

    def changed_by(self, ops: Sequence[Op]) -> list[Buffer]:
        """The held buffers that these ops may change."""
        return [buffer for buffer in written(ops) if buffer in self.held]

    def threaded(self, buffers: Sequence[Buffer], run: Callable[[], object], values: Sequence[Array]) -> list[Array]:
        """Calls `run` with the buffers holding `values`, and returns what they hold afterwards."""
        outer = self.held
        self.held = outer | dict(zip(buffers, values))
        run()
        values, self.held = [self.held[buffer] for buffer in buffers], outer
        return list(values)

    def branch(self, which: Array, buffers: Sequence[Buffer], runs: Sequence[Callable[[], object]]) -> None:
        """Calls run number `which`, a bool or an int32, in a branch that carries `buffers`."""
        values = [self.held[buffer] for buffer in buffers]
        branches = [partial(self.threaded, buffers, run, values) for run in runs]
        results = lax.cond(which, *branches[::-1]) if which.dtype == BOOL else lax.switch(which, branches)
        self.held.update(zip(buffers, results))

    def on_cond(self, op: Op, which: Array) -> None:
        self.branch(which, self.changed_by([op]), [partial(self.run, region) for region in op.regions])

    def repeat(self, count: Any, buffers: Sequence[Buffer], run: Callable[[Array], object], **options: Any) -> None:
        """Calls `run(index)` in a loop that carries `buffers`."""

        def body(index: Array, values: list[Array]) -> list[Array]:
            index = lax.convert_element_type(index, np.int32)  # in x64 mode static bounds give an int64
            return self.threaded(buffers, lambda: run(index), values)

        bounds = np.int32(0), np.int32(count) if isinstance(count, int) else count
        results = lax.fori_loop(*bounds, body, [self.held[buffer] for buffer in buffers], **options)
        self.held.update(zip(buffers, results))

    def on_loop(self, op: Op, count: Array, **options: Any) -> None:
        def run(index: Array) -> None:
            self.env[op.output] = index
            self.run(op.regions[0])

        self.repeat(count, self.changed_by([op]), run, **options)

    def repeat_while(self, op: Op, goes_on: Callable[[Array], Array], run: Callable[[], object]) -> None:
        """`goes_on` takes what the op's register holds."""
        buffers = self.changed_by([op])
        flag, values = buffers.index(op.view.buffer), [self.held[buffer] for buffer in buffers]
        results = lax.while_loop(lambda values: goes_on(values[flag]), partial(self.threaded, buffers, run), values)
        self.held.update(zip(buffers, results))

    def on_while(self, op: Op) -> None:
        self.repeat_while(op, lambda flag: flag, partial(self.run, op.regions[0]))
