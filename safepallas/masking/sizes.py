"""The masking rules for the marks that tracing leaves on functions of JAX that take a size from a shape."""

from dataclasses import replace

from safepallas.analysis.predicates import both
from safepallas.errors import listing
from safepallas.ir.program import Atom, Op
from safepallas.ir.widths import other_sizes
from safepallas.masking.facts import NO_DIMS, meet, real, shortening
from safepallas.masking.moving import Moving


class Sizes(Moving):
    def _applies(self, op: Op) -> bool:
        """With `if_width`, whether the last dimension is the block's width rather than a number that equals it."""
        if not op.params.get("if_width"):
            return True
        return "moves_with" in op.params if self.program.typed else op.output.shape[-1] not in other_sizes(self.program)

    def on_absent_like(self, op: Op, x: Atom, _: Atom) -> Atom:
        facts, like = map(self.of, op.inputs)
        if like.extents and self._applies(op):
            found = meet(facts.extents, like.extents)
            data, origins = both(facts.data, real(found)), facts.origins | like.origins
            facts = replace(facts, extents=found, data=data, origins=origins, updates={})
        self.facts[op.output] = facts
        return x

    def on_sized(self, op: Op, x: Atom, _: Atom) -> Atom:
        self.facts[op.output], like = map(self.of, op.inputs)
        if shortening(like.extents, [op.params["axis"]]) and self._applies(op):
            self.refuse(
                f"`{op.params['function']}` takes the block's width for a count of powers, and "
                f"{listing(sorted(like.origins))} has absent lanes.",
                "Keep the axis whole, or say what the lanes hold with `load(other=)`.",
            )
        return x

    def on_capped(self, op: Op, x: Atom, lanes: Atom) -> Atom:
        facts, count = map(self.of, op.inputs)
        self.facts[op.output] = replace(facts, extents=meet(facts.extents, count.extents), filled=NO_DIMS, updates={})
        return self.b.apply("min", x, lanes) if count.widths else x
