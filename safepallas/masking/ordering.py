"""The masking rules for ops that put lanes where data says: sorts and scatters."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from jax.lax import GatherScatterMode

from safepallas.analysis.predicates import Predicate, both, either, negation, prefix_dim
from safepallas.errors import listing
from safepallas.ir.dims import is_plain_scatter
from safepallas.ir.numerics import identity
from safepallas.ir.program import BOOL, INT, Atom, Op, Var, const
from safepallas.masking.combining import Combining
from safepallas.masking.facts import Extents, Facts, meet, real, shortening, union

_KINDS = {"add": "sum", "sub": "sum", "mul": "prod", "min": "min", "max": "max"}


class Ordering(Combining):
    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        return self._scatter(op, *inputs) if op.name.startswith("scatter") else super().default(op, *inputs)

    def _ranked(self, op: Op, outputs: Sequence[Atom], facts: Facts, from_end: bool) -> list[Atom]:
        """Gives the results of a sort their extents: the real lanes are now together."""
        b, axis, before, shape = self.b, op.params["axis"], op.inputs[0].shape, op.output.shape
        short = shortening(facts.extents, [axis])
        count = b.broadcast(self.count(short, before, [axis]), shape, [d for d in range(len(shape)) if d != axis])
        place = b.sub(shape[axis] - 1, b.iota(shape, axis)) if from_end else b.iota(shape, axis)
        ranked = self.lanes.truth(b.less(place, count))
        others = {dim: dim for dim in range(len(shape)) if dim != axis}
        found = meet(
            {along: p for along, p in facts.extents.items() if along not in short},
            self._remaining(short, others, before, shape),  # a row that is absent throughout stays so
            {frozenset({axis}): ranked},
        )
        data = facts.data is not False and real(found)
        result = replace(facts, extents=found, data=data, scanned=frozenset(), updates={}, count=None)
        self.facts.update(dict.fromkeys(op.outputs, result))
        return [self.mark_absent(x, bool(short) and negation(ranked), facts) for x in outputs]

    def sorted(self, operands: Sequence[Atom], axis: int, keys: int) -> list[Atom]:
        outputs, params = tuple(Var(x.shape, x.dtype) for x in operands), {"axis": axis, "keys": keys}
        return list(self.b.append(Op("sort", tuple(operands), outputs, params, source=self.b.source)))

    def absent_last(self, operands: Sequence[Atom], present: Predicate, axis: int, keys: int) -> list[Atom]:
        """Sorts the lanes that fail `present` to the end."""
        absent = self.b.convert(self.b.negate(self.lanes.mask(present, operands[0].shape)), INT)
        return self.sorted([absent, *operands], axis, keys + 1)[1:]

    def _sorted(self, operands: Sequence[Atom], present: Predicate, axis: int, keys: int, first: bool) -> list[Atom]:
        """Sorts the absent lanes to the end, or with `first` to the start."""
        cleaned = [self.masked(x, present, const(0, x.dtype), "a sort puts absent lanes last") for x in operands]
        return self.absent_last(cleaned, negation(present) if first else present, axis, keys)

    def on_fill(self, op: Op, x: Atom, other: Atom) -> Atom:
        """A table that is searched must stay in order, so a fill that lies before real lanes is sorted to the end."""
        filled, axis = super().on_fill(op, x, other), op.params.get("sorted_along")
        if axis is None:
            return filled
        present = real(shortening(self.of(op.inputs[0]).extents, [axis]))
        return filled if present is True or prefix_dim(present) == axis else self.sorted([filled], axis, 1)[0]

    def lost_together(self, x: Atom, given: Sequence[Facts]) -> Atom:
        """Marks, on one of several values that move as one, the lanes where another is too short."""
        lost = either(*(self.dropped(one, other, x.shape) for one, other in permutations(given, 2)))
        return self.mark_lost(x, lost, given)

    def on_sort(self, op: Op, *operands: Atom) -> list[Atom]:
        given, axis, flipped = [self.of(x) for x in op.inputs], op.params["axis"], op.params["flipped"]
        origins = union(one.origins for one in given)
        facts = replace(given[0], extents=meet(*(one.extents for one in given)), origins=origins)
        operands = (self.lost_together(operands[0], given), *operands[1:])
        if (present := real(shortening(facts.extents, [axis]))) is True:
            return self._ranked(op, self.copy(op, operands), facts, False)
        if op.params["quantile"]:
            self.refuse(
                f"a median or quantile takes the block's width for a count, and {listing(sorted(origins))} has absent "
                "lanes.",
                "Keep the axis whole, or sort and index with `valid_shape`; `jnp.mean` counts real lanes by itself.",
            )
        return self._ranked(op, self._sorted(operands, present, axis, op.params["keys"], flipped), facts, flipped)

    def on_top_k(self, op: Op, x: Atom) -> list[Atom]:
        b, facts, axis = self.b, self.of(op.inputs[0]), op.params["axis"]
        present = real(shortening(facts.extents, [axis]))
        if present is not True and op.params.get("partition"):
            self.refuse(
                f"a partition takes the width for a count, and {listing(sorted(facts.origins))} has absent lanes.",
                "Use `jnp.sort` or `lax.top_k`, or say what the lanes hold with `load(other=)`.",
            )
        if present is True or prefix_dim(present) is not None:
            return self._ranked(op, self.copy(op, [self.neutral(x, present, "max")]), facts, False)
        # An absent lane could win a tie with a real one behind it, so this is a sort, read backwards.
        values, places = self._sorted([x, b.apply("neg", b.iota(x.shape, axis))], present, axis, 2, True)
        flipped = (b.emit("flip", [y], y.shape, y.dtype, axes=(axis,)) for y in (values, b.apply("neg", places)))
        return self._ranked(op, [b.slice(y, axis, 0, op.output.shape[axis]) for y in flipped], facts, False)

    def _unreached(self, op: Op) -> Extents:
        """The rows and columns of a scatter's result that run in lockstep with absent indices or updates."""
        (x, indices, updates), numbers = op.inputs, op.params["dimension_numbers"]
        rows = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
        batch = [dim for dim in range(len(updates.shape)) if dim not in numbers.update_window_dims]
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = zip(numbers.update_window_dims, (dim for dim in range(len(x.shape)) if dim not in dropped))
        columns = {own: dim for own, dim in windows if updates.shape[own] == x.shape[dim]}
        found = []
        for y, kept in (indices, rows), (updates, columns | {batch[own]: dim for own, dim in rows.items()}):
            short = {along: p for along, p in self.of(y).extents.items() if along and along <= kept.keys()}
            found.append(self._remaining(short, kept, y.shape, x.shape))
        return meet(*found)

    def _scatter(self, op: Op, x: Atom, indices: Atom, updates: Atom) -> list[Atom]:
        target, steering, new = given = [self.of(x) for x in op.inputs]
        lanes, params = self.lanes, dict(op.params)
        windows = params["dimension_numbers"].update_window_dims
        batch = dict(enumerate(dim for dim in range(len(updates.shape)) if dim not in windows))
        aimed = negation(lanes.somewhere(negation(real(steering.extents)), indices.shape, [len(indices.shape) - 1]))
        if aimed is not True:  # an index outside the array drops its update
            if params["mode"] == GatherScatterMode.CLIP:
                self.refuse_unknown(op, steering)
            params |= {"mode": GatherScatterMode.FILL_OR_DROP, "unique_indices": False, "indices_are_sorted": False}
            indices = self.masked(indices, aimed, identity("min", indices.dtype), "a scatter skips absent indices")
        op, found = replace(op, params=params), target.extents
        present = both(real(new.extents), lanes.relabel(aimed, batch, updates.shape))
        if op.name != "scatter":
            updates = self.neutral(updates, present, _KINDS[op.name[len("scatter_") :]])
        elif (found or new.extents) and is_plain_scatter(op):
            masks = lanes.mask(real(found), x.shape), indices, lanes.mask(present, updates.shape)
            [moved] = self.b.append(replace(op, inputs=masks, outputs=(Var(x.shape, BOOL),)))
            found = {union(found) or frozenset(range(len(x.shape))): lanes.flag(moved)}
        if target.uniform:  # as with an accumulator, a constant that has only been skipped is absent
            found = meet(found, self._unreached(op))
        self.facts[op.output] = Facts(
            found,
            data=both(target.data, real(found)),
            data_dims=target.data_dims,
            origins=union(facts.origins for facts in given),
            filled=target.filled,
            widths=target.widths | new.widths,
            uniform=all(facts.uniform for facts in given),
        )
        return self.copy(op, [x, indices, updates])
