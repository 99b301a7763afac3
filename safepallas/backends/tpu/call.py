"""Wraps the kernel in a `pallas_call`: its grid, block specs, scalar prefetch, aliases and compiler parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from safepallas.analysis.scalars import Scalars
from safepallas.backends.supplied.moves import Array, cast, round_up
from safepallas.backends.tpu.aliases import twin
from safepallas.backends.tpu.chips import Chip
from safepallas.backends.tpu.kernel import Kernel
from safepallas.backends.tpu.rewriting import is_copy
from safepallas.ir.blocks import stored_size
from safepallas.ir.numerics import is_float
from safepallas.ir.program import Buffer, Operand, Program, Shape, Space, walk
from safepallas.ir.prune import computing, prune

_SPACES: dict[Space, Any] = {Space.BLOCK: pltpu.VMEM, Space.SCALAR: pltpu.SMEM, Space.GLOBAL: pl.ANY}


def _scratch_shape(buffer: Buffer) -> Any:
    if buffer.space is Space.SEMAPHORE:
        return buffer.allocation(buffer.shape)
    return _SPACES[buffer.space](buffer.shape, buffer.dtype)


def _in_whole_blocks(operand: Operand) -> Shape:
    return tuple(round_up(size, dim.size) for size, dim in zip(operand.shape, operand.block))


def _overrun(program: Program) -> dict[Buffer, Shape]:
    """The global arrays whose last tile a copy may run on into, as `emit_pipeline`'s do, each in whole tiles."""
    sized = (view.buffer for op in walk(program.body) for view in op.views if any(span.length for span in view.spans))
    return {x: tuple(stored_size(x, dim) for dim in range(len(x.shape))) for x in sized if x.space is Space.GLOBAL}


