"""Runs the passes, spending as much shared memory on speed as the kernel leaves free."""

from __future__ import annotations

import math
from typing import NamedTuple

from safepallas.backends.gpu.expand import expand
from safepallas.backends.gpu.machine import SHARED_ALIGNMENT, SHARED_BYTES, round_up
from safepallas.backends.gpu.placement import Placement
from safepallas.backends.gpu.schedule import Choices, schedule
from safepallas.backends.gpu.sharing import share
from safepallas.backends.gpu.statements import Lowering
from safepallas.errors import TargetError
from safepallas.ir.builder import PURE
from safepallas.ir.program import Buffer, Op, Program, Space, walk
from safepallas.ir.prune import keep, needed

_CHOICES = (
    Choices(prefetch_bytes=208 * 1024, cache=True, accumulate=True),
    Choices(prefetch_bytes=96 * 1024, cache=True, accumulate=True),
    Choices(prefetch_bytes=0, cache=True, accumulate=True),
    Choices(prefetch_bytes=0, cache=False, accumulate=True),
    Choices(prefetch_bytes=0, cache=False, accumulate=False),
)
_BARRIER_BYTES = 8
_REMOVABLE = PURE | {"numbers", "thread", "shuffle", "fetch", "load"}


class Budget(NamedTuple):
    """The shared memory of one program."""

    refs: tuple[tuple[str, int], ...]
    """The name and bytes of each allocation, largest first."""
    limit: int = SHARED_BYTES

    @property
    def total(self) -> int:
        return sum(size for _, size in self.refs)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size:,}" for name, size in self.refs)
        return f"{self.total:,} of {self.limit:,} bytes of shared memory" + (f": {parts}" if parts else "")


def _bytes(buffer: Buffer) -> int:
    return round_up(math.prod(buffer.shape) * buffer.dtype.itemsize, SHARED_ALIGNMENT)


class Plan(NamedTuple):
    scheduled: Program
    arrays: tuple[Buffer, ...]
    """The memory of each of its operands."""
    body: tuple[Op, ...]

    @property
    def shared(self) -> list[Buffer]:
        buffers = (view.buffer for op in walk(self.body) for view in op.views)
        return list(dict.fromkeys(buffer for buffer in buffers if buffer.space is Space.BLOCK))

    @property
    def slots(self) -> dict[Buffer, int]:
        """How many blocks each prefetched buffer holds."""
        return {op.view.buffer: op.params["slots"] for op in walk(self.body) if op.name == "prefetch"}

    @property
    def budget(self) -> Budget:
        names = {buffer.name for buffer in self.scheduled.mutable} | {o.buffer.name for o in self.scheduled.operands}
        label = lambda buffer: f"`{buffer.name}`" if buffer.name in names and " " not in buffer.name else buffer.name
        refs = [(label(buffer), _bytes(buffer)) for buffer in self.shared]
        refs += [("barriers", _BARRIER_BYTES * sum(self.slots.values()))] if self.slots else []
        return Budget(tuple(sorted(refs, key=lambda ref: -ref[1])))


def _lower(program: Program, choices: Choices) -> Plan:
    lowering = Lowering(Placement(schedule(program, choices), choices.cache))
    lowering.run(lowering.program.body)
    body = keep(lowering.b.ops, needed(lowering.b.ops, lambda op: op.name not in _REMOVABLE))
    arrays = tuple(lowering.storage[operand.buffer].memory for operand in lowering.program.operands)
    return Plan(lowering.program, arrays, share(body))


def best_plan(program: Program) -> Plan:
    """The fastest plan that fits, or else the smallest."""
    expanded = expand(program)
    for choices in _CHOICES:
        plan = _lower(expanded, choices)
        if plan.budget.total <= SHARED_BYTES:
            break
    return plan


def require_fit(plan: Plan) -> None:
    budget = plan.budget
    if budget.total > budget.limit:
        largest = max(plan.shared, key=_bytes)
        factor = 1 << (math.ceil(budget.total / budget.limit) - 1).bit_length()
        raise TargetError(
            f"`{plan.scheduled.name}` needs more shared memory than an H100 has.",
            largest.source.line or plan.scheduled.source.line,
            f"A program takes {budget}.",
            f"Make the blocks and scratch {factor} times smaller, for example with `kernel.replace(block=...)`.",
        )
