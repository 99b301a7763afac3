"""The masking rules for ops that combine lanes. Each replaces absent lanes with a value that it ignores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from safepallas.analysis.linear import lane
from safepallas.analysis.predicates import Predicate, both, either, negation, prefix_dim
from safepallas.errors import listing
from safepallas.ir.dims import ELEMENTWISE, MOVES, signature
from safepallas.ir.numerics import identity
from safepallas.ir.program import Atom, Op, Shape
from safepallas.masking.facts import Extents, Facts, crossing, extents, meet, real, shortening, union
from safepallas.masking.means import Means


class Combining(Means):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in ELEMENTWISE or op.name in MOVES or op.name == "gather" or not op.outputs:
            return super().default(op, *inputs)
        for number, x in enumerate(op.inputs):
            if any(along - signature(op).dim_map(number).keys() for along in self.of(x).extents):
                self.refuse_unknown(op, self.of(x))
        return self._finish(op, inputs, [self.of(x) for x in op.inputs])

    def refuse_unknown(self, op: Op, facts: Facts) -> None:
        name, short = op.name.strip("`"), listing(sorted(facts.origins))
        self.refuse(
            f"`{name}` gets absent lanes from {short}, and has no rule for them.",
            "Say what they hold with `load(other=)`, or keep the axis whole.",
        )

    def _anywhere(self, p: Predicate, kept: Mapping[int, int], before: Shape, after: Shape) -> Predicate:
        """The lanes of a result that combine some lane in which `p` holds."""
        gone = [dim for dim in range(len(before)) if dim not in kept]
        return self.lanes.relabel(self.lanes.somewhere(p, before, gone), kept, after)

    def _remaining(self, found: Extents, kept: Mapping[int, int], before: Shape, after: Shape) -> Extents:
        """The extents of a result that keeps some dimensions and combines the rest."""
        return extents(
            ({kept[dim] for dim in along if dim in kept}, self._anywhere(p, kept, before, after))
            for along, p in found.items()
            if not along or along & kept.keys()
        )

    def _finish(self, op: Op, inputs: Sequence[Atom], given: Sequence[Facts], **changes: Any) -> list[Atom]:
        shape = op.output.shape
        sides = [(facts, signature(op).dim_map(n), op.inputs[n].shape) for n, facts in enumerate(given)]
        found = meet(*(self._remaining(facts.extents, kept, before, shape) for facts, kept, before in sides))
        data = (
            facts.data == real(facts.extents) or self._anywhere(facts.data, kept, before, shape)
            for facts, kept, before in sides
        )
        result = Facts(
            extents=found,
            data=both(either(*data), real(found)),
            data_dims=frozenset(
                kept[d] for facts, kept, _ in sides for d in facts.data_dims & kept.keys() if facts.data is not False
            ),
            origins=union(facts.origins for facts in given),
            filled=frozenset(kept[d] for facts, kept, _ in sides for d in facts.filled & kept.keys()),
            widths=union(facts.widths for facts in given),
            uniform=bool(given or op.name == "iota") and all(facts.uniform for facts in given),
        )
        self.facts.update(dict.fromkeys(op.outputs, replace(result, **changes)))
        return self.copy(op, inputs)

    def on_reduce(self, op: Op, x: Atom) -> list[Atom]:
        facts, axes, kind = self.of(op.inputs[0]), op.params["axes"], op.params["kind"]
        skipped = crossing(facts.extents, axes)
        x = self.neutral(x, real(skipped), kind)
        if kind != "sum":
            return self._finish(op, [x], [facts])
        total = self.summed(facts, skipped, x.shape, axes)
        return self._finish(op, [x], [facts], count=total.count, widths=total.widths, averaged=total.averaged)

    def on_arg_reduce(self, op: Op, x: Atom) -> list[Atom]:
        b, facts, [axis], kind = self.b, self.of(op.inputs[0]), op.params["axes"], op.params["kind"]
        present = real(crossing(facts.extents, [axis]))
        x = self.neutral(x, present, kind)
        [index] = self._finish(op, [x], [facts])
        if present is True or prefix_dim(present) is not None:
            return [index]
        # If every real lane holds the neutral value, an absent lane before them would win the tie.
        places = b.select(self.lanes.mask(present, x.shape), b.iota(x.shape, axis), x.shape[axis])
        first = b.convert(b.apply("rem", b.reduce("min", places, [axis]), x.shape[axis]), index.dtype)
        return [b.select(b.equal(b.reduce(kind, x, [axis]), identity(kind, x.dtype)), first, index)]

    def on_cumulate(self, op: Op, x: Atom) -> Atom:
        facts, axis = self.of(op.inputs[0]), op.params["axis"]
        present, reverse = real(crossing(facts.extents, [axis])), op.params["reverse"]
        [running] = self.copy(op, [self.neutral(x, present, op.params["kind"])])
        if op.params.get("gapless"):
            kept = {dim: dim for dim in range(len(x.shape)) if dim != axis}
            found = self._remaining(facts.extents, kept, x.shape, x.shape)
            self.facts[op.output] = replace(facts, extents=found, updates={}, count=None)
            return running
        self.facts[op.output] = replace(facts, scanned=frozenset(() if reverse else [axis]), updates={}, count=None)
        early = reverse or self.lanes.less(lane(axis), x.shape[axis] - 1, x.shape)
        return self.mark_absent(running, both(negation(present), early), facts)

    def on_dot(self, op: Op, *operands: Atom) -> list[Atom]:
        given, labels, masked = [self.of(x) for x in op.inputs], signature(op).inputs, []
        contracted = op.params["dimension_numbers"][0]
        own = [shortening(facts.extents, axes) for facts, axes in zip(given, contracted)]
        widths = union(facts.widths for facts in given)
        for side, x in enumerate(operands):
            other = 1 - side
            shared = {dim: labels[side].index(one) for dim, one in enumerate(labels[other]) if one in labels[side]}
            # The other operand's absent lanes are masked here too, since zero times infinity is NaN.
            theirs = replace(given[other], extents=self._remaining(own[other], shared, operands[other].shape, x.shape))
            x = self.mark_lost(x, self.dropped(given[side], theirs, x.shape), [theirs])
            masked.append(self.neutral(x, both(real(own[side]), real(theirs.extents)), "sum"))
            widths |= {x.shape[dim] for dim in union(own[side]) if dim in contracted[side]}
        [out] = self._finish(op, masked, given, widths=widths)
        sides = [self._along_batch(op, side) for side in range(2)]
        lost = either(self.dropped(sides[0], sides[1], out.shape), self.dropped(sides[1], sides[0], out.shape))
        return [self.mark_lost(out, lost, sides)]

    def _along_batch(self, op: Op, side: int) -> Facts:
        """One operand of a contraction as its result sees it, along the dimensions that both operands keep."""
        x, batch, kept = op.inputs[side], set(op.params["dimension_numbers"][1][side]), signature(op).dim_map(side)
        facts = self.of(x)
        short = {along: p for along, p in facts.extents.items() if along <= batch}
        found = self._remaining(short, kept, x.shape, op.output.shape)
        dims = frozenset(kept[dim] for dim in facts.data_dims & batch)
        return replace(facts, extents=found, data=facts.data is not False and real(found), data_dims=dims)
