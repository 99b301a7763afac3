"""Refuses what the chip cannot do, before Mosaic sees the kernel, and counts on-chip memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safepallas.backends.supplied.bits import bits
from safepallas.backends.supplied.moves import power_of_two, round_up
from safepallas.backends.tpu.chips import LANES, Chip, packing
from safepallas.backends.tpu.layout import illegal_dims
from safepallas.backends.tpu.rewriting import is_whole
from safepallas.errors import TargetError
from safepallas.ir.program import Buffer, Operand, Program, Shape, Space

SMALLEST_DEFAULT = 16 * 2**20
"""A kernel gets at least this much VMEM without asking."""
_LISTED = 8


def footprint(shape: Shape, dtype: np.dtype, chip: Chip) -> int:
    """The bytes that an array takes in VMEM, where it is made of whole tiles."""
    if len(shape) < 2:
        return round_up(math.prod(shape), LANES * packing(dtype)) * bits(dtype) // 8
    *leading, rows, columns = shape
    rows = round_up(rows, min(chip.row_tile(dtype), max(packing(dtype), power_of_two(rows))))
    return math.prod(leading) * rows * round_up(columns, LANES) * bits(dtype) // 8


def in_units(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


class Use(NamedTuple):
    """The memory that one ref takes."""

    buffer: Buffer
    copies: int
    """2 for a block that is fetched or written back while the next program runs."""
    bytes: int
    """Of all copies."""

    def __str__(self) -> str:
        shape = f"{self.buffer.dtype}{list(self.buffer.shape)}"
        return f"`{self.buffer.name}`: {in_units(self.bytes)} ({shape}{', double-buffered' * (self.copies > 1)})"


@dataclass(frozen=True)
class Memory:
    name: str
    capacity: int
    uses: tuple[Use, ...]
    """Largest first."""

    @property
    def bytes(self) -> int:
        return sum(use.bytes for use in self.uses)

    def __str__(self) -> str:
        return "\n  ".join((f"{self.name}: {in_units(self.bytes)} of {in_units(self.capacity)}", *map(str, self.uses)))


@dataclass(frozen=True)
class Budget:
    """The on-chip memory of one core that a kernel's refs take. Values that spill from registers come on top."""

    chip: str
    vmem: Memory
    smem: Memory

    @property
    def vmem_limit_bytes(self) -> int | None:
        """What to ask Mosaic for, leaving as much again for spills. None if the default is enough."""
        return min(2 * self.vmem.bytes, self.vmem.capacity) if 2 * self.vmem.bytes > SMALLEST_DEFAULT else None

    def __str__(self) -> str:
        return "\n".join(f"{self.chip} {memory}" for memory in (self.vmem, self.smem) if memory.uses)


def _copies(operand: Operand) -> int:
    count = getattr(operand.pipeline_mode, "buffer_count", 2)
    return 1 if is_whole(operand) or count == 1 else 2


def measure(program: Program, chip: Chip) -> Budget:
    refs = [(o.buffer, tuple(dim.size for dim in o.block), _copies(o)) for o in program.operands]
    refs += [(buffer, buffer.shape, 1) for buffer in program.scratch]

    def memory(name: str, space: Space, capacity: int) -> Memory:
        size = lambda x, shape: (
            footprint(shape, x.dtype, chip) if space is Space.BLOCK else math.prod(shape) * x.dtype.itemsize
        )
        uses = (Use(x, copies, copies * size(x, shape)) for x, shape, copies in refs if x.space is space)
        return Memory(name, capacity, tuple(sorted(uses, key=lambda use: -use.bytes)))

    vmem = memory("VMEM", Space.BLOCK, chip.info.vmem_capacity_bytes)
    return Budget(chip.name, vmem, memory("SMEM", Space.SCALAR, chip.info.smem_capacity_bytes))


def check_budget(program: Program, budget: Budget) -> None:
    asked = getattr(program.options.get("compiler_params"), "vmem_limit_bytes", None)
    shrink = "Use smaller blocks, or tile an axis that is now whole."
    for memory, limit, owner, remedy in (
        (budget.vmem, budget.vmem.capacity, f"a {budget.chip} core has", shrink),
        (budget.vmem, asked, "its vmem_limit_bytes is", "Raise the limit or leave it out, or use smaller blocks."),
        (
            budget.smem,
            budget.smem.capacity,
            f"a {budget.chip} core has",
            "Pass the largest as a blocked input instead.",
        ),
    ):
        if limit is not None and memory.bytes > limit:
            unlisted = len(memory.uses) - _LISTED
            raise TargetError(
                f"`{program.name}` needs {in_units(memory.bytes)} of {memory.name}, and {owner} {in_units(limit)}.",
                memory.uses[0].buffer.source.line or program.source.line,
                *map(str, memory.uses[:_LISTED]),
                f"and {unlisted} smaller" * (unlisted > 0),
                remedy,
            )


def check_blocks(program: Program, chip: Chip) -> None:
    for operand in program.operands:
        if illegal := illegal_dims(operand, chip):
            raise _block_error(program, operand, illegal)


def _block_error(program: Program, operand: Operand, illegal: dict[int, int]) -> TargetError:
    nearest, rules = {}, []
    for dim, step in illegal.items():
        size, length = operand.block[dim].size, operand.shape[dim]
        candidates = [n for n in (round_up(size, step), size // step * step) if 0 < n < length] + [length]
        nearest[dim] = candidates[int(np.argmin([abs(n - size) for n in candidates]))]
        which = "last" if dim == len(operand.shape) - 1 else "second-last"
        rules.append(f"Its {which} size, {size}, must be a multiple of {step} or the array's whole {length}.")
    legal = tuple(nearest.get(dim, operand.block[dim].size) for dim in operand.kept_dims)
    named = {operand.block[dim].axis: size for dim, size in nearest.items()}
    spelled = ", ".join(f'"{axis}": {size}' for axis, size in named.items())
    return TargetError(
        f"a TPU cannot tile `{operand.buffer.name}` in blocks of {operand.buffer.shape}.",
        operand.source.line or program.source.line,
        *rules,
        f"The nearest legal block is {legal}" + (f": put {spelled} in block=." if None not in named else "."),
    )
