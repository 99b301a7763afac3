"""Turns a traced position into a block of the Program, and into the edge that the body sees."""

import math
from dataclasses import replace
from itertools import product

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.linear import Linear
from safepallas.ir.builder import Builder
from safepallas.ir.program import Atom, BlockDim, Buffer, Const, Operand, View
from safepallas.ir.prune import needed
from safepallas.refs import Edge
from safepallas.typed.placement import Position


def _unwrapped(b: Builder, x: Atom) -> Linear:
    """A linear form that does not wrap round, so that a huge table entry times a block's size stays outside."""
    if isinstance(x, Const):
        return Linear.of(int(x.value))
    if (op := b.definitions.get(x)) and op.name in ("add", "sub", "mul"):
        one, other = (_unwrapped(b, y) for y in op.inputs)
        if op.name != "mul":
            return one + other if op.name == "add" else one - other
        if not (one.terms and other.terms):
            return one * other.constant if one.terms else other * one.constant
    return Linear.of(x)


def block_at(lanes: Lanes, position: Position, start: Atom) -> BlockDim:
    """The block. With no steps to run, any that exists will do."""
    b, block = lanes.b, _block(lanes, position, start)
    first = -((block.offset + block.size - 1) // block.unit)
    last = max(first, (position.length - 1 - block.offset) // block.unit)
    least, most = lanes.scalars.range(block.index)
    if position.live is None or first <= least <= most <= last:
        return block
    return replace(block, index=b.select(position.live, block.index, b.clamp(block.index, first, last)))


def _block(lanes: Lanes, position: Position, start: Atom) -> BlockDim:
    if position.kind != "window":
        size = position.size if position.kind == "block" else 1
        return BlockDim(size, start, size or 1, squeezed=position.kind == "element", axis=position.axis)
    b, size = lanes.b, position.size
    form = _unwrapped(b, start)
    if lanes.scalars.divisor(start) % size == 0 and any(factor % size for factor in form.terms.values()):
        return BlockDim(size, b.apply("div", start, size), size, axis=position.axis)
    unit, offset = math.gcd(*form.terms.values()) or size, form.constant
    unit, offset = (size, 0) if unit % size == 0 and offset % size == 0 else (unit, offset)
    index = Linear({term: factor // unit for term, factor in form.terms.items()}, (form.constant - offset) // unit)
    return BlockDim(size, lanes.integer(index), unit, offset, axis=position.axis)


def settle(b: Builder, position: Position) -> list[Atom]:
    """Returns whether each entry of a list is real, as the table entries behind it are. Moves the others to 0."""
    flags = []
    for start in position.starts:
        behind = {var for op in needed(b.ops, lambda op: False, [start]) for var in op.outputs}
        flags.append(b.all_of(*(real for entry, real in position.reads if entry in behind)))
    position.starts = [b.select(flag, start, 0) for flag, start in zip(flags, position.starts)]
    return flags


def gather(b: Builder, buffer: Buffer, positions: list[Position], parts: list[Operand]) -> None:
    kept = [position for position in positions if position.kind != "element"]
    flags = product(*(position.starts for position in kept if position.kind == "list"))
    values = [b.load(View.of(part.buffer), b.all_of(*present)) for part, present in zip(parts, flags)]
    for dim, position in reversed(list(enumerate(kept))):
        if position.kind == "list":
            values = [b.concatenate(values[i : i + position.size], dim) for i in range(0, len(values), position.size)]
    b.store(b.alloc(buffer), values[0])


def edge_of(position: Position) -> Edge:
    if position.kind == "window":
        return -position.starts[0], position.length - position.starts[0]
    if position.kind == "list":
        return position.starts
    if position.length == position.size or (position.length and position.length % position.size == 0):
        return None
    return 0, position.length - (position.starts[0] * position.size if position.length > position.size else 0)
