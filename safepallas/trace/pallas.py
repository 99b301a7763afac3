"""Builds a Program from a traced `pallas_call`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.experimental import pallas as pl

from safepallas import _jax
from safepallas.errors import ShapeError
from safepallas.ir.program import INT, Atom, Axis, BlockDim, Buffer, Operand, Program, Space, Var, View
from safepallas.ir.source import Source
from safepallas.trace.importer import Importer
from safepallas.trace.memory import Unsupported, buffer_for


def _block_dim(im: Importer, kind: Any, index: Any) -> BlockDim:
    if isinstance(kind, pl.BoundedSlice) and isinstance(index.size, int):
        kind, index = pl.Element(index.size), index.start
    if not isinstance(kind, pl.Blocked | pl.Element | pl.Squeezed):
        raise Unsupported(f"a block dimension that is {kind}")
    index = im.index(index)
    if isinstance(kind, pl.Element):
        return BlockDim(int(kind.block_size), index, 1, -kind.padding[0])
    size = int(getattr(kind, "block_size", 1))
    return BlockDim(size, index, size or 1, squeezed=isinstance(kind, pl.Squeezed))


def _as_words(buffer: Buffer) -> Buffer:
    """A key is passed as its words, along a last dimension that the body does not see."""
    if not _jax.is_key(buffer.dtype):
        return buffer
    words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(buffer.shape, buffer.dtype))
    return replace(buffer, shape=words.shape, dtype=words.dtype)


def _axes(im: Importer, eqn: Any, source: Source) -> list[Operand]:
    """Adds the grid's axes to the importer. Returns a table for each traced size."""
    mapping = eqn.params["grid_mapping"]
    tables: list[Operand] = []
    semantics = getattr(eqn.params["compiler_params"], "dimension_semantics", None) or ["arbitrary"] * len(mapping.grid)
    if len(semantics) != len(mapping.grid):
        raise ShapeError(
            f"`dimension_semantics` has {len(semantics)} entries, and the grid {len(mapping.grid)} axes.",
            source.line,
            "Give one for each axis.",
        )
    for number, (size, kind) in enumerate(zip(mapping.grid, semantics)):
        name, kind = (
            str(mapping.grid_names[number]) if mapping.grid_names else f"axis{number}",
            getattr(kind, "value", kind),
        )
        if kind not in ("parallel", "arbitrary", None):
            raise Unsupported("several cores")
        axis = Axis(name, size if isinstance(size, int) else None, Var((), INT), kind == "parallel")
        if axis.size is None:
            table = Operand.whole(
                Buffer("a grid size", (), eqn.invars[len(tables)].aval.dtype, Space.SCALAR), len(tables), table=True
            )
            axis = replace(
                axis, size_argument=len(tables), last=im.b.sub(im.index(im.b.load(View.of(table.buffer))), 1)
            )
            tables.append(table)
        im.axes.append(axis)
    return tables


def import_call(eqn: Any, names: Sequence[str], source: Source, unchecked: frozenset[str]) -> Program:
    """The Program's arguments are the equation's operands. `names` are those of the body's refs."""
    params, im = eqn.params, Importer([], source)
    mapping, body = params["grid_mapping"], params["jaxpr"]
    if params["mesh"] is not None or body.constvars or any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars):
        raise Unsupported("refs from outside the call")
    operands = _axes(im, eqn, source)
    first, tables, inputs = len(operands), mapping.num_index_operands, mapping.num_index_operands + mapping.num_inputs
    buffers = [buffer_for(name, var.aval, source) for name, var in zip(names, body.invars)]
    if any(
        buffer.space is Space.SEMAPHORE or _jax.tpu_key_kind(buffer.dtype)
        for buffer in buffers[: inputs + mapping.num_outputs]
    ):
        raise Unsupported("semaphores or arrays of keys as operands")
    if any(_jax.is_key(buffer.dtype) for buffer in buffers[inputs:]):
        raise Unsupported("keys as outputs or scratch")
    buffers = list(map(_as_words, buffers))
    operands += [Operand.whole(buffer, first + number, table=True) for number, buffer in enumerate(buffers[:tables])]
    starts_as = {inputs + output: number for number, output in params["input_output_aliases"]}
    for number, blocks in enumerate(mapping.block_mappings, tables):
        im.b.source = source
        leaves = im.inline(blocks.index_map_jaxpr, [*(axis.id for axis in im.axes), *buffers[:tables]])
        indices: Sequence[Atom] = jax.tree.unflatten(blocks.index_map_out_tree, leaves)
        block = tuple(_block_dim(im, kind, index) for kind, index in zip(blocks.block_shape, indices))
        argument = number if number < inputs else starts_as.get(number)
        argument, result = None if argument is None else first + argument, number - inputs if number >= inputs else None
        where = Source(_jax.defined_at(blocks.index_map_jaxpr) or source.origin)
        words = buffers[number].shape[len(body.invars[number].aval.shape) :]
        operand = Operand(
            buffers[number],
            (*blocks.array_aval.shape, *words),
            (*block, *(BlockDim(size, unit=size) for size in words)),
            argument,
            result,
            pipeline_mode=blocks.pipeline_mode,
            source=where,
        )
        if result is not None and _jax.may_revisit(blocks.pipeline_mode):
            raise Unsupported("`RevisitMode.ANY`")
        if _jax.tpu_key_kind(blocks.array_aval.dtype):  # the call passes its words
            operand = Operand.whole(operand.buffer, argument, result)
        if operand.buffer.space is Space.GLOBAL and operand.buffer.shape != operand.shape:
            raise Unsupported("blocks of an array in global memory")
        operands.append(operand)
    for output, number in starts_as.items():  # two refs to the same global memory are one buffer
        if buffers[number].space is buffers[output].space is Space.GLOBAL:
            operands = [operand for operand in operands if operand.buffer is not buffers[number]]
            buffers[number] = buffers[output]
    im.inline(body, buffers)
    options = {key: params[key] for key in ("compiler_params", "cost_estimate", "metadata", "debug") if params[key]}
    scratch = tuple(buffers[inputs + mapping.num_outputs :])
    name = params["name"] or body.debug_info.func_name
    program = Program(
        name, tuple(im.axes), tuple(operands), scratch, (), source, typed=False, unchecked=unchecked, options=options
    )
    return im.finish(program, len(eqn.invars))