class Call:
    def __init__(self, program: Program, chip: Chip, interpret: Any) -> None:
        self.program, self.chip, self.interpret = program, chip, interpret
        self.scalars = Scalars(program.definitions, program.axes)
        self.tables = [o for o in program.operands if o.result is None and o.table]
        self.inputs = [o for o in program.operands if o.result is None and not o.table]
        self.outputs = list(program.outputs)
        self.aliases: dict[int, int] = {}
        self.padded = _overrun(program) if interpret else {}
        """The shapes that the interpreter is given. Its arrays have no tiles, and it crashes on a ragged alias."""
        copied = {v.buffer for op in walk(program.body) if is_copy(op) or op.name == "wait" for v in op.views}
        self.unsqueezed = {
            o.buffer: o
            for o in program.operands
            if o.buffer in copied
            and o.buffer.space is not Space.GLOBAL
            and not o.table
            and len(o.kept_dims) < len(o.block)
        }
        """Pallas cannot lower a copy of a squeezed block (0.11 and 0.12), so the body drops those dimensions itself."""
        for number, output in enumerate(self.outputs):
            if output.argument is not None:
                self.alias(number, output)

    def alias(self, number: int, output: Operand) -> None:
        source = twin(self.program, output)
        position = next((i for i, operand in enumerate(self.inputs) if operand is source), len(self.inputs))
        if position == len(self.inputs) or position in self.aliases:  # an input that is never fetched
            position = len(self.inputs)
            self.inputs.append(
                Operand.whole(replace(output.buffer, shape=output.shape, space=Space.GLOBAL), output.argument)
            )
        self.aliases[position] = number
        if self.interpret:
            self.padded[self.inputs[position].buffer] = self.padded.setdefault(output.buffer, _in_whole_blocks(output))

    def emitter(self, operands: Sequence[Buffer], refs: Sequence[Any], ids: Sequence[Array]) -> Kernel:
        kernel = Kernel(self.program, self.chip, self.scalars, dict(zip(operands, refs)), bool(self.interpret))
        kernel.env.update(zip((axis.id for axis in self.program.axes), ids))
        return kernel

    def spec(self, operand: Operand) -> Any:
        if operand.buffer.space is Space.GLOBAL:
            return pl.BlockSpec(memory_space=pl.ANY)
        indices, rank = [dim.index for dim in operand.block], len(self.program.axes)

        def index_map(*args: Any) -> tuple[Array, ...]:
            kernel = self.emitter([table.buffer for table in self.tables], args[rank:], args[:rank])
            kernel.run(computing(self.program, indices))
            return tuple(map(kernel.index, indices))

        squeezes = operand.buffer not in self.unsqueezed
        block = tuple(None if dim.squeezed and squeezes else dim.size for dim in operand.block)
        space = _SPACES[operand.buffer.space]
        return pl.BlockSpec(block, index_map, memory_space=space, pipeline_mode=operand.pipeline_mode)

    def body(self) -> Callable[..., None]:
        program = self.program
        buffers = [*(operand.buffer for operand in (*self.tables, *self.inputs, *self.outputs)), *program.scratch]
        ops = prune(replace(program, operands=tuple(replace(o, block=()) for o in program.operands))).body

        def squeezed(buffer: Buffer, ref: Any) -> Any:
            operand = self.unsqueezed.get(buffer)
            return ref.at[tuple(0 if dim.squeezed else slice(None) for dim in operand.block)] if operand else ref

        def kernel(*given: Any) -> None:
            refs = list(map(squeezed, buffers, given))
            self.emitter(buffers, refs, [pl.program_id(number) for number in range(len(program.axes))]).run(ops)

        return kernel

    def compiler_params(self, vmem_limit_bytes: int | None) -> Any:
        given = self.program.options.get("compiler_params")
        params = given if isinstance(given, pltpu.CompilerParams) else pltpu.CompilerParams()
        semantics: list[Any] = []
        for axis in self.program.axes:  # the interpreter can shuffle only axes of known size
            parallel = axis.parallel and "arbitrary" not in semantics and not (self.interpret and axis.size is None)
            semantics.append("parallel" if parallel else "arbitrary")
        limit = params.vmem_limit_bytes or vmem_limit_bytes
        fusion = params.allow_input_fusion  # it has an entry for each input, and ours may not be the user's
        if fusion is not None and len(fusion) != len(self.tables) + len(self.inputs):
            fusion = None
        return replace(params, dimension_semantics=tuple(semantics), vmem_limit_bytes=limit, allow_input_fusion=fusion)

    def __call__(self, arguments: Sequence[Array], vmem_limit_bytes: int | None) -> list[Array]:
        program = self.program
        given = lambda o: lax.reshape(cast(jnp.asarray(arguments[o.argument]), o.buffer.dtype), o.shape)
        tables, arrays = list(map(given, self.tables)), list(map(given, self.inputs))
        for position, (x, operand) in enumerate(zip(arrays, self.inputs)):
            if shape := self.padded.get(operand.buffer):
                hostile = np.asarray(np.nan if is_float(x.dtype) else jnp.iinfo(x.dtype).max).astype(x.dtype)
                arrays[position] = lax.pad(x, hostile, [(0, new - old, 0) for old, new in zip(x.shape, shape)])
        grid = tuple(
            cast(lax.reshape(arguments[axis.size_argument], ()), np.int32) if axis.size is None else axis.size  # type: ignore[index]
            for axis in program.axes
        )
        with jax.enable_x64(False):  # else the literals of an index map are int64
            grid_spec = pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(tables),
                grid=grid,
                in_specs=list(map(self.spec, self.inputs)),
                out_specs=list(map(self.spec, self.outputs)),
                scratch_shapes=list(map(_scratch_shape, program.scratch)),
            )
            results = pl.pallas_call(
                self.body(),
                [jax.ShapeDtypeStruct(self.padded.get(o.buffer, o.shape), o.buffer.dtype) for o in self.outputs],
                grid_spec=grid_spec,
                input_output_aliases={len(tables) + position: number for position, number in self.aliases.items()},
                interpret=self.interpret,
                name=program.name,
                compiler_params=self.compiler_params(vmem_limit_bytes),
                **{
                    key: value
                    for key, value in program.options.items()
                    if key in ("cost_estimate", "metadata", "debug")
                },
            )(*tables, *arrays)
        return [
            x if x.shape == o.shape else lax.slice(x, [0] * x.ndim, o.shape) for x, o in zip(results, program.outputs)
        ]
