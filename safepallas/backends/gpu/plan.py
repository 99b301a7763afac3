"""Runs the passes, spending as much shared memory on speed as the kernel leaves free."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from safepallas.backends.gpu.expand import expand
from safepallas.backends.gpu.lowering import Lowering
from safepallas.backends.gpu.machine import SHARED_ALIGNMENT, SHARED_BYTES
from safepallas.backends.gpu.placement import Placement
from safepallas.backends.gpu.schedule import Choices, schedule
from safepallas.backends.gpu.sharing import share
from safepallas.backends.supplied.moves import round_up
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
_MOST_WORKSPACE = 8 * 2**30
_REMOVABLE = PURE | {"numbers", "thread", "shuffle", "fetch", "load"}


class Budget(NamedTuple):
    """The memory of one program, as names and bytes, largest first."""

    refs: tuple[tuple[str, int], ...]
    """What is in shared memory."""
    workspace: tuple[tuple[str, int], ...] = ()
    """What did not fit, and is in global memory."""
    limit: int = SHARED_BYTES

    @property
    def total(self) -> int:
        return sum(size for _, size in self.refs)

    def __str__(self) -> str:
        listed = lambda refs: ", ".join(f"{name} {size:,}" for name, size in refs)
        text = f"{self.total:,} of {self.limit:,} bytes of shared memory" + f" ({listed(self.refs)})" * bool(self.refs)
        return text + f", and slower global memory for what does not fit ({listed(self.workspace)})" * bool(
            self.workspace
        )


def _bytes(buffer: Buffer) -> int:
    return round_up(math.prod(buffer.shape) * buffer.dtype.itemsize, SHARED_ALIGNMENT)


def _sizes(buffers: Iterable[Buffer], barriers: int = 0) -> tuple[tuple[str, int], ...]:
    sizes = Counter({"barriers": _BARRIER_BYTES * barriers})
    for buffer in buffers:
        sizes[buffer.name] += _bytes(buffer)
    return tuple((+sizes).most_common())


class Plan(NamedTuple):
    scheduled: Program
    arrays: tuple[Buffer, ...]
    """The memory of each of its operands."""
    body: tuple[Op, ...]
    workspace: tuple[Buffer, ...] = ()
    """Buffers that were meant for shared memory. Each program has a row of a global array for them instead."""

    @property
    def shared(self) -> list[Buffer]:
        buffers = dict.fromkeys(view.buffer for op in walk(self.body) for view in op.views)
        return [buffer for buffer in buffers if buffer.space is Space.BLOCK and buffer not in self.workspace]

    @property
    def slots(self) -> dict[Buffer, int]:
        """How many blocks each prefetched buffer holds."""
        return {op.view.buffer: op.params["slots"] for op in walk(self.body) if op.name == "prefetch"}

    @property
    def budget(self) -> Budget:
        return Budget(_sizes(self.shared, sum(self.slots.values())), _sizes(self.workspace))

    @property
    def fits(self) -> bool:
        return self.budget.total < SHARED_BYTES  # Mosaic's kernels also declare one static byte


def _lower(program: Program, choices: Choices) -> Plan:
    lowering = Lowering(Placement(schedule(program, choices), choices.cache))
    lowering.run(lowering.program.body)
    body = keep(lowering.b.ops, needed(lowering.b.ops, lambda op: op.name not in _REMOVABLE))
    arrays = tuple(lowering.storage[operand.buffer].memory for operand in lowering.program.operands)
    return Plan(lowering.program, arrays, share(body))


def _with_workspace(plan: Plan, program: Program) -> Plan:
    """Moves the largest buffers out of shared memory until the rest fit. Scratch stays where the user asked for it."""
    allocated = (op.view.buffer for op in walk(program.body) if op.name == "alloc")
    asked_for = {buffer.name for buffer in (*program.scratch, *allocated) if buffer.space is Space.BLOCK}
    movable = [buffer for buffer in plan.shared if buffer.name not in asked_for and not buffer.allocation]
    spilled = plan
    for buffer in sorted(movable, key=_bytes, reverse=True):
        spilled = spilled if spilled.fits else spilled._replace(workspace=(*spilled.workspace, buffer))
    needed_bytes = plan.scheduled.size * sum(map(_bytes, spilled.workspace))
    return spilled if spilled.fits and needed_bytes <= _MOST_WORKSPACE else plan


@lru_cache(maxsize=64)
def best_plan(program: Program) -> Plan:
    """The fastest plan that fits, or else the smallest."""
    expanded = expand(program)
    for choices in _CHOICES:
        if (plan := _lower(expanded, choices)).fits:
            return plan
    return _with_workspace(plan, program)


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        factor = 1 << (plan.budget.total // SHARED_BYTES).bit_length()
        how = ", for example with `kernel.replace(block=...)`" if plan.scheduled.typed else ""
        raise TargetError(
            f"`{plan.scheduled.name}` needs more shared memory than an H100 has.",
            max(plan.shared, key=_bytes).source.line or plan.scheduled.source.line,
            f"A program takes {plan.budget}.",
            f"Make the blocks and scratch {factor} times smaller{how}.",
        )
