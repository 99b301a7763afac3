"""Gives each use of a position or a broadcast scalar its own copy, so that no value runs along two axes by accident."""

from dataclasses import replace

from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import Atom, Op, Program, Var

_MOST_COPIED = 48


class _Unshare(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.cheap: dict[Atom, tuple[Op, int]] = {}
        """The arrays made from scalars and positions alone: the op that makes each, and how many ops lie behind it."""

    def read(self, atom: Atom) -> Atom:
        if atom not in self.cheap:
            return super().read(atom)
        op, fresh = self.cheap[atom][0], Var(atom.shape, atom.dtype)
        self.b.ops.append(replace(op, inputs=tuple(map(self.read, op.inputs)), outputs=(fresh,)))
        return fresh

    def step(self, op: Op) -> None:
        if len(op.outputs) == 1 and op.output.shape and (op.name in ELEMENTWISE or op.name in ("iota", "broadcast")):
            arrays = [x for x in op.inputs if isinstance(x, Var) and x.shape]
            if (
                all(x in self.cheap for x in arrays)
                and (cost := 1 + sum(self.cheap[x][1] for x in arrays)) <= _MOST_COPIED
            ):
                self.cheap[op.output] = op, cost
                return
        super().step(op)


def unshare(program: Program) -> Program:
    """The builder merges equal ops, such as the edge limits of a square block's rows and of its columns."""
    return _Unshare(program).rewrite()
