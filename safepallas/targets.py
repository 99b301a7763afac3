"""Names the targets, and runs a Program on one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

from safepallas import _jax
from safepallas.automatic import choose_blocks
from safepallas.backends import cpu
from safepallas.errors import TargetError, listing
from safepallas.ir.program import Program
from safepallas.ir.source import calling_line
from safepallas.plan import Plan, plan
lazy from safepallas.backends import gpu, tpu

NAMES = ("cpu", "tpu", "gpu", "tpu-interpret", "gpu-interpret")
PLATFORMS = {"cpu": "cpu", "tpu": "tpu", "gpu": "cuda"}
"""The platform that each real target is lowered for."""


@dataclass(frozen=True)
class Target:
    name: str
    chip: str | None = None
    """A TPU's device kind. By default that of the abstract mesh, or else of the attached device."""
    interpreter: Any = None
    """The `InterpretParams` for "tpu-interpret"."""
    plain: bool = False
    """Whether the CPU runtime runs each program in turn, with none of its fast strategies."""

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise TargetError(
                f"there is no target {self.name!r}.", calling_line(), f"The targets are {listing(NAMES)}."
            )

    @staticmethod
    def of(platform: str) -> Target:
        """The target for one of JAX's platforms. One that Mosaic does not serve gets the CPU runtime: plain XLA."""
        return Target({"tpu": "tpu", "cuda": "gpu", "gpu": "gpu"}.get(platform, "cpu"))

    @property
    def tpu_chip(self) -> str:
        device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
        return self.chip or (device.device_kind if device.device_kind.startswith("TPU") else _jax.DEFAULT_CHIP)

    def is_emulated(self, program: Program) -> bool:
        """Whether the CPU runtime does the work. Mosaic cannot take empty arrays or grids, and XLA runs anywhere."""
        return self.name == "cpu" or program.size == 0 or any(0 in operand.shape for operand in program.operands)

    def tiled(self, program: Program) -> Program:
        """The program with automatic blocks for this target. The CPU runtime is fastest on whole axes."""
        if not program.automatic or self.is_emulated(program):
            return program
        return choose_blocks(program, self.tpu_chip if self.name.startswith("tpu") else None)

    def plan(self, program: Program) -> Plan:
        return plan(self.tiled(program), on_device=not self.is_emulated(program))

    def run(self, program: Program, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
        """Traces the program. Returns its outputs, and its fault record if it has one."""
        checked, kind, interpret = self.plan(program).program, self.name[:3], self.name.endswith("-interpret")
        chip = self.tpu_chip if kind == "tpu" else None
        with _jax.detached(chip and _jax.tpu_device(chip)):
            arguments = [*arguments, *map(jax.numpy.asarray, program.constants)]
            if self.is_emulated(program):
                return cpu.run(checked, arguments, plain=self.plain)
            if chip is None:
                return gpu.run(checked, arguments, interpret=interpret)
            return tpu.run(
                checked, arguments, chip=chip, interpret=interpret and (self.interpreter or pltpu.InterpretParams())
            )
