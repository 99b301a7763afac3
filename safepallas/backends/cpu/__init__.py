"""The checked CPU runtime: one XLA program, made fast by widening blocks wherever that provably changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safepallas.backends.cpu.runtime import Runtime
from safepallas.backends.cpu.widening import widen
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.program import ZERO, Program


def _without_constant_ids(program: Program) -> Program:
    """A window whose start is known while tracing needs no branch for its edge."""
    rewriter = Rewriter(program)
    rewriter.env |= {axis.id: ZERO for axis in program.axes if axis.size == 1}
    return rewriter.rewrite()


def run(program: Program, arguments: Sequence[Any], *, plain: bool = False) -> tuple[list[Any], Any]:
    """With `plain`, every program of the grid runs in turn on its own blocks: the oracle for the fast strategies."""
    return Runtime(program if plain else _without_constant_ids(widen(program)), plain).launch(arguments)
