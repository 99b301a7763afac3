"""The masking rules for means: a sum keeps count of its real lanes, and the division uses that count."""

import math
from collections.abc import Sequence
from dataclasses import replace

from safepallas.analysis.predicates import Predicate, dims_of, parts_of, prefix_dim, values_of
from safepallas.ir.program import INT, Atom, Const, Op, Shape, Var, const
from safepallas.masking.facts import Count, Extents, Facts, real, union
from safepallas.masking.sizes import Sizes


class Means(Sizes):
    def count(self, found: Extents, shape: Shape, axes: Sequence[int]) -> Atom:
        """How many lanes along `axes` are real, as an array without those dimensions."""
        b, lengths = self.b, {dim: p for p in found.values() if (dim := prefix_dim(p)) in axes and dim is not None}
        if len(lengths) < len(found):
            return b.reduce("sum", b.convert(self.lanes.mask(real(found), shape), INT), axes)
        total: Atom = const(math.prod(shape[dim] for dim in axes if dim not in lengths))
        for dim, p in lengths.items():
            total = b.mul(total, b.clamp(self.lanes.integer(-p.value.split()[1]), 0, shape[dim]))  # type: ignore[union-attr]
        return b.broadcast(total, tuple(size for dim, size in enumerate(shape) if dim not in axes))

    def summed(self, facts: Facts, skipped: Extents, shape: Shape, axes: Sequence[int]) -> Facts:
        """What a sum along `axes` knows of its count."""
        width, over_fill = math.prod(shape[dim] for dim in axes), bool(facts.filled & set(axes))
        shortened = [shape[dim] for dim in union(skipped) if dim in axes]
        widths = facts.widths | ({width, *shortened} if shortened else set())
        widths |= {facts.count.width * width} if facts.count else set()
        if not (skipped or over_fill):
            return Facts(widths=widths, averaged=facts.averaged)
        count = Count(self.count(skipped, shape, axes), width, real(skipped), shape, over_fill)
        return Facts(count=count, widths=widths, averaged=facts.averaged)

    def on_div(self, op: Op, x: Atom, divisor: Atom) -> list[Atom]:
        given = self.operands(op)
        if not (op.params.get("mean") and (count := given[0].count)):
            return self.elementwise(op, (x, divisor), given)
        if isinstance(divisor, Const):
            divisor = self._real_count(divisor, count)
        elif not given[1].widths:
            divisor = self._real_weight(divisor, count.present, count.shape)
        averaged = union(frozenset(values_of(part)) for part in parts_of(count.present) if dims_of(part))
        return self.elementwise(op, (x, divisor), given, widths=frozenset(), averaged=averaged)

    def on_share(self, op: Op, x: Atom) -> Atom:
        self.facts[op.output] = self.of(op.inputs[0])
        return x

    def _real_count(self, divisor: Const, count: Count) -> Atom:
        if count.over_fill and self.program.typed:
            self.refuse(
                "this mean runs over an axis whose padding was filled, so it would count the fill.",
                "Take the mean of the plain load, which counts real lanes only, or divide a sum by `valid_shape`.",
            )
        self.changed |= count.present is not True
        lanes = self.b.convert(count.lanes, divisor.dtype)
        correction = Const(divisor.value - divisor.dtype.type(count.width))  # a variance's degrees of freedom
        return self.b.apply("max", self.b.add(lanes, correction), 0) if correction.value else lanes

    def _real_weight(self, total: Atom, present: Predicate, shape: Shape) -> Atom:
        """Sums a mean's `where=` or `weights=` again, over the lanes that the mean's own sum kept."""
        op = self.b.definitions.get(total)  # type: ignore[arg-type]
        if op and op.name in ("convert", "sub", "broadcast", "reshape"):
            first = self._real_weight(op.inputs[0], present, shape)
        elif op and op.name == "reduce" and all(op.inputs[0].shape[dim] == shape[dim] for dim in dims_of(present)):
            first = self.neutral(op.inputs[0], present, "sum")
        else:
            self.refuse("the weights of this mean would count absent lanes.", "Give them the shape of the values.")
            return total
        return self.b.append(replace(op, inputs=(first, *op.inputs[1:]), outputs=(Var(total.shape, total.dtype),)))[0]
