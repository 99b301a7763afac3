"""Gives every buffer a dtype, rank and kind of access that its memory allows, and a place among the scratch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from safepallas.backends.supplied.indexing import Lane, collect, each_lane, reader
from safepallas.backends.supplied.moves import wide
from safepallas.backends.tpu.chips import LANES
from safepallas.backends.tpu.rewriting import Pass, copied, is_copy, with_buffers
from safepallas.ir.numerics import COMBINERS
from safepallas.ir.program import BOOL, Atom, BlockDim, Buffer, Op, Operand, Program, Shape, Space, Span, View, walk

_HELD_VREGS = 16
"""Up to this size a register that is accessed in part costs less as a value than as memory."""


def _vregs(shape: Shape) -> int:
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading) * -(-rows // 8) * -(-columns // LANES)


def held_buffers(program: Program) -> set[Buffer]:
    """The registers that are values in the emitted kernel."""
    views = [view for op in walk(program.body) for view in op.views if view.buffer.space is Space.REGISTER]
    in_memory = {view.buffer for view in views if not view.is_whole and _vregs(view.buffer.shape) > _HELD_VREGS}
    return {view.buffer for view in views} - in_memory - copied(program.body) - set(program.scratch)


class _Storage(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        held, by_dma = held_buffers(program), copied(program.body)
        used = (view.buffer for op in walk(program.body) for view in op.views)
        for buffer in {*used, *program.operand_of, *program.scratch} - held:
            if buffer.space is not Space.SEMAPHORE:
                space = Space.BLOCK if buffer.space is Space.REGISTER else buffer.space
                widens = buffer.dtype == BOOL or (space is Space.SCALAR and buffer not in by_dma)
                shape = buffer.shape or ((1,) if space is Space.SCALAR else (1, 1))
                dtype = wide(buffer.dtype) if widens else buffer.dtype
                self.renamed[buffer] = replace(buffer, shape=shape, dtype=dtype, space=space)
        for buffer in held:  # a loop or branch cannot carry a mask
            if buffer.dtype == BOOL and buffer.shape:
                self.renamed[buffer] = replace(buffer, dtype=wide(BOOL))

    def lane_of(self, view: View, lane: Lane) -> View:
        b, spans = self.b, []
        for span, size, dim in zip(view.spans, view.buffer.shape, view.lane_dims):
            index = span.start if dim is None else b.add(span.start, b.mul(lane[dim], span.stride))
            spans.append(Span(b.clamp(index, 0, size - 1) if span.spills else index, None))
        return View(view.buffer, tuple(spans))

    def read_view(self, view: View) -> Atom:
        if view.buffer.space is not Space.SCALAR:
            return self.b.load(view)
        load = lambda lane: self.b.load(self.lane_of(view, lane))
        return collect(self.b, view.shape, (), view.buffer.dtype, load) if view.shape else load(())

    def write_view(self, view: View, value: Atom, mask: Atom) -> None:
        b, value = self.b, self.b.convert(value, view.buffer.dtype)
        if view.buffer.space is not Space.SCALAR:
            return b.store(view, value, mask)
        values, masks = (reader(b, x) if x.shape else lambda _, x=x: x for x in (value, mask))
        store = lambda lane: b.when(masks(lane), lambda: b.store(self.lane_of(view, lane), values(lane)))
        return each_lane(b, view.shape, store)

    def on_load(self, op: Op, mask: Atom) -> Atom:
        view = self.view(op.view)
        if is_copy(op) or view.buffer.space is Space.SEMAPHORE:
            return self.b.load(view, **op.params)
        return self.b.convert(self.read_view(view), op.output.dtype)

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        if is_copy(op):
            self.copy(op, [mask, value])
        else:
            self.write_view(self.view(op.view), value, mask)

    def on_atomic(self, op: Op, mask: Atom, value: Atom) -> None:
        """A core runs one program at a time, and no two cores share a buffer that is written."""
        view, kind = self.view(op.view), op.params["kind"]
        old = self.b.convert(self.read_view(view), value.dtype)
        self.write_view(view, self.b.apply(COMBINERS[kind], old, value), mask)

    def operand(self, operand: Operand) -> Operand:
        units = len(operand.buffer.shape) - len(operand.kept_dims)
        return replace(operand, shape=(*operand.shape, *[1] * units), block=(*operand.block, *[BlockDim(1)] * units))

    def rewrite(self) -> Program:
        self.run(self.program.body)
        operands = map(self.operand, with_buffers(self.program.operands, self.renamed))
        return self.result(operands=operands, scratch=tuple(self.renamed.get(x, x) for x in self.program.scratch))


def choose_storage(program: Program) -> Program:
    """Bools become int32, as does all that is narrow in scalar memory, which is reached a lane at a time."""
    return _Storage(program).rewrite()


class _Pool(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.held, self.scratch = held_buffers(program), list(program.scratch)
        self.free: dict[Any, list[Buffer]] = defaultdict(list)
        copies = (op for op in walk(program.body) if is_copy(op) and not op.params.get("blocking"))
        self.in_flight = {view.buffer for op in copies for view in op.views}

    @staticmethod
    def kind(buffer: Buffer) -> Any:
        return buffer.shape, buffer.dtype, buffer.space, buffer.allocation

    def on_alloc(self, op: Op) -> None:
        buffer = op.view.buffer
        if buffer in self.held:
            self.copy(op, [])
        elif free := self.free[self.kind(buffer)]:
            self.renamed[buffer] = free.pop()
        else:
            self.renamed[buffer] = replace(buffer, space=Space.BLOCK) if buffer.space is Space.REGISTER else buffer
            self.scratch.append(self.renamed[buffer])

    def run(self, ops: Iterable[Op]) -> None:
        ops = list(ops)
        dying = self.last_uses(ops)
        for op in ops:
            self.step(op)
            for buffer in dying[op]:
                self.free[self.kind(buffer)].append(self.renamed[buffer])

    def last_uses(self, ops: Sequence[Op]) -> dict[Op, list[Buffer]]:
        local = [op.view.buffer for op in ops if op.name == "alloc" and op.view.buffer not in self.held]
        last = {view.buffer: op for op in ops for inner in walk([op]) for view in inner.views} if local else {}
        dying = defaultdict(list)
        for buffer in local:  # the wait for a copy need not name its buffers
            dying[ops[-1] if buffer in self.in_flight else last[buffer]].append(buffer)
        return dying


def allocate(program: Program) -> Program:
    """Moves what `alloc` introduces into the scratch, where like buffers that are never alive together share."""
    pool = _Pool(program)
    pool.run(program.body)
    return pool.result(scratch=tuple(pool.scratch))
