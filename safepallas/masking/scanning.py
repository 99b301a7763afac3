"""The masking rules for an associative scan, whose operator has no known identity.

The real lanes are moved to the front, where no later lane can affect them, and are moved back afterwards.
"""

from collections.abc import Sequence
from dataclasses import replace

from safepallas.analysis.linear import lane
from safepallas.analysis.predicates import Negative, Predicate, both, either, negation, parts_of, prefix_dim
from safepallas.ir.program import BOOL, ZERO, Atom, Op, const
from safepallas.masking.facts import Extents, meet, real, shortening
from safepallas.masking.ordering import Ordering


class Masker(Ordering):
    def _short(self, op: Op, inputs: Sequence[Atom]) -> Extents:
        return shortening(meet(*(self.of(x).extents for x in inputs)), [op.params["axis"]])

    def _leading_gap(self, present: Predicate, axis: int, size: int) -> Atom | None:
        """If the real lanes are together, and in the same place in every row, how many lanes come before them."""
        gap: Atom = ZERO
        for part in parts_of(present):
            if prefix_dim(negation(part)) == axis and isinstance(part, Negative):
                gap = self.b.apply("max", gap, self.lanes.integer(part.value + lane(axis) + 1))
            elif prefix_dim(part) != axis:
                return None
        return self.b.apply("min", gap, size - 1)

    def _packed(self, xs: Sequence[Atom], present: Predicate, axis: int, back: bool = False) -> list[Atom]:
        """The values with their real lanes first, or with `back` the inverse."""
        b, shape = self.b, xs[0].shape
        if (gap := self._leading_gap(present, axis, shape[axis])) is None:
            keys = self.absent_last([b.iota(shape, axis)] if back else xs, present, axis, 0)
            return self.sorted([*keys, *xs], axis, 1)[1:] if back else keys
        shift = gap if back else b.apply("rem", b.sub(shape[axis], gap), shape[axis])
        return [x if shift == ZERO else b.emit("roll", [x, shift], shape, x.dtype, axis=axis) for x in xs]

    def on_scan_start(self, op: Op, *inputs: Atom) -> list[Atom]:
        short, given = self._short(op, op.inputs), [self.of(x) for x in op.inputs]
        for var, facts in zip(op.outputs, given):
            found = {along: p for along, p in facts.extents.items() if along not in short}
            data = facts.data is not False and real(found) if short else facts.data
            self.facts[var] = replace(facts, extents=found, data=data, scanned=frozenset(), updates={}, count=None)
        if not short:
            return list(inputs)
        first, reason = self.lost_together(inputs[0], given), "a scan skips absent lanes"
        cleaned = [self.masked(x, real(short), const(0, x.dtype), reason) for x in (first, *inputs[1:])]
        return self._packed(cleaned, real(short), op.params["axis"])

    def on_scan_end(self, op: Op, *inputs: Atom) -> list[Atom]:
        """Its inputs are the results, and then what the scan was given. The last lane of each gets the total."""
        b, axis, shape, number = self.b, op.params["axis"], op.output.shape, len(op.outputs)
        short, results = self._short(op, op.inputs[number:]), inputs[:number]
        for var, facts in zip(op.outputs, map(self.of, op.inputs)):
            found, scanned = meet(facts.extents, short), frozenset([axis] if short else ())
            self.facts[var] = replace(facts, extents=found, data=both(facts.data, real(found)), scanned=scanned)
        if not short:
            return list(results)
        present, others = real(short), [dim for dim in range(len(shape)) if dim != axis]
        count = b.broadcast(self.count(short, shape, [axis]), shape, others)
        early = self.lanes.less(lane(axis), shape[axis] - 1, shape)
        absent = both(negation(present), either(early, negation(self.lanes.somewhere(present, shape, [axis]))))
        outputs = []
        for var, packed, x in zip(op.outputs, results, self._packed(results, present, axis, back=True)):
            last = b.select(b.equal(b.iota(shape, axis), b.sub(count, 1)), packed, 0)
            total = b.broadcast(b.reduce("or" if x.dtype == BOOL else "sum", last, [axis]), shape, others)
            outputs.append(self.mark_absent(b.select(self.lanes.mask(present, shape), x, total), absent, self.of(var)))
        return outputs
