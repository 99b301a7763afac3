"""`explain`: what a call does, as text or as a picture."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from safepallas import picture
from safepallas.errors import Line, TargetError
from safepallas.ir.program import ACCESSES, Axis, Const, Op, Operand, Program, Space, is_const, walk
from safepallas.targets import Target
lazy from safepallas.backends import gpu, tpu


class Note(NamedTuple):
    """Something that safepallas adds to a line of the kernel."""

    line: Line | None
    reason: str


class _Some(int):
    """Stands for a number that only a run can give."""

    def __format__(self, spec: str) -> str:
        return "some"


def _masks(traced: Program, checked: Program) -> Iterator[Note]:
    """Passes keep an op's `source`, which is how a checked op is matched with the one that the user wrote."""

    def key(op: Op) -> tuple[object, ...]:
        return op.source, op.name, *(view.buffer.name for view in op.views)

    unmasked = {key(op) for op in walk(traced.body) if op.name in ACCESSES and is_const(op.inputs[0], True)}
    means = {key(op) for op in walk(traced.body) if op.params.get("mean")}
    for op in walk(checked.body):
        if "reason" in op.params:
            yield Note(op.source.line, f"{op.params['reason']}, in {op.output.dtype}{list(op.output.shape)}")
        elif key(op) in unmasked and not is_const(op.inputs[0], True):
            yield Note(op.source.line, f"this {op.name} skips lanes that are absent or outside `{op.view.buffer.name}`")
        elif key(op) in means and not isinstance(op.inputs[1], Const):
            yield Note(op.source.line, "a mean divides by the number of real lanes")


def _memory(program: Program, target: Target) -> str:
    kind = target.name[:3]
    try:
        checked = target.plan(program).program
        return str(tpu.budget(checked, target.tpu_chip)) if kind == "tpu" else f"H100: {gpu.budget(checked)}"
    except TargetError as error:
        return f"{kind.upper()}: {error.summary}"


def _edges(operand: Operand) -> Iterator[str]:
    for dim, (block, size) in enumerate(zip(operand.block, operand.shape)):
        name = block.axis or f"dimension {dim}"
        if not block.aligned:
            yield f"along {name} a window may hang over either end"
        elif block.size and size % block.size:
            yield f"along {name} the last block has {size % block.size} real of {block.size}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _notes(notes: tuple[Note, ...]) -> Iterator[str]:
    for line in dict.fromkeys(note.line for note in notes):
        yield str(line or "the kernel")
        reasons = [note.reason for note in notes if note.line == line]
        for reason in dict.fromkeys(reasons):
            yield f"  {reason}" + f" ({reasons.count(reason)} times)" * (reasons.count(reason) > 1)


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for text. A notebook shows it as a picture, and `save` writes that to a file."""

    target: str
    program: Program
    masks: tuple[Note, ...]
    checks: tuple[Note, ...]
    """Those that tracing could not decide, and that run with the kernel."""
    memory: tuple[str, ...]

    @property
    def grid(self) -> dict[str, int | None]:
        """The number of programs along each axis, outermost first. None where it is traced."""
        return {axis.name: axis.size for axis in self.program.axes}

    @property
    def sequential(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.program.axes if not axis.parallel)

    @property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        """The shape of each ref."""
        buffers = (*(operand.buffer for operand in self.program.operands), *self.program.scratch)
        return {buffer.name: buffer.shape for buffer in buffers}

    def _axis(self, axis: Axis) -> list[str]:
        sizes = {b.size for o in self.program.operands for b in o.block if b.index is axis.id and not b.squeezed}
        count = "a traced number" if axis.size is None else f"{axis.size:,}"
        return [axis.name, count + "".join(f" x {size}" for size in sizes if len(sizes) == 1), _ORDERS[axis.parallel]]

    def _refs(self) -> Iterator[list[str]]:
        for o in self.program.operands:
            where = f"block {list(o.buffer.shape)}" if o.buffer.space is Space.BLOCK else f"in {o.buffer.space.value}"
            yield [o.buffer.name, picture.role(o), f"{o.buffer.dtype}{list(o.shape)}", where]
        for buffer in self.program.scratch:
            yield [buffer.name, "scratch", f"{buffer.dtype}{list(buffer.shape)}", ""]

    def _title(self) -> str:
        traced = any(axis.size is None for axis in self.program.axes)
        count = "a traced number of" if traced else f"{self.program.size:,}"
        programs = f"{count} program{'s' * (count != '1')}"
        return f"{self.program.name} on {self.target}: {programs}" + ", automatic blocks" * self.program.automatic

    def _sections(self) -> dict[str, list[str]]:
        return {
            "Grid": _table([self._axis(axis) for axis in self.program.axes]),
            "Refs": _table(list(self._refs())),
            "Edges": _table([[o.buffer.name, text] for o in self.program.operands if (text := "; ".join(_edges(o)))]),
            "Derived masks": list(_notes(self.masks)),
            "Checks at run time": list(_notes(self.checks)),
            "Memory": [line for text in self.memory for line in text.splitlines()],
        }

    def _lines(self, without: tuple[str, ...] = ()) -> Iterator[str]:
        for heading, lines in self._sections().items():
            if heading not in without:
                yield heading + ": none" * (not lines)
                yield from (f"  {line}" for line in lines)

    def __repr__(self) -> str:
        return "\n".join((self._title(), *self._lines()))

    def svg(self) -> str:
        """The picture: each array under its blocks, and then the text."""
        return picture.draw(self.program, self._title(), list(self._lines(without=("Refs", "Edges"))))

    _repr_svg_ = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture, as SVG."""
        Path(path).write_text(self.svg(), encoding="utf-8")


_ORDERS = {True: "parallel", False: "sequential"}


def explain(program: Program, target: Target) -> Report:
    traced, plan = target.tiled(program), target.plan(program)
    axes = plan.program.axes
    errors = (fault.at(axes, [None] * len(axes), [_Some(1)] * count) for fault, count, _ in plan.faults)
    checks = (Note(error.line, f"{type(error).__name__}: {error.summary}") for error in errors)
    # The CPU runtime has no budget, and whoever develops on it wants to know about the devices.
    devices = [Target("tpu", target.chip), Target("gpu")] if target.name == "cpu" else [target]
    return Report(
        target.name,
        replace(traced, axes=axes),
        tuple(_masks(traced, plan.program)),
        tuple(dict.fromkeys(checks)),
        tuple(_memory(program, device) for device in devices if not device.is_emulated(program)),
    )
