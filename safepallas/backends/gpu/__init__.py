"""The Mosaic GPU back end, for Hopper. `docs/gpu.md` describes its passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from safepallas import _jax
from safepallas.backends import record_length
from safepallas.backends.gpu.plan import Budget, best_plan, require_fit
from safepallas.errors import Line, TargetError
from safepallas.ir.program import Program

__all__ = ["Budget", "budget", "require_supported_jax", "run"]


def require_supported_jax(line: Line | None) -> None:
    if not _jax.HAS_MOSAIC_GPU:
        remedy = 'Upgrade with `pip install -U "safepallas[gpu]"`, on Python 3.12 or later.'
        raise TargetError(f"the GPU target needs jax 0.11.2 or later, and this is {jax.__version__}.", line, remedy)


def budget(program: Program) -> Budget:
    """The shared memory that one program takes, even if that is too much. It needs no particular version of JAX."""
    return best_plan(program).budget


def run(program: Program, arguments: Sequence[Any], *, interpret: bool) -> tuple[list[Any], Any]:
    require_supported_jax(program.source.line)
    from safepallas.backends.gpu import emit  # it imports Mosaic GPU

    plan = best_plan(program)
    require_fit(plan)
    results = emit.launch(plan, [jnp.asarray(x) for x in arguments], interpret)
    records = results[-1] if record_length(program) else None  # one for each program
    return results[: len(program.outputs)], None if records is None else records[jnp.argmin(records[:, 0])]
