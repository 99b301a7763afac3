"""What the passes of this back end share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jax.experimental.pallas import tpu as pltpu

from safepallas.analysis.scalars import Scalars
from safepallas.ir.builder import Builder
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import (
    BOOL,
    INT,
    ZERO,
    Atom,
    Buffer,
    Const,
    Op,
    Operand,
    Program,
    Space,
    Span,
    View,
    const,
    is_const,
    walk,
)


class Pass(Rewriter):
    """A rewriter that can put one buffer in the place of another, and knows the ranges of the values it has built."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.renamed: dict[Buffer, Buffer] = {}
        self.scalars = Scalars(self.b.definitions, program.axes)

    def view(self, view: View) -> View:
        """A buffer of higher rank than the one that it replaces has unit dimensions in front."""
        buffer = self.renamed.get(view.buffer, view.buffer)
        units = [Span(ZERO, None)] * (len(buffer.shape) - len(view.buffer.shape))
        return View(buffer, (*units, *super().view(view).spans))

    def on_while(self, op: Op) -> None:
        super().on_while(replace(op, views=(self.view(op.view),)))

    def uniform(self, mask: Atom) -> Atom | None:
        """The scalar that every lane of the mask equals, if one is known."""
        if isinstance(mask, Const):
            return Const(mask.value)
        op = self.b.definitions.get(mask)
        return mask if not mask.shape else self.uniform(op.inputs[0]) if op and op.name == "broadcast" else None


def extent(span: Span) -> int:
    """The distance from a span's first position to just past its last."""
    return ((span.size or 1) - 1) * span.stride + 1


def may_spill(scalars: Scalars, span: Span, size: int) -> bool:
    low, high = scalars.range(span.start)
    return span.spills and (low < 0 or high + extent(span) > size)


def within(b: Builder, view: View) -> Atom:
    """Which lanes of the view lie inside its buffer."""
    masks = []
    for span, size, dim in zip(view.spans, view.buffer.shape, view.lane_dims):
        if span.spills:
            position = span.start if dim is None else b.add(b.mul(b.iota(view.shape, dim), span.stride), span.start)
            masks += [b.less(-1, position), b.less(position, size)]
    return b.all_of(*masks)


def is_copy(op: Op) -> bool:
    """Whether the op is either half of a copy."""
    return bool(op.params.get("copy"))


def blocking_copy(b: Builder, source: View, destination: View) -> None:
    """A copy that is waited for at once."""
    semaphore = b.alloc(Buffer("a semaphore", (), INT, Space.SEMAPHORE, b.source, pltpu.SemaphoreType.DMA))
    inputs = const(True, BOOL, source.shape), b.load(source, copy=True, blocking=True)
    b.effect("store", inputs, [destination, semaphore], copy=True, blocking=True)


def copied(ops: Iterable[Op]) -> set[Buffer]:
    """The buffers that copies read or write, or that say how much to wait for."""
    return {view.buffer for op in walk(ops) if is_copy(op) or op.name == "wait" for view in op.views}


def is_whole(operand: Operand) -> bool:
    return all(dim.size == size and is_const(dim.index, 0) for dim, size in zip(operand.block, operand.shape))


def with_buffers(operands: Sequence[Operand], renamed: dict[Buffer, Buffer]) -> list[Operand]:
    return [replace(operand, buffer=renamed.get(operand.buffer, operand.buffer)) for operand in operands]
