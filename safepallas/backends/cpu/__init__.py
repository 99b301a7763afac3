"""The checked CPU runtime: one XLA program, made fast by widening blocks wherever that provably changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safepallas.backends.cpu.runtime import Runtime
from safepallas.backends.cpu.widening import widen
from safepallas.ir.program import Program


def run(program: Program, arguments: Sequence[Any], *, plain: bool = False) -> tuple[list[Any], Any]:
    """With `plain`, every program of the grid runs in turn on its own blocks: the oracle for the fast strategies."""
    return Runtime(program if plain else widen(program), vectorize=not plain).launch(arguments)
