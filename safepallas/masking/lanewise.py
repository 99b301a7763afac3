"""The masking rules for ops that keep lanes apart: elementwise ops, fills and moves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from safepallas.analysis.moves import move, moved_inputs, reshape_groups
from safepallas.analysis.predicates import Predicate, both, dims_of, either, implies, negation, parts_of, values_of
from safepallas.ir.dims import ELEMENTWISE, MOVES, signature
from safepallas.ir.program import Atom, Const, Op, Var
from safepallas.masking.accesses import Accesses
from safepallas.masking.facts import NO_DIMS, Dims, Extents, Facts, Update, extents, meet, real, renumber


def union(sets: Iterable[frozenset]) -> frozenset:
    return frozenset().union(*sets)


def _destinations(op: Op) -> Callable[[int], Iterable[int]]:
    """The dimensions of a move's output that one of its input's becomes."""
    if op.name == "reshape":
        groups = {dim: new for old, new in reshape_groups(op.inputs[0].shape, op.output.shape) for dim in old}
        return lambda dim: groups.get(dim, ())
    if op.name in ("broadcast", "transpose", "gather"):
        moved = signature(op).dim_map(0)
        picked = [d for d in range(len(op.output.shape)) if op.name == "gather" and d not in moved.values()]
        return lambda dim: [moved[dim]] if dim in moved else picked
    return lambda dim: [dim]


class Lanewise(Accesses):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in ELEMENTWISE:
            return self._elementwise(op, inputs, [self.of(x) for x in op.inputs])
        if op.name in MOVES or op.name == "gather":
            return self._move(op, inputs)
        return self.copy(op, inputs)

    # Elementwise

    def dropped(self, facts: Facts, by: Facts) -> Predicate:
        """The lanes of data in `facts` that are lost by meeting the absent lanes of `by`."""
        lost = []
        for along, p in by.extents.items() if facts.data is not False else ():
            # A row past the edge drops nothing when it scales other data, or when a loop over rows reaches it.
            looped = any(self.lanes.scalars.ids(var) is None for var in values_of(p))
            akin = NO_DIMS in facts.extents or (facts.origins & by.origins and not looped)
            if along & facts.data_dims or (not along and akin):
                lost.append(both(facts.data, negation(p)))
        return either(*lost)

    def mark_lost(self, x: Atom, lost: Predicate, short: Iterable[Facts]) -> Atom:
        if lost is False:
            return x
        names = union(facts.origins for facts in short if facts.extents)
        return self.b.apply("mark", x, self.lanes.mask(lost, x.shape), kind="lost", short=names)

    def _elementwise(self, op: Op, inputs: Sequence[Atom], given: Sequence[Facts], **changes: object) -> list[Atom]:
        outputs, shape = self.copy(op, inputs), op.output.shape
        found = {along: self.lanes.bounded(p, shape) for along, p in meet(*(facts.extents for facts in given)).items()}
        if found:
            lost = either(*(self.dropped(one, other) for one in given for other in given if one is not other))
            outputs = [self.mark_lost(x, lost, given) for x in outputs]
        updates = {}
        for old in dict.fromkeys(old for facts in given for old in facts.updates):
            parts = [facts.updates.get(old) for facts in given]
            others = meet(*(part.others if part else facts.extents for part, facts in zip(parts, given)))
            touches = union(part.touches if part else self.lanes.varying(x) for part, x in zip(parts, inputs))
            updates[old] = Update(next(part.view for part in parts if part), others, touches)
        short = [facts for facts in given if facts.extents]
        result = Facts(
            extents=found,
            data=self.lanes.bounded(both(either(*(facts.data for facts in given)), real(found)), shape),
            data_dims=union(facts.data_dims for facts in given if facts.data is not False),
            origins=union(facts.origins for facts in given),
            filled=union(facts.filled for facts in given),
            scanned=frozenset(
                d
                for d in union(f.scanned for f in short)
                if all(d in f.scanned or d not in union(f.extents) for f in short)
            ),
            updates=updates,
            count=given[0].count if op.name == "convert" else None,
            widths=union(facts.widths for facts in given),
            averaged=op.name not in ("max", "min") and any(facts.averaged for facts in given),
            from_mask=op.name == "edge_mask" or any(facts.from_mask for facts in given),
            uniform=all(facts.uniform for facts in given),
        )
        self.facts.update(dict.fromkeys(op.outputs, replace(result, **changes)))  # type: ignore[arg-type]
        return outputs

    def on_absent_unless(self, op: Op, x: Atom, mask: Atom) -> Atom:
        facts = self.of(op.inputs[0])
        asked = extents((dims_of(part) or range(len(x.shape)), part) for part in parts_of(self.lanes.truth(mask)))
        self.facts[op.output] = replace(facts, extents=meet(facts.extents, asked), uniform=False)
        return x

    def on_edge_mask(self, op: Op, mask: Atom) -> Atom:
        self.facts[op.output] = Facts(from_mask=True)
        return mask

    def on_div(self, op: Op, x: Atom, divisor: Atom) -> list[Atom]:
        given = [self.of(x) for x in op.inputs]
        if not (op.params.get("mean") and (count := given[0].count)):
            return self._elementwise(op, (x, divisor), given)
        if count.over_fill and self.program.typed:
            self.refuse(
                "this mean runs over an axis whose padding was filled, so it would count the fill.",
                "Take the mean of the plain load, which counts real lanes only, or divide a sum by `valid_shape`.",
            )
        assert isinstance(divisor, Const)
        correction = Const(divisor.value - divisor.dtype.type(count.width))  # a variance's degrees of freedom
        real_count = self.b.convert(count.lanes, divisor.dtype)
        self.changed = True
        divisor = self.b.add(real_count, correction) if correction.value else real_count
        return self._elementwise(op, (x, divisor), given, widths=frozenset(), averaged=count.stepwise)

    # Fills

    def on_fill(self, op: Op, x: Atom, other: Atom) -> Atom:
        facts, filler = map(self.of, op.inputs)
        filled = facts.filled | union(facts.extents)
        self.facts[op.output] = replace(facts, extents=filler.extents, filled=filled, updates={})
        return x if not facts.extents else self.b.select(self.lanes.mask(real(facts.extents), x.shape), x, other)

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
        if answer.witness or self.program.typed or along in condition.extents or self.answers is None:
            return False
        return negation(self.lanes.somewhere(missed, shape))

    def on_select(self, op: Op, *inputs: Atom) -> list[Atom]:
        condition, *branches = given = [self.of(x) for x in op.inputs]
        if not any(facts.extents for facts in branches):
            return self._elementwise(op, inputs, given)
        truth, cured, filled = self.lanes.truth(inputs[0]), {}, set()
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
        return self._elementwise(op, inputs, given, filled=union(facts.filled for facts in given) | filled)

    def _cure(self, facts: Facts, fills: dict[Predicate, Predicate]) -> Facts:
        def cure(old: Extents) -> Extents:
            return extents(
                (along, either(part, fills.get(part, False))) for along, p in old.items() for part in parts_of(p)
            )

        updates = {old: replace(update, others=cure(update.others)) for old, update in facts.updates.items()}
        return replace(facts, extents=cure(facts.extents), updates=updates)

    # Moves

    def _move(self, op: Op, inputs: Sequence[Atom]) -> list[Atom]:
        outputs, number = self.copy(op, inputs), moved_inputs(op)
        given, steering = [self.of(x) for x in op.inputs[:number]], [self.of(x) for x in op.inputs[number:]]
        new, to, first = replace(op, inputs=tuple(inputs)), _destinations(op), given[0]
        joined = {op.params["axis"]} if op.name == "concatenate" else set()

        def follow(many: Sequence[Extents]) -> Extents:
            pairs = []
            for along in dict.fromkeys(along for one in many for along in one):
                p = move(self.lanes, new, [one.get(along, True) for one in many])
                target = renumber(along, to)
                narrower = target & dims_of(p) if op.name == "reshape" else target
                pairs.append(((narrower or target) if along else dims_of(p) & joined, p))
            return extents(pairs)

        found = follow([facts.extents for facts in given])
        if op.name == "slice":  # the last lane of a running total is the total
            totals = {d for d in first.scanned if op.params["starts"][d] == op.inputs[0].shape[d] - 1}
            found = {along: p for along, p in found.items() if not along or not along <= totals}
        for facts, x in zip(steering, op.inputs[number:]):
            kept = signature(op).dim_map(number)
            picks = [dim for dim in range(len(x.shape)) if dim not in kept]
            for along, p in facts.extents.items():
                p = negation(self.lanes.somewhere(negation(p), x.shape, picks))
                found = meet(
                    found,
                    {frozenset(kept[d] for d in along if d in kept): self.lanes.relabel(p, kept, op.output.shape)},
                )
        if len(given) == 1 and first.data == real(first.extents):
            data = real(found)
        else:
            data = both(move(self.lanes, new, [facts.data for facts in given]), real(found))
        count = first.count if op.name in ("broadcast", "reshape") else None
        if count:
            count = replace(
                count,
                lanes=self.b.append(
                    replace(new, inputs=(count.lanes,), outputs=(Var(op.output.shape, count.lanes.dtype),))
                )[0],
            )
        reshaped = first.updates.items() if op.name == "reshape" else ()
        self.facts[op.output] = Facts(
            extents=found,
            data=data,
            data_dims=renumber(union(facts.data_dims for facts in given), to) | joined,
            origins=union(facts.origins for facts in (*given, *steering)),
            filled=renumber(union(facts.filled for facts in given), to),
            updates={old: Update(u.view, follow([u.others]), renumber(u.touches, to)) for old, u in reshaped},
            count=count,
            widths=union(facts.widths for facts in given),
            averaged=any(facts.averaged for facts in given),
            from_mask=any(facts.from_mask for facts in given),
            uniform=all(facts.uniform for facts in (*given, *steering)),
        )
        return outputs
