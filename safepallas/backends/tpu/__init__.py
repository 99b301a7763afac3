"""The Mosaic TPU back end: one raw `pallas_call`. `docs/tpu.md` describes what it emits.

A chain of passes first rewrites the program until every block, buffer and access is one that Mosaic has.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.backends import NO_FAULT, record_length
from safepallas.backends.supplied.moves import Array, cast
from safepallas.backends.tpu import aliases, copies, dtypes, gathers, layout, limits, record, staging, storage, windows
from safepallas.backends.tpu.call import Call
from safepallas.backends.tpu.chips import Chip
from safepallas.backends.tpu.limits import Budget
from safepallas.ir.program import Program
from safepallas.ir.prune import prune

__all__ = ["Budget", "budget", "run"]


def _legalise(program: Program, chip: Chip, interpret: bool) -> Program:
    """The outputs keep their order. Those that the passes add follow, the fault record first."""
    program = dtypes.check_dtypes(program, interpret)
    program = copies.sort_copies(program)
    program = windows.align_blocks(aliases.unshare_outputs(program), chip)
    program = aliases.unshare_outputs(staging.keep_small_arrays_on_chip(program, chip))
    program = gathers.index_by_scalars(program, chip)
    program = staging.stage_global_accesses(program, chip)
    program = aliases.preload_outputs(program)
    program = record.keep_record(program)
    program = storage.choose_storage(program)
    program = storage.allocate(prune(program))
    program = staging.global_scratch_as_outputs(program)
    return layout.reshape_arrays(program, chip)


def budget(program: Program, chip: str) -> Budget:
    """The on-chip memory that the emitted kernel's refs take, and what the chip has. It need not fit."""
    return limits.measure(_legalise(program, Chip.named(chip), True), Chip.named(chip))


def _first_fault(program: Program, arguments: Sequence[Array], records: Array) -> Array:
    records = lax.reshape(records, (records.size // record_length(program), record_length(program)))
    first = lax.dynamic_index_in_dim(records, jnp.argmin(records[:, 0]), keepdims=False, allow_negative_indices=False)
    for axis in program.axes:
        if axis.size_argument is not None:  # with no programs, nothing has written the records
            empty = lax.reshape(arguments[axis.size_argument], ()) <= 0
            first = lax.max(first, cast(empty, np.int32) * NO_FAULT + cast(~empty, np.int32) * -NO_FAULT)
    return first


def run(program: Program, arguments: Sequence[Array], *, chip: str, interpret: Any) -> tuple[list[Array], Array | None]:
    """`interpret` is False or a `pltpu.InterpretParams`, which takes any block shape and any amount of memory."""
    target = Chip.named(chip)
    legal = _legalise(program, target, bool(interpret))
    memory = limits.measure(legal, target)
    if not interpret:
        limits.check_blocks(legal, target)
        limits.check_budget(legal, memory)
    results = Call(legal, target, interpret)(arguments, memory.vmem_limit_bytes)
    outputs = [cast(lax.reshape(x, o.shape), o.buffer.dtype) for x, o in zip(results, program.outputs)]
    return outputs, _first_fault(program, arguments, results[len(outputs)]) if record_length(program) else None
