"""Padding: an absent value that reaches an output or a decision, and real data that is dropped."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from safepallas.analysis.predicates import Predicate, both, either, negation
from safepallas.analysis.regions import inside_along, is_quiet
from safepallas.checks.faults import Fault
from safepallas.checks.taint import Taint, is_clean, trace_each
from safepallas.errors import PaddingError, SafetyError, listing
from safepallas.ir.program import Atom, Buffer, Op, Program, Space, is_const, walk


def _short(program: Program, sources: Collection[object]) -> str:
    """The refs whose absent lanes these sources stand for."""
    names: set[str] = set()
    for source in sources:
        op = program.definitions.get(source)  # type: ignore[call-overload]
        if op is None and not isinstance(source, Buffer):  # an earlier check has merged it with an equal load
            continue
        names |= (
            {source.name} if isinstance(source, Buffer) else {op.view.buffer.name} if op.views else op.params["short"]
        )
    return listing(sorted(names))


class Absent(Taint):
    error, on_device = PaddingError, True

    def _shortness(self) -> str:
        for operand in self.program.operands:
            if operand.buffer in self.suspects:
                blocks = tuple(block.size for block in operand.block)
                return f": it has shape {operand.shape}, in blocks of {blocks}"
        return ""

    def describe_output(self, name: str, where: str, position: str) -> Sequence[str]:
        short = _short(self.program, self.suspects)
        return (
            f"a real lane of `{name}` would hold a value computed from the padding of {short}.",
            f"{where}, `{position}` comes from an absent lane of {short}{self._shortness()}.",
            "Say what the padding holds with `load(other=)`, pick real lanes with `valid_shape`, "
            "or make the sizes agree.",
        )

    def describe_decision(self, what: str, where: str) -> Sequence[str]:
        short = _short(self.program, self.suspects)
        return (
            f"an absent lane of {short} decides {what}.",
            f"{where} the value lies in the padding{self._shortness()}.",
            "Say what the padding holds with `load(other=)`, or stop at `valid_shape`.",
        )

    def at_start(self, buffer: Buffer) -> Predicate:
        return buffer in self.sources and negation(self.edges.get(buffer, True))

    def loaded(self, op: Op, mask: Atom) -> Predicate:
        """Only a window may hang over. Any other index that strays is the bounds check's to report."""
        if op.output not in self.sources:
            return False
        view = self.view(op.view)
        windows = (inside_along(self.lanes, view, dim) for dim, span in enumerate(view.spans) if span.size)
        return negation(both(self.lanes.truth(mask), *windows))

    def on_mark(self, op: Op, x: Atom, where: Atom) -> list[Atom]:
        marked = op.output in self.sources and self.lanes.truth(where)
        self.taint[op.output] = either(self.of(op.inputs[0]), marked)
        return self.copy(op, [x, where])


class _Lost(Absent):
    """A lost lane is a fault only where something skips it, as if it had never held data."""

    def decides(self, op: Op, what: str, p: Predicate, shape: object = ()) -> None:
        pass

    def reaches_output(self, question: object, buffer: Buffer, p: Predicate, shape: object, locate: object) -> None:
        pass

    def _describe(self, where: str, *position: int) -> Sequence[str]:
        [origin, *_] = (self.program.definitions[source] for source in self.suspects)  # type: ignore[index]
        short = _short(self.program, self.suspects)
        return (
            f"this would drop real data, where it met the absent lanes of {short}.",
            f"{where} lane {list(position)} lost its data at {origin.source.line}",
            "Give the short operand a value there with `load(other=)`, choose between them with `where`, "
            "or make the sizes agree.",
        )

    def on_mark(self, op: Op, x: Atom, where: Atom) -> list[Atom]:
        if op.params["kind"] != "skipped":
            return super().on_mark(op, x, where)
        lost = both(self.of(op.inputs[0]), negation(self.lanes.truth(where)))
        fault = Fault(PaddingError, op.source, self._describe, on_device=True)
        self.forbid(op, fault, self.lanes.ever(lost, x.shape), lambda: self.first_lane(lost, x.shape), costly=True)
        return self.copy(op, [x, where])


def absent_sources(program: Program) -> list[list[object]]:
    groups: dict[object, list[object]] = defaultdict(list)
    for operand in program.operands:
        if operand.argument is not None and operand.is_ragged:
            groups[operand.buffer].append(operand.buffer)
    for op in walk(program.body):
        if op.name == "load" and not is_quiet(op) and not (op.view.is_whole and is_const(op.inputs[0], True)):
            groups[op.view.buffer] += [] if op.view.buffer.space is Space.REGISTER else [op.output]
        elif op.name == "mark" and op.params["kind"] == "padding":
            groups[op].append(op.output)
    return [group for group in groups.values() if group]


def ignores_padding(program: Program) -> bool:
    """Whether it is proved that no result depends on padding."""
    return is_clean(program, Absent, [source for group in absent_sources(program) for source in group])


def check_padding(program: Program, errors: list[SafetyError]) -> Program:
    losses = [[op.output] for op in walk(program.body) if op.name == "mark" and op.params["kind"] == "lost"]
    program = trace_each(program, _Lost, losses, errors)
    return trace_each(program, Absent, absent_sources(program), errors)
