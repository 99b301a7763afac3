"""The checked CPU runtime: one XLA program, made fast by widening blocks wherever that provably changes nothing."""

from collections.abc import Sequence
from typing import Any

from safepallas.backends.cpu.blocking import with_blocks
from safepallas.backends.cpu.gathering import with_gathers
from safepallas.backends.cpu.runtime import Runtime
from safepallas.backends.cpu.simplifying import simplify, without_single_ids
from safepallas.backends.cpu.widening import widen
from safepallas.ir.program import Program


def run(program: Program, arguments: Sequence[Any], *, plain: bool = False) -> tuple[list[Any], Any]:
    """With `plain`, every program of the grid runs in turn on its own blocks: the oracle for the fast strategies."""
    if not plain:
        program = without_single_ids(widen(with_blocks(with_gathers(simplify(program)))))
    return Runtime(program, plain).launch(arguments)
