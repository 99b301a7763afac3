"""Replays a plan as a `plgpu.kernel`.

Every array has the same layout, one element a register, so Mosaic has nothing to infer.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from safepallas import _jax_gpu
from safepallas.backends.emitter import Array, Emitter
from safepallas.backends.gpu.arithmetic import Arithmetic, Unsupported, in_registers
from safepallas.backends.gpu.machine import VECTOR_BYTES
from safepallas.backends.gpu.plan import Plan
from safepallas.backends.gpu.primitives import Address, Operand, inline, twins
from safepallas.backends.supplied.functions import options
from safepallas.backends.supplied.moves import round_up
from safepallas.errors import TargetError
from safepallas.ir.program import Buffer, Const, Op

_AXIS = "program"


def _start(x: Array) -> Any:
    """Mosaic takes a constant index only as a Python int."""
    return int(x) if isinstance(x, np.ndarray) else x


class _Emitter(Emitter):
    def __init__(self, refs: dict[Buffer, Any], barriers: dict[Buffer, Any], interpret: bool) -> None:
        super().__init__()
        self.refs, self.barriers, self.primitives = refs, barriers, twins if interpret else inline
        self.arithmetic = Arithmetic(self.primitives)

    def constant(self, atom: Const) -> Array:
        value = np.asarray(atom.value).astype(in_registers(atom.dtype))
        return self.primitives.spread(value, atom.shape) if atom.shape else value

    def default(self, op: Op, *inputs: Array) -> Array:
        if all(isinstance(x, np.ndarray) for x in inputs):  # Mosaic's rule for `not` fails on a literal
            inputs = tuple(self.primitives.spread(x, ()) for x in inputs)
        try:
            arrays = [lax.full((), x) if isinstance(x, np.ndarray) else x for x in inputs]
            return self.arithmetic.apply(op.name, arrays, op.output.dtype, options(op))
        except Unsupported:
            dtypes = " and ".join(sorted({str(x.dtype) for x in (*op.inputs, op.output)} - {"bool"}))
            remedy = "Convert to float32 or int32 first, or compute it outside the kernel."
            raise TargetError(f"the GPU back end has no `{op.name}` of {dtypes}.", op.source.line, remedy) from None

    on_select = on_convert = default  # type: ignore[assignment]

    # Registers

    def on_thread(self, op: Op) -> Array:
        return self.primitives.thread()

    def on_opaque(self, op: Op, x: Array) -> Array:
        return lax.optimization_barrier(x)

    def on_numbers(self, op: Op) -> Array:
        return self.primitives.numbers(op.params["table"])

    def on_broadcast(self, op: Op, x: Array) -> Array:
        return self.primitives.spread(x, op.output.shape)

    def on_slice(self, op: Op, x: Array) -> Array:
        starts = op.params["starts"]
        return lax.slice(x, (*starts, 0), (*np.add(starts, op.output.shape).tolist(), x.shape[-1]))

    def on_shuffle(self, op: Op, x: Array) -> Array:
        return self.primitives.shuffle(x, op.params["distance"])

    # Memory

    def address(self, op: Op, guard: Array, terms: Sequence[Array]) -> Address:
        buffer, params = op.view.buffer, op.params
        return Address(
            self.refs[buffer],
            _jax_gpu.swizzled(buffer.allocation),
            guard,
            tuple(terms),
            params["strides"],
            params["offsets"],
            params["width"],
        )

    def on_fetch(self, op: Op, guard: Array, *terms: Array) -> Array:
        return self.primitives.fetch(self.address(op, guard, terms), op.output.shape, op.params["constant"])

    def on_put(self, op: Op, value: Array, guard: Array, *terms: Array) -> None:
        self.primitives.put(self.address(op, guard, terms), value)

    def on_update(self, op: Op, value: Array, guard: Array, *terms: Array) -> None:
        self.primitives.update(self.address(op, guard, terms), value, op.params["kind"])

    def on_barrier(self, op: Op) -> None:
        self.primitives.barrier(op.params["fence"])

    def on_prefetch(self, op: Op, slot: Array, *starts: Array) -> None:
        """One copy for each strip. The box may be larger than the block: the lanes that this adds are never used."""
        strips, array = (self.refs[view.buffer] for view in op.views)
        count, box = strips.shape[0] // op.params["slots"], iter(strips.shape[1:])
        sizes = [next(box) if size > 1 else None for size in op.params["sizes"]]
        traced = lax.axis_index(_AXIS) * np.int32(0)  # Pallas refuses a static window that hangs over the end
        for strip in range(count):
            at = [*(x + traced for x in starts[:-1]), starts[-1] + traced + np.int32(strip * strips.shape[-1])]
            window = array.at[tuple(x if size is None else pl.ds(x, size) for x, size in zip(at, sizes))]
            barrier = self.barriers[op.view.buffer].at[_start(slot)]
            plgpu.copy_gmem_to_smem(
                window, strips.at[_start(slot) * count + strip], barrier, oob_mode=plgpu.OOBFillMode.ZEROS
            )

    def on_arrival(self, op: Op, slot: Array) -> None:
        plgpu.barrier_wait(self.barriers[op.view.buffer].at[_start(slot)])

    def on_wgmma(self, op: Op, total: Array, *starts: Array) -> Array:
        operands = [
            Operand(self.refs[view.buffer].at[pl.ds(_start(strip), strips), pl.ds(_start(row), rows)], transposed)
            for view, strip, row, (strips, rows, transposed) in zip(
                op.views, starts[::2], starts[1::2], op.params["forms"]
            )
        ]
        return self.primitives.wgmma(total, *zip(operands[::2], operands[1::2]))

    def on_print(self, op: Op, *values: Array) -> None:
        text = op.params["format"]
        pl.debug_print(text + " {}" * (len(values) - text.count("{}")), *values)


def _kernel(plan: Plan, given: Sequence[Buffer], fresh: Sequence[Buffer], interpret: bool) -> Any:
    """A function of the `given` arrays that returns the `fresh` ones."""
    program, shared, slots = plan.scheduled, plan.shared, plan.slots
    buffers = [*given, *fresh, *plan.workspace, *shared]

    def body(*refs: Any) -> None:
        emitter = _Emitter(dict(zip(buffers, refs)), dict(zip(slots, refs[len(buffers) :])), interpret)
        emitter.env[program.axes[0].id] = number = lax.axis_index(_AXIS)
        emitter.refs |= {buffer: emitter.refs[buffer].at[number] for buffer in plan.workspace}
        emitter.run(plan.body)

    blocks = [
        plgpu.SMEM(buffer.shape, buffer.dtype, transforms=_jax_gpu.swizzled(buffer.allocation)) for buffer in shared
    ]
    barriers = [plgpu.Barrier(num_arrivals=buffer.shape[0] // n, num_barriers=n) for buffer, n in slots.items()]
    rows = [(program.size, round_up(buffer.shape[0], VECTOR_BYTES)) for buffer in plan.workspace]
    shapes = [*(buffer.shape for buffer in fresh), *rows]
    kernel = plgpu.kernel(
        body,
        out_type=tuple(
            jax.ShapeDtypeStruct(shape, buffer.dtype) for shape, buffer in zip(shapes, buffers[len(given) :])
        ),
        scratch_types=[*blocks, *barriers],
        grid=(program.size,),
        grid_names=(_AXIS,),
        kernel_name=program.name,
        compiler_params=_jax_gpu.LANE_SEMANTICS,
        interpret=_jax_gpu.InterpretGPUParams() if interpret else None,
    )
    return lambda *arrays: kernel(*arrays)[: len(fresh)]


def _stored(x: Array, memory: Buffer) -> Array:
    """An argument as the kernel sees it. Its rows may be longer there, and end in zeros."""
    x = x.astype(memory.dtype)
    if x.size == math.prod(memory.shape):
        return x.reshape(memory.shape)
    return lax.pad(x, np.zeros((), x.dtype), [(0, new - old, 0) for old, new in zip(x.shape, memory.shape)])


def launch(plan: Plan, arguments: Sequence[Array], interpret: bool) -> list[Array]:
    """Runs the kernel, and returns the outputs of the scheduled program."""
    program, memory = plan.scheduled, dict(zip(plan.scheduled.operands, plan.arrays))
    given = {o: arguments[o.argument] for o in program.operands if o.argument is not None}
    given = {o: _stored(x, memory[o]) for o, x in given.items()}
    fresh = [operand for operand in program.outputs if operand not in given]
    kernel = _kernel(plan, [memory[o] for o in given], [memory[o] for o in fresh], interpret)

    def in_place(refs: Sequence[Any]) -> None:
        outputs = dict(zip(program.outputs, refs))
        for operand, result in zip(fresh, kernel(*(outputs.get(o, x) for o, x in given.items()))):
            outputs[operand][...] = result

    if len(fresh) == len(program.outputs):
        results = kernel(*given.values())
    else:  # unlike `jax.new_ref`, `run_state` leaves no effect on the jaxpr around it
        starts = [given[o] if o in given else lax.full(memory[o].shape, 0, memory[o].dtype) for o in program.outputs]
        results = pl.run_state(in_place)(starts)
    return [x.reshape(o.shape).astype(o.buffer.dtype) for x, o in zip(results, program.outputs)]
