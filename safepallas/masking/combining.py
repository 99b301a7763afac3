"""The masking rules for ops that combine lanes. Each replaces absent lanes with a value that it ignores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from safepallas.analysis.linear import lane
from safepallas.analysis.predicates import Negative, Predicate, both, dims_of, either, negation, values_of
from safepallas.errors import listing
from safepallas.ir.dims import ELEMENTWISE, MOVES, signature
from safepallas.ir.numerics import identity
from safepallas.ir.program import INT, Atom, Op, Shape, Var, const
from safepallas.masking.facts import Count, Extents, Facts, extents, meet, real
from safepallas.masking.lanewise import Lanewise, union

_SCATTERS = {
    "scatter-add": "sum",
    "scatter-sub": "sum",
    "scatter-mul": "prod",
    "scatter-min": "min",
    "scatter-max": "max",
}


def _crossing(found: Extents, axes: Iterable[int]) -> Extents:
    """The extents that matter to an op that combines along `axes`."""
    axes = set(axes)
    return {along: p for along, p in found.items() if (along | dims_of(p)) & axes or not along}


def _prefix_length(p: Predicate) -> tuple[int, Negative] | None:
    """If `p` says `position along one dimension < a scalar`, that dimension."""
    if isinstance(p, Negative) and len(dims := dims_of(p)) == 1 and p.value.split()[0] == lane(min(dims)):
        return min(dims), p
    return None


class Masker(Lanewise):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in ELEMENTWISE or op.name in MOVES or op.name == "gather" or not op.outputs:
            return super().default(op, *inputs)
        if op.name.replace("_", "-") in _SCATTERS or op.name == "scatter":
            return self._scatter(op, *inputs)
        for number, x in enumerate(op.inputs):
            if any(along - signature(op).dim_map(number).keys() for along in self.of(x).extents):
                self._refuse_unknown(op, self.of(x))
        return self._finish(op, inputs, [self.of(x) for x in op.inputs])

    def _refuse_unknown(self, op: Op, facts: Facts) -> None:
        self.refuse(
            f"{op.name if '`' in op.name else f'`{op.name}`'} gets absent lanes from {listing(sorted(facts.origins))}, and has no rule for them.",
            "Say what they hold with `load(other=)`, or keep the axis whole.",
        )

    def _remaining(self, found: Extents, kept: Mapping[int, int], before: Shape, after: Shape) -> Extents:
        """The extents of a result that keeps some dimensions and combines the rest."""
        gone = [dim for dim in range(len(before)) if dim not in kept]
        return extents(
            (
                {kept[dim] for dim in along if dim in kept},
                self.lanes.relabel(self.lanes.somewhere(p, before, gone), kept, after),
            )
            for along, p in found.items()
            if not along or along & kept.keys()
        )

    def _finish(self, op: Op, inputs: Sequence[Atom], given: Sequence[Facts], **changes: object) -> list[Atom]:
        maps = [signature(op).dim_map(number) for number in range(len(given))]
        found = meet(
            *(self._remaining(f.extents, kept, x.shape, op.output.shape) for f, kept, x in zip(given, maps, op.inputs))
        )
        is_data = any(facts.data is not False for facts in given)
        result = Facts(
            extents=found,
            data=is_data and real(found),
            data_dims=frozenset(
                kept[d] for f, kept in zip(given, maps) for d in f.data_dims & kept.keys() if f.data is not False
            ),
            origins=union(facts.origins for facts in given),
            filled=frozenset(kept[d] for facts, kept in zip(given, maps) for d in facts.filled & kept.keys()),
            widths=union(facts.widths for facts in given),
            uniform=bool(given or op.name == "iota") and all(facts.uniform for facts in given),
        )
        self.facts.update(dict.fromkeys(op.outputs, replace(result, **changes)))  # type: ignore[arg-type]
        return self.copy(op, inputs)

    def _neutral(self, x: Atom, where: Predicate, kind: str) -> Atom:
        return self.masked(x, where, identity(kind, x.dtype), f"a {kind} skips absent lanes")

    def _count(self, found: Extents, shape: Shape, axes: Sequence[int]) -> Atom:
        """How many lanes along `axes` are real, as an array without those dimensions."""
        b, prefixes = self.b, [_prefix_length(p) for p in found.values()]
        lengths = {dim: p for dim, p in filter(None, prefixes) if dim in axes}
        if len(lengths) < len(found):
            return b.reduce("sum", b.convert(self.lanes.mask(real(found), shape), INT), axes)
        total: Atom = const(math.prod(shape[dim] for dim in axes if dim not in lengths))
        for dim, p in lengths.items():
            total = b.mul(total, b.clamp(self.lanes.integer(-p.value.split()[1]), 0, shape[dim]))
        return b.broadcast(total, tuple(size for dim, size in enumerate(shape) if dim not in axes))

    def on_reduce(self, op: Op, x: Atom) -> list[Atom]:
        facts, axes, kind = self.of(op.inputs[0]), op.params["axes"], op.params["kind"]
        crossing, over_fill = _crossing(facts.extents, axes), bool(facts.filled & set(axes))
        x = self._neutral(x, real(crossing), kind)
        if kind != "sum" or not (crossing or over_fill or facts.widths):
            return self._finish(op, [x], [facts])
        width, parallel = math.prod(x.shape[dim] for dim in axes), {a.id for a in self.program.axes if a.parallel}
        stepwise = any(
            (ids := self.lanes.scalars.ids(var)) is None or ids - parallel for var in values_of(real(crossing))
        )
        count = Count(self._count(crossing, x.shape, axes), width, over_fill, stepwise)
        shortened = [x.shape[dim] for dim in union(crossing) if dim in axes]
        widths = facts.widths | ({width, *shortened} if shortened else set())
        widths |= {facts.count.width * width} if facts.count else set()
        return self._finish(op, [x], [facts], count=count if crossing or over_fill else None, widths=widths)

    def on_arg_reduce(self, op: Op, x: Atom) -> list[Atom]:
        b, facts, [axis], kind = self.b, self.of(op.inputs[0]), op.params["axes"], op.params["kind"]
        present = real(_crossing(facts.extents, [axis]))
        x = self._neutral(x, present, kind)
        [index] = self._finish(op, [x], [facts])
        if present is True or _prefix_length(present):
            return [index]
        # If every real lane holds the neutral value, an absent lane before them would win the tie.
        first = b.reduce(
            "min", b.select(self.lanes.mask(present, x.shape), b.iota(x.shape, axis), x.shape[axis]), [axis]
        )
        first = b.convert(b.apply("rem", first, x.shape[axis]), index.dtype)
        return [b.select(b.equal(b.reduce(kind, x, [axis]), identity(kind, x.dtype)), first, index)]

    def on_cumulate(self, op: Op, x: Atom) -> list[Atom]:
        facts, axis = self.of(op.inputs[0]), op.params["axis"]
        x = self._neutral(x, real(_crossing(facts.extents, [axis])), op.params["kind"])
        self.facts[op.output] = replace(
            facts, scanned=frozenset(() if op.params["reverse"] else [axis]), updates={}, count=None
        )
        return self.copy(op, [x])

    def _ranked(self, op: Op, outputs: Sequence[Atom], facts: Facts, from_end: bool) -> list[Atom]:
        """Gives the results of a sort their extents: the real lanes are now together."""
        axis, before, shape = op.params["axis"], op.inputs[0].shape, op.output.shape
        crossing = {along: p for along, p in _crossing(facts.extents, [axis]).items() if along}
        others = [dim for dim in range(len(shape)) if dim != axis]
        count = self.b.broadcast(self._count(crossing, before, [axis]), shape, others)
        place = self.b.sub(shape[axis] - 1, self.b.iota(shape, axis)) if from_end else self.b.iota(shape, axis)
        ranked = self.lanes.truth(self.b.less(place, count))
        found = meet(
            {along: p for along, p in facts.extents.items() if along not in crossing}, {frozenset({axis}): ranked}
        )
        result = replace(facts, extents=found, data=facts.data is not False and real(found), updates={}, count=None)
        self.facts.update(dict.fromkeys(op.outputs, result))
        empty = self.lanes.mask(negation(ranked), shape)
        return (
            [self.b.apply("mark", x, empty, kind="padding", short=facts.origins) for x in outputs]
            if crossing
            else list(outputs)
        )

    def on_sort(self, op: Op, *operands: Atom) -> list[Atom]:
        given, axis = [self.of(x) for x in op.inputs], op.params["axis"]
        facts = replace(
            given[0], extents=meet(*(one.extents for one in given)), origins=union(one.origins for one in given)
        )
        present = real({along: p for along, p in _crossing(facts.extents, [axis]).items() if along})
        if present is True:
            return self._ranked(op, self.copy(op, operands), facts, False)
        if op.params["quantile"]:
            self.refuse(
                f"a median or quantile takes the block's width for a count, and {listing(sorted(facts.origins))} has absent lanes.",
                "Keep the axis whole, or sort and index with `valid_shape`; `jnp.mean` counts real lanes by itself.",
            )
        lost = either(*(self.dropped(one, other) for one in given for other in given if one is not other))
        operands = (self.mark_lost(operands[0], lost, given), *operands[1:])
        flipped, mask = op.params["flipped"], self.lanes.mask(present, op.output.shape)
        cleaned = [self.masked(x, present, const(0, x.dtype), "a sort puts absent lanes last") for x in operands]
        key = self.b.convert(mask if flipped else self.b.negate(mask), INT)
        keyed = replace(
            op, outputs=(Var(key.shape, INT), *op.outputs), params={**op.params, "keys": op.params["keys"] + 1}
        )
        return self._ranked(op, self.copy(keyed, [key, *cleaned])[1:], facts, flipped)

    def on_top_k(self, op: Op, x: Atom) -> list[Atom]:
        facts = self.of(op.inputs[0])
        present = real({along: p for along, p in _crossing(facts.extents, [op.params["axis"]]).items() if along})
        if present is not True and not _prefix_length(present):
            self._refuse_unknown(op, facts)
        return self._ranked(op, self.copy(op, [self._neutral(x, present, "max")]), facts, False)

    def on_dot(self, op: Op, *operands: Atom) -> list[Atom]:
        given, labels, masked = [self.of(x) for x in op.inputs], signature(op).inputs, []
        contracted = op.params["dimension_numbers"][0]
        own = [{a: p for a, p in _crossing(facts.extents, axes).items() if a} for facts, axes in zip(given, contracted)]
        for side, x in enumerate(operands):
            shared = {
                dim: labels[side].index(label) for dim, label in enumerate(labels[1 - side]) if label in labels[side]
            }
            # The other operand's absent lanes are masked here too, since zero times infinity is NaN.
            theirs = replace(
                given[1 - side], extents=self._remaining(own[1 - side], shared, operands[1 - side].shape, x.shape)
            )
            x = self.mark_lost(x, self.dropped(given[side], theirs), [theirs])
            masked.append(self._neutral(x, both(real(own[side]), real(theirs.extents)), "sum"))
        batch = [
            {a: p for a, p in f.extents.items() if a and a <= set(dims)}
            for f, dims in zip(given, op.params["dimension_numbers"][1])
        ]
        [out] = self._finish(op, masked, given)
        sides = [
            replace(f, extents=self._remaining(one, signature(op).dim_map(n), op.inputs[n].shape, out.shape))
            for n, (f, one) in enumerate(zip(given, batch))
        ]
        sides = [
            replace(f, data=f.data is not False and real(f.extents), data_dims=self.of(op.output).data_dims)
            for f in sides
        ]
        return [self.mark_lost(out, either(self.dropped(*sides), self.dropped(*sides[::-1])), sides)]

    def _scatter(self, op: Op, x: Atom, indices: Atom, updates: Atom) -> list[Atom]:
        target, index_facts, new = given = [self.of(x) for x in op.inputs]
        numbers, kind = op.params["dimension_numbers"], _SCATTERS.get(op.name.replace("_", "-"))
        batch = dict(enumerate(dim for dim in range(len(updates.shape)) if dim not in numbers.update_window_dims))
        present = both(
            real(new.extents), real(self._remaining(index_facts.extents, batch, indices.shape, updates.shape))
        )
        found = target.extents
        if kind:
            indices = self.masked(
                indices, real(index_facts.extents), const(0, indices.dtype), "a scatter skips absent indices"
            )
            updates = self._neutral(updates, present, kind)
        elif index_facts.extents:
            self._refuse_unknown(op, index_facts)
        elif found or new.extents:
            masks = self.lanes.mask(real(found), x.shape), indices, self.lanes.mask(present, updates.shape)
            [moved] = self.b.append(replace(op, inputs=masks, outputs=(Var(x.shape, masks[0].dtype),)))
            found = {union(found) or frozenset(range(len(x.shape))): self.lanes.flag(moved)}
        origins = union(facts.origins for facts in given)
        self.facts[op.output] = Facts(found, origins=origins, widths=target.widths | new.widths, uniform=False)
        return self.copy(op, [x, indices, updates])
