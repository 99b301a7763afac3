"""Asynchronous copies: a buffer used before its wait, a copy never waited for, and a wait that can never end.

A copy is taken to land at once. Each semaphore counts what has been signalled, and a shadow of each buffer names the
semaphores of the copies in flight to or from each lane. Copies that share a semaphore may land in any order, so none is
done until its count is back to zero.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from safepallas.analysis.predicates import both
from safepallas.analysis.questions import Answers
from safepallas.analysis.regions import Shadow, inside, is_quiet
from safepallas.checks.faults import Checker, Fault, check
from safepallas.errors import RaceError, SafetyError
from safepallas.ir.blocks import at_end, at_visit_end, bytes_moved, place_blocks, sequential
from safepallas.ir.program import ACCESSES, INT, Atom, Buffer, Op, Program, Space, Var, View, const, walk


def _has_bits(semaphores: Buffer) -> bool:
    """Whether each semaphore has a bit of a shadow. In a larger array it has a number, and the last one is kept."""
    return math.prod(semaphores.shape) < 32


def _everywhere(buffer: Buffer, space: Space) -> Shadow:
    return Shadow(buffer, frozenset(range(len(buffer.shape))), INT, space)


class _Copies(Checker):
    def __init__(self, program: Program, answers: Answers | None) -> None:
        super().__init__(program, answers)
        ops = list(walk(program.body))
        semaphores = dict.fromkeys(
            view.buffer for op in ops for view in op.views if view.buffer.space is Space.SEMAPHORE
        )
        self.counts = {buffer: _everywhere(buffer, Space.SCALAR) for buffer in semaphores}
        self.flights: dict[tuple[Buffer, str, Buffer], Shadow] = {}
        """Keyed by the buffer, "to" or "from", and the semaphores."""
        self.starts: dict[Buffer, Op] = {}
        self.moving = {o.buffer for o in program.operands if any(isinstance(dim.index, Var) for dim in o.block)}
        """The buffers that the pipeline gives to one block after another."""
        loaded = {op.view.buffer for op in ops if op.name == "load"}
        for op in ops:
            if op.name in ("store", "signal") and op.views[-1].buffer in self.counts:
                self.starts.setdefault(op.views[-1].buffer, op)
            for way, view in self._ends(op):
                buffer = view.buffer
                changes = buffer in program.mutable or buffer in self.moving
                if changes and (buffer in loaded or buffer.space is not Space.GLOBAL):
                    self.flights[buffer, way, op.views[1].buffer] = _everywhere(buffer, Space.BLOCK)

    def _ends(self, op: Op) -> list[tuple[str, View]]:
        if op.name != "store" or len(op.views) == 1:
            return []
        return [("from", self.program.definitions[op.inputs[1]].view), ("to", op.view)]  # type: ignore[index]

    def _ticket(self, semaphore: View) -> Atom:
        number: Atom = const(0)
        for dim, span in enumerate(semaphore.spans):
            number = self.b.add(number, self.b.mul(span.start, math.prod(semaphore.buffer.shape[dim + 1 :])))
        return self.b.apply("shift_left", const(1), number) if _has_bits(semaphore.buffer) else self.b.add(number, 1)

    def _clear(self, shadows: Sequence[Shadow]) -> None:
        for shadow in shadows:
            self.b.store(View.of(shadow.buffer), 0, quiet=True)

    def _settled(self, semaphores: Buffer) -> None:
        def describe(where: str, count: int) -> Sequence[str]:
            thing = "signal" if self.starts[semaphores].name == "signal" else "copy"
            return (
                f"a {thing} on `{semaphores.name}` is never waited for.",
                f"{where} the kernel ends with its count at {count}.",
                f"Wait once for each {thing}, in this step or a later one.",
            )

        if semaphores in self.starts:
            count = self.b.reduce("max", self.counts[semaphores].load(self.lanes, View.of(semaphores)))
            self.forbid(
                semaphores,
                Fault(RaceError, self.starts[semaphores].source, describe),
                self.b.less(0, count),
                lambda: [count],
            )

    def _let_go(self, buffer: Buffer, way: str, semaphores: Buffer) -> None:
        def describe(where: str) -> Sequence[str]:
            leaving = "the grid moves on from a block of" if buffer in self.moving else "the kernel leaves the scope of"
            return (
                f"{leaving} `{buffer.name}` before the wait for a copy {way} it.",
                f"{where} a copy on `{semaphores.name}` is still in flight, and the memory is then reused.",
                "Wait in the same step, or copy through a scratch that the whole kernel has.",
            )

        busy = self.b.apply("ne", self.flights[buffer, way, semaphores].load(self.lanes, View.of(buffer)), 0)
        fault = Fault(RaceError, self.starts[semaphores].source, describe)
        self.forbid((buffer, way, semaphores), fault, self.b.any(busy))

    def run(self, ops: Iterable[Op]) -> None:
        """What a region allocates must be at rest when the region ends."""
        super().run(ops := list(ops))
        for buffer in (op.view.buffer for op in ops if op.name == "alloc"):
            self._settled(buffer)
            for key in (key for key in self.flights if key[0] is buffer):
                self._let_go(*key)

    def rewrite(self) -> Program:
        placed, rest = place_blocks(self)
        shadows = [*self.counts.values(), *self.flights.values()]
        self.b.when(at_end(self.b, sequential(placed), -1), partial(self._clear, shadows))
        self.run(rest)
        lasting = [buffer for buffer in self.counts if buffer in placed.scratch]
        self.b.when(at_end(self.b, sequential(placed), 1), lambda: [self._settled(buffer) for buffer in lasting])  # type: ignore[func-returns-value]
        for key in (key for key in self.flights if key[0] in self.moving):
            self.b.when(at_visit_end(self.b, placed, placed.operand_of[key[0]], 1), partial(self._let_go, *key))
        return self.result(scratch=(*placed.scratch, *(shadow.buffer for shadow in shadows)))

    def _unless_in_flight(self, op: Op, view: View, mask: Atom) -> None:
        name, used = view.buffer.name, both(self.lanes.truth(mask), inside(self.lanes, view))
        use = "read" if op.name == "load" else "written"
        for (buffer, way, semaphores), shadow in self.flights.items():
            if buffer is view.buffer and (way == "to" or op.name != "load"):

                def describe(where: str, way: str = way, semaphores: Buffer = semaphores) -> Sequence[str]:
                    return (
                        f"`{name}` is {use} before the wait for a copy {way} it.",
                        f"{where} a copy on `{semaphores.name}` may still be in flight: "
                        f"one starts at {self.starts[semaphores].source.line}",
                        "Wait first. Copies that share a semaphore land in any order, so wait for them all.",
                    )

                busy = both(self.lanes.flag(self.b.apply("ne", shadow.load(self.lanes, view), 0)), used)
                self.forbid(
                    (op, way, semaphores), Fault(RaceError, op.source, describe), self.lanes.ever(busy, view.shape)
                )

    def _add(self, semaphore: View, amount: Atom) -> Atom:
        counts = self.counts[semaphore.buffer]
        counts.store(self.lanes, semaphore, total := self.b.add(counts.load(self.lanes, semaphore), amount))
        return total

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in ACCESSES and not is_quiet(op):
            if op.params.get("count"):
                return self.counts[op.view.buffer].load(self.lanes, self.view(op.view))
            ends = self._ends(op)
            for way, view in ends[:1]:  # the source first, so that a copy onto itself is seen
                self._depart(op, way, self.view(view), inputs[0])
            self._unless_in_flight(op, self.view(op.view), inputs[0])
            for way, view in ends[1:]:
                self._depart(op, way, self.view(view), inputs[0])
                self._add(self.view(op.views[1]), bytes_moved(self.b, self.view(view)))
        return self.copy(op, inputs)

    def _depart(self, op: Op, way: str, view: View, mask: Atom) -> None:
        semaphore = self.view(op.views[1])
        if shadow := self.flights.get((view.buffer, way, semaphore.buffer)):
            ticket = self._ticket(semaphore)
            if way == "from" and _has_bits(semaphore.buffer):  # several copies may read one lane
                ticket = self.b.apply("or", shadow.load(self.lanes, view), ticket)
            shadow.store(self.lanes, view, ticket, self.lanes.truth(mask))

    def on_signal(self, op: Op, amount: Atom) -> None:
        self._add(self.view(op.view), amount)
        self.copy(op, [amount])

    def on_wait(self, op: Op, amount: Atom) -> None:
        b, semaphore, unit = self.b, self.view(op.view), " bytes" * (len(op.views) > 1)

        def describe(where: str, wanted: int, left: int) -> Sequence[str]:
            detail = (
                f"{where} it waits for {wanted}{unit}, and `{semaphore.buffer.name}` can only reach {wanted + left}."
            )
            return (
                "this wait can never end.",
                detail,
                "Start the copy, or signal, before the wait, on the same semaphore and with the same size.",
            )

        def land() -> None:
            for (_, _, semaphores), shadow in self.flights.items():
                if semaphores is semaphore.buffer:
                    tickets = b.load(whole := View.of(shadow.buffer), quiet=True)
                    own = self._ticket(semaphore)
                    if _has_bits(semaphores):
                        b.store(whole, b.apply("and", tickets, b.apply("not", own)), quiet=True)
                    else:
                        b.store(whole, b.select(b.equal(tickets, own), 0, tickets), quiet=True)

        left = self._add(semaphore, b.sub(0, amount))
        self.forbid(op, Fault(RaceError, op.source, describe), b.less(left, 0), lambda: [amount, left])
        b.when(b.apply("le", left, 0), land)
        self.copy(op, [amount])


def check_copies(program: Program, errors: list[SafetyError]) -> Program:
    ops = list(walk(program.body))
    if not any(view.buffer.space is Space.SEMAPHORE for op in ops for view in op.views):
        return program
    checked = check(program, partial(_Copies, program), errors)
    needs_counts = checked is program and any(op.params.get("count") for op in ops)
    return _Copies(program, {}).rewrite() if needs_counts else checked
