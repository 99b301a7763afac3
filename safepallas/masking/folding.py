"""Drops the reads of a shadow that find every lane real in every program, and with them the shadow and its masks."""

from functools import partial

from safepallas.analysis.questions import Asker, consult
from safepallas.ir.program import BOOL, Atom, Op, Program, const, walk
from safepallas.ir.prune import prune


class _Fold(Asker):
    def on_ge(self, op: Op, *inputs: Atom) -> Atom:
        [present] = self.copy(op, inputs)
        if op.params.get("shadow") and not self.ask(op, lambda: self.b.any(self.b.negate(present))).possible:
            return const(True, BOOL, present.shape)
        return present


def _reads_shadow(program: Program) -> bool:
    return any(op.params.get("shadow") for op in walk(program.body))


def fold_shadows(program: Program) -> Program:
    if _reads_shadow(program) and _reads_shadow(program := prune(program)):
        return consult(partial(_Fold, program))[0]
    return program
