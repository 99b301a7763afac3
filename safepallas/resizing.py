"""Rebuilds a program with another block size along a thread. The body is not traced again, so it keeps its meaning."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from safepallas.analysis.linear import Linear
from safepallas.analysis.threads import Thread, input_key
from safepallas.ir.dims import signature
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import Atom, Axis, BlockDim, Buffer, Const, Op, Program, Shape, Var, View, walk
from safepallas.ir.prune import prune


class Resize(Rewriter):
    def __init__(self, program: Program, thread: Thread, block: int, index: Atom, axes: Sequence[Axis]) -> None:
        """Each operand along the thread gets blocks of size `block`, placed by `index`, in a grid of `axes`."""
        super().__init__(program)
        self.thread, self.block, self.index, self.axes = thread, block, index, axes
        buffers = {view.buffer for op in walk(program.body) for view in op.views} | program.operand_of.keys()
        self.buffers = {b: replace(b, shape=self._shape(b, b.shape)) for b in buffers if b in thread.dims}

    def _shape(self, thing: Hashable, shape: Shape) -> Shape:
        along, growth = self.thread.dims.get(thing), self.block - self.thread.block
        return tuple(size + growth if dim == along else size for dim, size in enumerate(shape))

    def view(self, view: View) -> View:
        view = super().view(view)
        sizes = self._shape(view.buffer, tuple(span.size or 0 for span in view.spans))
        spans = (span._replace(size=span.size and size) for span, size in zip(view.spans, sizes))
        return View(self.buffers.get(view.buffer, view.buffer), tuple(spans))

    def resized(self, op: Op, inputs: Sequence[Atom], views: Sequence[View] | None = None) -> list[Atom]:
        inputs = tuple(
            Const(x.value, self._shape(input_key(op, number), op.inputs[number].shape)) if isinstance(x, Const) else x
            for number, x in enumerate(inputs)
        )
        new = replace(op, outputs=tuple(Var(self._shape(var, var.shape), var.dtype) for var in op.outputs))
        if op.name == "gather":
            new = replace(new, params={**op.params, "slice_sizes": self._slice_sizes(op)})
        return self.copy(new, inputs, views)

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        return self.resized(op, inputs)

    def _slice_sizes(self, op: Op) -> Shape:
        sizes, dim = op.params["slice_sizes"], self.thread.dims.get(input_key(op, 0))
        in_window = dim is not None and signature(op).dim_map(0)[dim] in op.params["dimension_numbers"].offset_dims
        return self._shape(input_key(op, 0), sizes) if in_window else sizes

    def rewrite(self) -> Program:
        self.run(self.program.body)
        operands = []
        for operand in self.program.operands:
            buffer: Buffer = self.buffers.get(operand.buffer, operand.buffer)
            block = list(operand.block)
            if operand.buffer in self.buffers:
                dim = operand.kept_dims[along := self.thread.dims[operand.buffer]]
                first = self.thread.scalars.linear(block[dim].index) or Linear()
                offset = block[dim].offset + first.constant * block[dim].unit
                block[dim] = BlockDim(buffer.shape[along], self.index, self.block, offset, axis=block[dim].axis)
            operands.append(replace(operand, buffer=buffer, block=tuple(block)))
        scratch = tuple(self.buffers.get(buffer, buffer) for buffer in self.program.scratch)
        return prune(self.result(operands=operands, scratch=scratch, axes=tuple(self.axes)))
