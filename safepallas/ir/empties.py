"""Removes values with no lanes, such as `x[:0]`, for which no accelerator has a type."""

from safepallas.ir.interpreter import Rewriter
from safepallas.ir.numerics import identity
from safepallas.ir.program import Atom, Op, Program, const, walk


def _is_empty(op: Op) -> bool:
    return any(0 in x.shape for x in (*op.inputs, *op.outputs, *op.views))


class _Empties(Rewriter):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if not _is_empty(op) or len(op.views) > 1 or op.params.get("copy"):
            return self.copy(op, inputs)
        if all(0 in var.shape for var in op.outputs) or op.name == "dot":
            return [const(0, var.dtype, var.shape) for var in op.outputs]
        if op.name == "reduce":
            return self.b.broadcast(identity(op.params["kind"], op.output.dtype), op.output.shape)
        if op.name == "concatenate":
            return self.b.concatenate(inputs, op.params["axis"])
        if op.name == "pad":
            return self.b.broadcast(inputs[1], op.output.shape)
        return inputs[0] if op.name.startswith("scatter") else self.copy(op, inputs)


def without_empties(program: Program) -> Program:
    if not any(map(_is_empty, walk(program.body))):
        return program
    (rewriter := _Empties(program)).run(program.body)
    return rewriter.result(scratch=tuple(buffer for buffer in program.scratch if 0 not in buffer.shape))
