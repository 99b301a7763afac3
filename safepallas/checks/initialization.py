"""Initialisation: a value computed from unwritten memory that reaches an output or a decision."""

from collections.abc import Sequence
from dataclasses import replace

from safepallas.analysis.regions import is_quiet
from safepallas.checks.taint import Taint, is_clean, trace_each
from safepallas.errors import RaceError, SafetyError, UninitializedError
from safepallas.ir.program import Axis, Buffer, Op, Program, Space, walk


def _first_read(program: Program, buffer: Buffer) -> Op | None:
    return next((op for op in walk(program.body) if op.name in ("load", "atomic") and op.view.buffer is buffer), None)


class _Unwritten(Taint):
    error = UninitializedError

    def _origin(self) -> tuple[str, str, str]:
        [buffer] = self.sources
        assert isinstance(buffer, Buffer)
        read = _first_read(self.program, buffer)
        if self.program.typed and (buffer in self.program.scratch or buffer in self.program.operand_of):
            remedy = f'Pass `init={{"{buffer.name}": ...}}`, or store to it before reading it.'
        else:
            remedy = "Store to it before reading it, for example under `pl.when(pl.program_id(axis) == 0)`."
        return buffer.name, f"`{buffer.name}` is first read at {read and read.source.line}", remedy

    def describe_output(self, name: str, where: str, position: str) -> Sequence[str]:
        source, read, remedy = self._origin()
        return (
            f"`{name}` would hold a value computed from unwritten lanes of `{source}`.",
            f"{where} it reaches `{position}`.",
            read,
            remedy,
        )

    def describe_decision(self, what: str, where: str) -> Sequence[str]:
        source, read, remedy = self._origin()
        return (
            f"an unwritten lane of `{source}` decides {what}.",
            f"{where} nothing has been stored there yet.",
            read,
            remedy,
        )


def _unwritten(program: Program) -> list[Buffer]:
    """The buffers that start unwritten and are read."""
    local = (op.view.buffer for op in walk(program.body) if op.name == "alloc" and not is_quiet(op))
    outputs = (operand.buffer for operand in program.outputs if operand.argument is None)
    read = {op.view.buffer for op in walk(program.body) if op.name in ("load", "atomic") and not is_quiet(op)}
    return [
        b
        for b in (*program.scratch, *local, *outputs)
        if b in read and b.space not in (Space.REGISTER, Space.SEMAPHORE)
    ]


def starts_afresh(program: Program) -> bool:
    """Whether it is proved that no program needs what another parallel program left in scratch."""
    sources = [buffer for buffer in _unwritten(program) if buffer in program.scratch]
    return not sources or is_clean(program, _Unwritten, sources)


def _check_passing(program: Program, declared: Program, buffers: Sequence[Buffer], errors: list[SafetyError]) -> None:
    """Reports each buffer that is read unwritten on the `declared` grid, but not if all programs run in turn."""
    parallel = [axis.name for axis in declared.axes if axis.parallel and axis.size != 1]
    for buffer in buffers if parallel else ():
        found: list[SafetyError] = []
        trace_each(declared, _Unwritten, [[buffer]], found)
        if (
            found
            and (read := _first_read(program, buffer))
            and is_clean(program.with_parallel(0), _Unwritten, [buffer])
        ):
            remedy = f"`sequential={tuple(parallel)!r}`" if program.typed else '"arbitrary" in `dimension_semantics`'
            errors.append(
                RaceError(
                    f"parallel programs pass data to each other through `{buffer.name}`.",
                    read.source.line,
                    f"This reads what an earlier program stored, but programs along {', '.join(parallel)} "
                    "may run in any order, each with its own scratch.",
                    f"Make those axes sequential with {remedy}, or store to `{buffer.name}` in every program.",
                )
            )


def check_late_axes(program: Program, axes: Sequence[Axis], errors: list[SafetyError]) -> None:
    """A parallel axis after a sequential one runs in order here. Its programs must still be able to run apart."""
    if any(own.parallel and not used.parallel for own, used in zip(axes, program.axes)):
        ordered = sorted(zip(axes, program.axes), key=lambda pair: not pair[0].parallel)
        declared = replace(program, axes=tuple(replace(used, parallel=own.parallel) for own, used in ordered))
        _check_passing(program, declared, [x for x in _unwritten(program) if x in program.scratch], errors)


def check_initialization(program: Program, errors: list[SafetyError]) -> Program:
    found: list[SafetyError] = []
    guarded = trace_each(program, _Unwritten, [[buffer] for buffer in _unwritten(program)], found)
    _check_passing(program, program, _unwritten(program) if found else [], errors)
    errors += found
    return guarded
