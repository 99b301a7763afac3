"""The Mosaic GPU back end, for Hopper. `docs/gpu.md` describes its passes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from safepallas.backends import record_length
from safepallas.backends.gpu.plan import Budget, best_plan, require_fit
from safepallas.ir.program import Program
lazy from safepallas.backends.gpu import emit  # Mosaic GPU takes long to import

__all__ = ["Budget", "budget", "run"]


def budget(program: Program) -> Budget:
    """The shared memory that one program takes, even if that is too much."""
    return best_plan(program).budget


def run(program: Program, arguments: Sequence[Any], *, interpret: bool) -> tuple[list[Any], Any]:
    plan = best_plan(program)
    require_fit(plan)
    results = emit.launch(plan, [jnp.asarray(x) for x in arguments], interpret)
    records = results[-1] if record_length(program) else None  # one for each program
    return results[: len(program.outputs)], None if records is None else records[jnp.argmin(records[:, 0])]
