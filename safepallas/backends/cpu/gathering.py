"""Makes one gather of blocks that are fetched apart from one array and then joined, as a window's list is."""

from dataclasses import replace

from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import ZERO, Atom, BlockDim, Op, Operand, Program, Span, View, walk
from safepallas.ir.prune import prune


class _Gather(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.added: list[Operand] = []

    def _fetched(self, x: Atom, dim: int) -> tuple[Operand, BlockDim] | None:
        """If `x` is a whole input block of size 1 along `dim`: its operand made whole there, and where it lay."""
        op = self.program.definitions.get(x)  # type: ignore[arg-type]
        if not (op and op.name == "load" and op.view.is_whole and op.view.buffer in self.b.constant_buffers):
            return None
        operand = self.program.operand_of[op.view.buffer]
        block, kept = list(operand.block), operand.kept_dims[dim]
        old, block[kept] = block[kept], BlockDim(operand.shape[kept], unit=operand.shape[kept])
        return (replace(operand, block=tuple(block)), old) if old.size == 1 and old.aligned else None

    def on_concatenate(self, op: Op, *parts: Atom) -> Atom | list[Atom]:
        b, dim = self.b, op.params["axis"]
        found = [fetched for x in op.inputs if (fetched := self._fetched(x, dim))]
        if len(found) != len(parts) or len({(operand.argument, operand.block) for operand, _ in found}) != 1:
            return self.copy(op, parts)
        whole = found[0][0]
        buffer = replace(whole.buffer, shape=tuple(block.size for block in whole.block if not block.squeezed))
        self.added.append(replace(whole, buffer=buffer))
        indices = b.concatenate([b.reshape(self.read(block.index), (1,)) for _, block in found], 0)
        spans = (Span(indices, None) if d == dim else Span(ZERO, size) for d, size in enumerate(buffer.shape))
        rows = b.load(View(buffer, tuple(spans)))
        return b.transpose(rows, [*range(1, dim + 1), 0, *range(dim + 1, len(buffer.shape))])


def with_gathers(program: Program) -> Program:
    rewriter = _Gather(program)
    rewriter.run(program.body)
    if not rewriter.added:
        return program
    program = prune(rewriter.result(operands=(*program.operands, *rewriter.added)))
    used = {view.buffer for op in walk((*program.body, *program.epilogue)) for view in op.views}
    return prune(
        replace(program, operands=tuple(o for o in program.operands if o.result is not None or o.buffer in used))
    )
