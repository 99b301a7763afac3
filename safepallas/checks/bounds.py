"""Bounds: reports blocks, indices and windows outside their memory, and confines every access that might stray."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from safepallas.analysis.predicates import Predicate, both, negation
from safepallas.analysis.questions import Answers
from safepallas.analysis.regions import inside_along, is_quiet, limits
from safepallas.checks.faults import Checker, Fault
from safepallas.errors import OutOfBoundsError, SafetyError
from safepallas.ir.blocks import block_start, place_blocks, stored_size
from safepallas.ir.program import FALSE, TRUE, Atom, BlockDim, Op, Operand, Program, Span, View, is_const
from safepallas.ir.source import Source


def _lanes_along(dim: int, rank: int) -> str:
    return {rank - 2: "rows", rank - 1: "columns" if rank > 1 else "lanes"}.get(dim, "slices")


class Bounds(Checker):
    """Also takes out the marks that the passes before it have used."""

    def __init__(self, program: Program, answers: Answers | None) -> None:
        super().__init__(program, answers)
        self.rounded: dict[tuple[Atom, int], Atom] = {}
        self.misfits: set[tuple[Atom, int]] = set()
        """The traced sizes of copies that may not fit, each with the room that it has."""

    def _report(self, question: Hashable, source: Source, describe: Any, failed: Atom, *numbers: Any) -> bool:
        """Returns whether it can fail."""
        fault = Fault(OutOfBoundsError, source, describe, on_device=True)
        return "bounds" not in self.program.unchecked and self.forbid(question, fault, failed, *numbers).possible

    def _outside(self, x: Atom, low: int, high: int) -> Atom:
        least, most = self.lanes.scalars.range(x)
        return self.b.any_of(
            self.b.less(x, low) if least < low else FALSE, self.b.less(high, x) if most > high else FALSE
        )

    # Blocks

    def rewrite(self) -> Program:
        placed, rest = place_blocks(self)
        operands = [
            replace(operand, block=tuple(self._block(old, operand, dim) for dim in range(len(operand.block))))
            for old, operand in zip(self.program.operands, placed.operands)
        ]
        self.run(rest)
        return self.result(operands=operands)

    def _table_entries(self, value: Atom) -> list[View]:
        """The table entries from which a scalar was computed."""
        op = self.b.definitions.get(value)  # type: ignore[arg-type]
        if op is None or op.name == "load":
            return [op.view] if op and not op.view.shape else []
        return list(dict.fromkeys(view for x in op.inputs[op.name == "select" :] for view in self._table_entries(x)))

    def _block(self, old: Operand, operand: Operand, dim: int) -> BlockDim:
        block, size, name = operand.block[dim], operand.shape[dim], operand.buffer.name
        if 0 in operand.shape or 0 in operand.buffer.shape:
            return block
        first, last = -((block.offset + block.size - 1) // block.unit), (size - 1 - block.offset) // block.unit
        if is_const(failed := self._outside(block.index, first, last), False):
            return block
        entries = self._table_entries(block.index)[:3] if self.lanes.scalars.ids(block.index) is None else []
        along = f"`{block.axis}`" if block.axis else f"dimension {dim}"

        def describe(where: str, index: int, start: int, *entry: int) -> list[str]:
            details = [
                f"{where} its index along {along} is {index}, which covers {start}:{start + block.size}, "
                f"and `{name}` has {size}."
            ]
            rest = iter(entry)
            for view in entries:
                value, *place = islice(rest, 1 + len(view.spans))
                named = f"{view.buffer.name}{place or ''}"
                details.append(f"The index comes from `{named}`, which holds {value}.")
            hint = (
                ""
                if self.program.typed or block.unit == 1
                else ": an index map returns block numbers, not element offsets"
            )
            return [
                f"a block of `{name}` lies wholly outside the array.",
                *details,
                f"Keep the index from {first} to {last}{hint}.",
            ]

        def numbers() -> list[Atom]:
            entry = [
                x for view in entries for x in (self.b.load(view), *(span.start for span in view.spans)) if not x.shape
            ]
            return [block.index, block_start(self.b, block), *entry]

        if self._report((old.buffer, dim), operand.source, describe, failed, numbers):
            return replace(block, index=self.b.clamp(block.index, first, last))
        return block

    # Accesses

    def _allowed(self, view: View, dim: int) -> tuple[Atom, Atom]:
        lows, highs = limits(view, dim)
        return self.b.apply("max", lows[0], lows[-1]), self.b.apply("min", highs[0], highs[-1])

    def _confine(self, op: Op, view: View, number: int, mask: Atom, must_land: Atom | None) -> tuple[View, Atom]:
        """Checks and confines one of the op's views. Returns it, and the lanes of it that are in bounds.

        Lanes in `must_land` may not be outside at all. Others may, where a window that starts inside hangs over.
        """
        spans: list[Span] = []
        fits: Atom = TRUE
        for dim, span in enumerate(view.spans):
            spans.append(span._replace(low=None, high=None))
            if (inside := inside_along(self.lanes, view, dim)) is True or 0 in view.shape:
                continue
            strays = negation(inside)
            moved = both(strays, self.lanes.truth(mask)) if span.length else strays
            # In code that never runs nothing strays, but a back end must still be told of a window that cannot fit.
            too_wide = not span.length and ((span.size or 1) - 1) * span.stride >= view.buffer.shape[dim] > 0
            if not too_wide and not self.ask((op, number, dim), partial(self.lanes.ever, moved, view.shape)).possible:
                continue
            if not is_quiet(op):
                self._check(op, view, (number, dim), both(strays, self.lanes.truth(mask)), must_land)
            spans[dim], within = self._clamped(view, dim)
            fits = self.b.all_of(fits, within)
        return View(view.buffer, tuple(spans)), fits

    def _clamped(self, view: View, dim: int) -> tuple[Span, Atom]:
        b, span, size = self.b, view.spans[dim], view.buffer.shape[dim]
        reach = ((span.size or 1) - 1) * span.stride + 1
        whole_steps = span.stride == 1 and self.lanes.scalars.divisor(span.start) % reach == 0 and size % reach == 0
        spills = reach > 1 and not whole_steps and span.length is None
        # So far outside, every lane is out either way, and the arithmetic on positions cannot overflow.
        near = span._replace(start=b.clamp(span.start, -reach, size))
        within = inside_along(self.lanes, View(view.buffer, (*view.spans[:dim], near, *view.spans[dim + 1 :])), dim)
        length = span.length and b.clamp(span.length, 0, span.size or 0)
        start = (
            near.start
            if spills
            else b.clamp(span.start, 0, b.sub(stored_size(view.buffer, dim), length) if length else size - reach)
        )
        return Span(start, span.size, span.stride, length=length, spills=spills), self.lanes.mask(within, view.shape)

    def _check(self, op: Op, view: View, key: tuple[int, int], strays: Predicate, must_land: Atom | None) -> None:
        b, lanes, dim = self.b, self.lanes, key[1]
        span, name, rank = view.spans[dim], view.buffer.name, len(view.spans)
        low, high = self._allowed(view, dim)
        what = f"`{name}`" if span.low is None else f"this view of `{name}`"
        unit = _lanes_along(dim, rank)
        reach = ((span.size or 1) - 1) * span.stride + 1

        def extent(low: int, high: int) -> str:
            return f"{what} has {high}" if span.low is None else f"{what} covers {low}:{high}"

        def bad_index(where: str, index: int, low: int, high: int) -> list[str]:
            thing = "index" if span.size is None else "start of the window"
            return [
                f"this {'index is' if span.size is None else 'window starts'} outside {what}.",
                f"{where} the {thing} along dimension {dim} is {index}, and {extent(low, high)}.",
                "Keep it in range, or skip the access with `when` or mask=. A traced negative index does not wrap.",
            ]

        def overhang(where: str, start: int, lost: int, low: int, high: int) -> list[str]:
            action = "copy would move" if len(op.views) > 1 or op.params.get("copy") else "write would lose"
            needed = start + reach if isinstance(start, int) else "more"
            return [
                f"this {action} {lost} real {unit} {'past the end ' * ('copy' in action)}of {what}.",
                f"{where} the window is {unit} {start}:{needed}, and {extent(low, high)}.",
                f"Make `{name}` {needed} {unit}, or pass mask= to say which {unit} to drop.",
            ]

        def first_bad() -> list[Atom]:
            bad = lanes.compact(strays, view.shape)
            bad = b.reduce("or", b.broadcast(bad, view.shape), range(len(span.start.shape), len(view.shape)))
            return [b.reduce("max", b.select(bad, span.start, -(2**31))), low, high]

        failed = lanes.ever(strays, view.shape)
        if span.start.shape:
            self._report((op, key, "index"), op.source, bad_index, failed, first_bad, True)
            return
        starts_outside = b.any_of(b.less(span.start, low), b.apply("ge", span.start, high))
        failed = b.all_of(failed, starts_outside)
        if self._report((op, key, "index"), op.source, bad_index, failed, lambda: [span.start, low, high]) and is_const(
            failed, True
        ):
            numbers = [int(x.value) if hasattr(x, "value") else "?" for x in (span.start, low, high)]
            summary, *details = bad_index("In every program that gets here", *numbers)  # type: ignore[arg-type]
            self.errors.append(OutOfBoundsError(summary, op.source.line, *details))
        if must_land is not None and (along := view.lane_dims[dim]) is not None:
            lost = both(strays, lanes.truth(must_land))

            def numbers_lost() -> list[Atom]:
                rows = lanes.somewhere(lost, view.shape, [d for d in range(len(view.shape)) if d != along])
                shape = tuple(size if d == along else 1 for d, size in enumerate(view.shape))
                return [span.start, b.reduce("sum", b.convert(lanes.mask(rows, shape), "int32")), low, high]

            failed = b.all_of(lanes.ever(lost, view.shape), b.negate(starts_outside))
            self._report((op, key, "overhang"), op.source, overhang, failed, numbers_lost, True)

    def _other_views(self, op: Op, start: int) -> list[View]:
        views = [self.view(view) for view in op.views]
        return [
            self._confine(op, view, number, self.b.broadcast(TRUE, view.shape), None)[0]
            for number, view in enumerate(views)
            if number >= start
        ]

    def _for_copy(self, view: View) -> View:
        """A copy cannot be masked, so one that strays, which has been reported, is moved inside."""
        spans = (
            span._replace(
                start=self.b.clamp(span.start, 0, max(0, size - ((span.size or 1) - 1) * span.stride - 1)), spills=False
            )
            if span.spills
            else span
            for span, size in zip(view.spans, view.buffer.shape)
        )
        return View(view.buffer, tuple(spans))

    def on_load(self, op: Op, mask: Atom) -> list[Atom]:
        is_copy = op.params.get("copy")
        view, _ = self._confine(op, self.view(op.view), 0, mask, mask if is_copy else None)
        return self.copy(op, [mask], [self._for_copy(view) if is_copy else view])

    def on_store(self, op: Op, mask: Atom, value: Atom, present: Atom = TRUE) -> None:
        view, fits = self._confine(op, self.view(op.view), 0, mask, self.b.broadcast(present, mask.shape))
        if len(op.views) > 1:
            self.copy(op, [mask, value], [self._for_copy(view), *self._other_views(op, 1)])
        elif not is_const(mask := self.b.all_of(mask, fits), False):
            self.copy(op, [mask, value], [view])

    on_atomic = on_store

    def on_signal(self, op: Op, amount: Atom) -> None:
        """The views that a wait takes its size from are never touched, so they are confined but not checked."""
        sized = [self._for_copy(self._confine(op, view, -1, FALSE, None)[0]) for view in map(self.view, op.views[1:])]
        self.copy(op, [amount], [self._confine(op, self.view(op.view), 0, TRUE, None)[0], *sized])

    on_wait = on_signal

    # Claims that the kernel makes

    def on_require_multiple(self, op: Op, x: Atom) -> None:
        divisor = op.params["divisor"]

        def describe(where: str, value: int) -> list[str]:
            return [
                "this `multiple_of` is false.",
                f"{where} the value is {value}, which is not a multiple of {divisor}.",
                "Remove the hint, or round the value.",
            ]

        known = self.lanes.scalars.divisor(x) % divisor == 0
        remainder = None if known else self.b.apply("rem", x, divisor)
        if remainder is not None and self._report(
            (op,), op.source, describe, self.b.apply("ne", remainder, 0), lambda: [x]
        ):
            self.rounded[x, divisor] = self.b.sub(x, remainder)

    def on_multiple_of(self, op: Op, x: Atom) -> list[Atom]:
        """A false hint is reported; until then the value is rounded, so that what relies on the hint stays safe."""
        return self.copy(op, [self.rounded.pop((x, op.params["divisor"]), x)])

    def on_require_size(self, op: Op, size: Atom, other: Atom) -> None:
        room, (source, destination) = op.params["room"], op.params["names"]

        def describe(where: str, taken: int, given: int) -> list[str]:
            return [
                f"the size of this copy from `{source}` to `{destination}` does not fit both ends.",
                f"{where} it is {taken} in `{source}` and {given} in `{destination}`, and there is room for {room}.",
                f"Give both ends one size, from 0 to {room}.",
            ]

        failed = self.b.any_of(self._outside(size, 0, room), self.b.apply("ne", size, other))
        if self._report((op,), op.source, describe, failed, lambda: [size, other]):
            self.misfits |= {(size, room), (other, room)}

    def view(self, view: View) -> View:
        """A size that does not fit is reported; until then it is cut down, so that the copy stays in its memory."""
        view = super().view(view)
        spans = (
            span._replace(length=self.b.clamp(span.length, 0, span.size))
            if span.length and span.size is not None and (span.length, span.size) in self.misfits
            else span
            for span in view.spans
        )
        return View(view.buffer, tuple(spans))

    def on_assert(self, op: Op, failed: Atom) -> None:
        def describe(where: str) -> list[str]:
            return [f"a `debug_check` failed: {op.params['message']}", f"{where} its condition is false."]

        self.forbid((op,), Fault(SafetyError, op.source, describe, op.params["on_device"]), failed)

    def on_decides(self, op: Op, condition: Atom) -> None:
        pass

    def on_mark(self, op: Op, x: Atom, where: Atom) -> Atom:
        return x
