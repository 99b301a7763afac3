"""The masking rules for ops that keep lanes apart: elementwise ops and fills."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from safepallas.analysis.predicates import Predicate, both, dims_of, either, implies, negation, parts_of, values_of
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import Atom, Op, Shape, Var, View
from safepallas.masking.accesses import Accesses
from safepallas.masking.facts import NO_DIMS, Dims, Extents, Facts, Update, extents, meet, real, union


class Lanewise(Accesses):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in ELEMENTWISE:
            return self.elementwise(op, inputs, self.operands(op))
        return self.copy(op, inputs)

    # Elementwise

    def dropped(self, facts: Facts, by: Facts, shape: Shape) -> Predicate:
        """The lanes of data in `facts` that are lost by meeting the absent lanes of `by`."""
        lost = []
        for along, p in by.extents.items() if facts.data is not False else ():
            # A row past the edge drops nothing when it scales other data, or when a loop over rows reaches it.
            looped = any(self.lanes.scalars.ids(var) is None for var in values_of(p))
            akin = NO_DIMS in facts.extents or (facts.origins & by.origins and not looped)
            if along & facts.data_dims or (not along and akin):
                # Data that is broadcast survives if any of its copies does.
                lost.append(both(facts.data, negation(self.lanes.somewhere(p, shape, along - facts.data_dims))))
        return either(*lost)

    def mark_lost(self, x: Atom, lost: Predicate, short: Iterable[Facts]) -> Atom:
        if lost is False:
            return x
        names = union(facts.origins for facts in short if facts.extents)
        return self.b.apply("mark", x, self.lanes.mask(lost, x.shape), kind="lost", short=names)

    def mark_absent(self, x: Atom, where: Predicate, facts: Facts) -> Atom:
        """Tells the padding check of lanes that are absent even though a mask has kept padding out of them."""
        if where is False:
            return x
        return self.b.apply("mark", x, self.lanes.mask(where, x.shape), kind="padding", short=facts.origins)

    def _updates(self, inputs: Sequence[Atom], given: Sequence[Facts]) -> dict[View, Update]:
        updates = {}
        for view, last in {view: update for facts in given for view, update in facts.updates.items()}.items():
            parts = [facts.updates.get(view) for facts in given]
            others = meet(*(part.others if part else facts.extents for part, facts in zip(parts, given)))
            touches = union(part.touches if part else self.lanes.varying(x) for part, x in zip(parts, inputs))
            updates[view] = Update(last.old, others, touches)
        return updates

    def _scanned(self, inputs: Sequence[Atom], given: Sequence[Facts]) -> Dims:
        """A running total's last lane stays a total only beside other totals, and values that do not vary."""
        return frozenset(
            dim
            for dim in union(facts.scanned for facts in given)
            if all(
                dim in facts.scanned or dim not in self.lanes.varying(x) | union(facts.extents)
                for x, facts in zip(inputs, given)
            )
        )

    def _averaged(self, op: Op, inputs: Sequence[Atom], given: Sequence[Facts]) -> frozenset[Var]:
        """A mean is no longer a bare one once it is weighted by its count, or meets the lanes that it came from."""
        deciding = frozenset() if op.name in ("max", "min") else union(facts.averaged for facts in given)
        for x, facts in zip(inputs, given) if deciding else ():
            if not facts.averaged and not facts.updates:
                deciding -= values_of(real(facts.extents)) | (self._ancestors(x) if op.name == "mul" else set())
        return deciding

    def _ancestors(self, x: Atom) -> set[Atom]:
        """The values that go into `x` other than through memory."""
        found, todo = set(), [x]
        while todo:
            if (x := todo.pop()) not in found:
                found.add(x)
                op = self.b.definitions.get(x)  # type: ignore[arg-type]
                todo += op.inputs if op and not op.views else ()
        return found

    def elementwise(self, op: Op, inputs: Sequence[Atom], given: Sequence[Facts], **changes: Any) -> list[Atom]:
        outputs, shape = self.copy(op, inputs), op.output.shape
        found = {along: self.lanes.bounded(p, shape) for along, p in meet(*(facts.extents for facts in given)).items()}
        if found:
            lost = either(*(self.dropped(one, other, shape) for one in given for other in given if one is not other))
            outputs = [self.mark_lost(x, lost, given) for x in outputs]
        scanned = self._scanned(inputs, given)
        for facts in given:
            if facts.scanned - scanned:
                outputs = [self.mark_absent(x, negation(real(facts.extents)), facts) for x in outputs]
        result = Facts(
            extents=found,
            data=self.lanes.bounded(both(either(*(facts.data for facts in given)), real(found)), shape),
            data_dims=union(facts.data_dims for facts in given if facts.data is not False),
            origins=union(facts.origins for facts in given),
            filled=union(f.filled for f in given) - union(union(f.extents) - f.filled for f in given),
            scanned=scanned,
            updates=self._updates(inputs, given),
            count=given[0].count if op.name == "convert" else None,
            widths=union(facts.widths for facts in given),
            averaged=self._averaged(op, inputs, given),
            from_mask=any(facts.from_mask for facts in given),
            uniform=all(facts.uniform for facts in given),
        )
        self.facts.update(dict.fromkeys(op.outputs, replace(result, **changes)))
        return outputs

    def on_absent_unless(self, op: Op, x: Atom, mask: Atom) -> Atom:
        facts = self.of(op.inputs[0])
        asked = extents((dims_of(part) or range(len(x.shape)), part) for part in parts_of(self.lanes.truth(mask)))
        self.facts[op.output] = replace(facts, extents=meet(facts.extents, asked), uniform=False)
        return self.mark_absent(x, negation(real(asked)), Facts(origins=frozenset({"sp.index"})))

    def on_edge_mask(self, op: Op, mask: Atom) -> Atom:
        self.facts[op.output] = Facts(from_mask=True)
        return mask

    # Fills

    def on_fill(self, op: Op, x: Atom, other: Atom) -> Atom:
        facts, filler = map(self.of, op.inputs)
        filled = facts.filled | union(facts.extents)
        self.facts[op.output] = replace(facts, extents=filler.extents, filled=filled, scanned=NO_DIMS, updates={})
        if not facts.extents:
            return x
        mask = self.lanes.mask(real(facts.extents), x.shape)
        return self.b.select(mask, x, other, reason="`other` fills absent lanes")

    def _fills(self, op: Op, condition: Facts, along: Dims, part: Predicate, picked: Predicate) -> Predicate:
        """Whether a `where` replaces every lane that fails `part`: always, never, or as a scalar says."""
        if not (condition.from_mask if self.program.typed else condition.uniform or dims_of(picked) & along):
            return False
        if implies(picked, part):
            return True
        shape = op.output.shape
        missed = both(picked, negation(part))
        answer = self.ask(
            (op, along, picked == self.lanes.truth(self.read(op.inputs[0]))), lambda: self.lanes.ever(missed, shape)
        )
        if not answer.possible:
            return True
        unrelated = self.program.typed and not dims_of(picked) & along
        if answer.witness or unrelated or along in condition.extents or self.answers is None:
            return False
        # Where the condition is absent so is the result, and what it picks there is garbage.
        return negation(self.lanes.somewhere(both(missed, real(condition.extents)), shape))

    def on_select(self, op: Op, *inputs: Atom) -> list[Atom]:
        condition, *branches = given = self.operands(op)
        if not any(facts.extents for facts in branches):
            return self.elementwise(op, inputs, given)
        truth, filled = self.lanes.truth(inputs[0]), NO_DIMS
        cured: dict[Predicate, Predicate] = {}
        for number, picked in ((1, truth), (2, negation(truth))):
            facts = given[number]
            fills = {
                part: self._fills(op, condition, along, part, picked)
                for along, p in facts.extents.items()
                for part in parts_of(p)
            }
            cured |= {part: fill for part, fill in fills.items() if fill is True}
            filled |= union(along for along, p in facts.extents.items() if any(fills[part] for part in parts_of(p)))
            given[number] = self._cure(facts, fills)
        given[0] = self._cure(condition, cured)
        return self.elementwise(op, inputs, given, filled=union(facts.filled for facts in given) | filled)

    def _cure(self, facts: Facts, fills: dict[Predicate, Predicate]) -> Facts:
        def cure(old: Extents) -> Extents:
            return extents(
                (along, either(part, fills.get(part, False))) for along, p in old.items() for part in parts_of(p)
            )

        updates = {view: replace(update, others=cure(update.others)) for view, update in facts.updates.items()}
        return replace(facts, extents=cure(facts.extents), updates=updates)
