"""The masking rules for ops that move lanes. Absence moves with its lane."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from safepallas.analysis.moves import move, moved_inputs, repack, reshape_groups, unit_destinations
from safepallas.analysis.predicates import Predicate, both, dims_of, either, negation, parts_of
from safepallas.ir.dims import MOVES, signature
from safepallas.ir.program import Atom, Op, Var
from safepallas.masking.facts import Dims, Extents, Facts, Update, extents, meet, real, renumber, union
from safepallas.masking.lanewise import Lanewise


def _destinations(op: Op) -> Callable[[int], Iterable[int]]:
    """The dimensions of a move's output that one of its input's becomes."""
    if op.name == "reshape":
        groups = {dim: new for old, new in reshape_groups(op.inputs[0].shape, op.output.shape) for dim in old}
        # A squeeze is how a row is picked, and a row past the edge is absent as a whole.
        groups |= unit_destinations(op.inputs[0].shape, op.output.shape) if op.params.get("merges") else {}
        return lambda dim: groups.get(dim, ())
    if op.name in ("broadcast", "transpose", "gather"):
        moved = signature(op).dim_map(0)
        picked = [d for d in range(len(op.output.shape)) if op.name == "gather" and d not in moved.values()]
        return lambda dim: [moved[dim]] if dim in moved else picked
    return lambda dim: [dim]


class Moving(Lanewise):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        return self._move(op, inputs) if op.name in MOVES or op.name == "gather" else super().default(op, *inputs)

    def on_bitcast(self, op: Op, x: Atom) -> Atom:
        """A word that packs real lanes with absent ones is absent, and its real lanes are lost."""
        facts, [out] = self.of(op.inputs[0]), self.copy(op, [x])
        found = {along: negation(repack(self.lanes, op, negation(p))) for along, p in facts.extents.items()}
        data = repack(self.lanes, op, facts.data)
        self.facts[op.output] = replace(facts, extents=found, data=both(data, real(found)), updates={}, count=None)
        packs = out.dtype.itemsize > x.dtype.itemsize
        return self.mark_lost(out, packs and both(data, negation(real(found))), [facts])

    def _is_joined(self, x: Atom) -> bool:
        return any(op.name == "concatenate" and x in op.inputs for op in self.program.definitions.values())

    def _aligned(self, op: Op, indices: Atom) -> tuple[Atom, dict[int, int]] | None:
        """A gather's indices before `take_along_axis` took out their dimensions of size 1, and where each now lies."""
        maker = self.program.definitions.get(indices)  # type: ignore[arg-type]
        if op.name != "gather" or not maker or maker.name != "reshape" or indices.shape[-1] != 1:
            return None
        [x], places = maker.inputs, signature(op).dim_map(1).values()
        spread = tuple(size if dim in places else 1 for dim, size in enumerate(op.output.shape))
        return (x, {dim: dim for dim in range(len(spread))}) if x.shape == spread else None

    def _followed(self, op: Op, given: Sequence[Facts], along: Dims, parts: list[Predicate]) -> Predicate:
        """Moves one extent. A row that is absent stays so, whatever constant is joined or padded on to it."""
        spanned = along | union(map(dims_of, parts))
        if op.name == "pad" and parts[1] is True:
            config = tuple(own if dim in spanned else (0, 0, 0) for dim, own in enumerate(op.params["config"]))
            if not any(map(any, config)):
                return parts[0]
            sizes = zip(op.output.shape, op.inputs[0].shape)
            shape = tuple(new if dim in spanned else old for dim, (new, old) in enumerate(sizes))
            op = replace(op, outputs=(Var(shape, op.output.dtype),), params={"config": config})
        elif op.name == "concatenate" and along and op.params["axis"] not in spanned:
            others = either(*(p for p in parts if p is not True))
            own = (along & (self.lanes.varying(x) | f.data_dims | f.filled) for x, f in zip(op.inputs, given))
            parts = [others if p is True and not dims else p for p, dims in zip(parts, own)]
        return move(self.lanes, op, parts)

    def _move(self, op: Op, inputs: Sequence[Atom]) -> list[Atom]:
        outputs, number = self.copy(op, inputs), moved_inputs(op)
        given, steering = [self.of(x) for x in op.inputs[:number]], [self.of(x) for x in op.inputs[number:]]
        # Masks are moved by the real indices alone, so that they never depend on padding themselves.
        aims = (
            self.b.select(self.lanes.mask(real(f.extents), x.shape), x, 0) for f, x in zip(steering, inputs[number:])
        )
        new, to, first = replace(op, inputs=(*inputs[:number], *aims)), _destinations(op), given[0]
        joined = {op.params["axis"]} if op.name == "concatenate" else set()

        def follow(many: Sequence[Extents]) -> Extents:
            pairs = []
            for along in dict.fromkeys(along for one in many for along in one):
                p = self._followed(new, given, along, [one.get(along, True) for one in many])
                target = renumber(along, to)
                for part in parts_of(p) if op.name == "reshape" else [p]:  # a split may undo a merge
                    narrower = target & dims_of(part) if op.name == "reshape" else target
                    pairs.append(((narrower or target) if along else dims_of(p) & joined, part))
            return extents(pairs)

        found = follow([facts.extents for facts in given])
        if op.name == "slice" and first.scanned and self._is_joined(op.output):  # as in a roll, which only moves lanes
            outputs = [self.mark_absent(outputs[0], negation(real(found)), first)]
        elif op.name == "slice":  # the last lane of a running total is the total
            totals = {d for d in first.scanned if op.params["starts"][d] == op.inputs[0].shape[d] - 1}
            found = {along: p for along, p in found.items() if not along or not along <= totals}
        for x in op.inputs[number:]:
            x, kept = self._aligned(op, x) or (x, signature(op).dim_map(number))
            picks = [dim for dim in range(len(x.shape)) if dim not in kept]
            for along, p in self.of(x).extents.items():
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
            moved = replace(new, inputs=(count.lanes,), outputs=(Var(op.output.shape, count.lanes.dtype),))
            count = replace(count, lanes=self.b.append(moved)[0])
        reshaped = first.updates.items() if op.name == "reshape" else ()
        self.facts[op.output] = Facts(
            extents=found,
            data=data,
            data_dims=renumber(union(facts.data_dims for facts in given), to) | joined,
            origins=union(facts.origins for facts in (*given, *steering)),
            filled=renumber(union(facts.filled for facts in given), to),
            updates={view: Update(u.old, follow([u.others]), renumber(u.touches, to)) for view, u in reshaped},
            count=count,
            widths=union(facts.widths for facts in given),
            averaged=union(facts.averaged for facts in given),
            from_mask=any(facts.from_mask for facts in given),
            uniform=all(facts.uniform for facts in (*given, *steering)),
        )
        return outputs
