"""Draws the outputs that are built up in scratch, across the steps of the sequential axes."""

import math
from dataclasses import replace

from fuzz.outputs import Outputs, at, under
from fuzz.values import SMALL, Value, derived, numeric


def _spread(text):
    return f"{text}[..., None]"


class Carries(Outputs):
    def scratch(self, stem, axes, dtype, start, depth, **options):
        """A scratch that starts afresh whenever one of the outer `depth` sequential axes moves."""
        ref = self.new_ref(stem, "Scratch", axes, dtype, **options)
        if depth or self.chance(0.2):
            number = "-jnp.inf" if start == -math.inf else start
            self.before += under(at("first", self.draft.sequential[depth:]), f"reset({ref.name}, {number})")
        else:
            ref.init = start
        return ref

    def finish(self, axes, v, depth):
        """Stores a value to a new output at the last step for its block."""
        out = self.output(axes, v)
        self.after += under(at("last", self.draft.sequential[depth:]), f"store({out.name}, {v.text})")

    def staged(self):
        """One accumulator, which may be as wide as a sequential axis."""
        draft, widest = self.draft, self.body.pick()
        own = [axis for axis in self.axes if set(self.dims([axis])) & set(widest.dims)]
        kept = self.layout(depth := self.depth(spare=1))
        wide = [axis for axis in own if axis not in kept and not self.guard and self.chance(0.7)]
        wide = tuple(wide[:1] if self.is_sparse else wide)
        v = numeric(self.total(axes := self.shuffled([*kept, *wide]), widest), SMALL)
        scratch = self.scratch("acc", axes, v.dtype, self.rng.choice([0, 1, -9]), depth, wide=wide)
        self.update(scratch, v, may_skip=not wide)
        held = replace(self.accumulated(v), text=f"everything({scratch.name})")
        for axis in reversed(range(len(held.dims))):
            if held.dims[axis].label in wide and self.chance(0.3):
                text = f"{held.text}.mean({axis})"
                held = derived(text, held.along(axis), held.bound, held, dtype="float32", exact=False)
        result = numeric(self.body.fitted(held, self.dims(kept)), math.inf)
        self.finish(kept, replace(result, bound=result.bound * math.prod(draft.widths(wide).values())), depth)

    def _rows(self):
        """A depth, the axes of an output there, and a sequential axis to reduce."""
        depth = self.depth(spare=1)
        columns = list(self.draft.widths(self.draft.sequential[depth:]))
        return depth, self.layout(depth), columns and self.rng.choice(columns)

    def attention(self):
        """An online softmax: a running maximum that rescales a running sum, and perhaps a weighted one."""
        depth, rows, column = self._rows()
        if not column:
            return
        axes, head, lines = (*rows, column), self.new_axis(self.rng.randint(1, 4)), self.body.lines
        shared, self.body.unused = self.some(rows), [v for v in self.body.unused if not v.averaged]
        s = self.product((*rows, head), (*shared, column, head), axes) if self.chance(0.6) else self.fresh(axes)
        s = numeric(self.total(axes, s), 256, "float32")
        text = f"{s.text} * {8.5 / s.bound:.3}"
        if self.draft.typed and rows and self.chance(0.4):
            causal = f"{self.index(self.rng.choice(rows), s.dims)} >= {self.index(column, s.dims)}"
            text = f"jnp.where({causal}, {text}, -20.0)"
        starts = (-9.0, 1.0) if self.guard else (self.rng.choice([-math.inf, -1e30]), 0.0)
        top, mass = (self.scratch(stem, rows, "float32", x, depth).name for stem, x in zip("ml", starts))
        lines += [
            f"s = {text}",
            f"new = jnp.maximum({top}[...], s.max(-1))",
            f"p, scale = jnp.exp(s - {_spread('new')}), jnp.exp({top}[...] - new)",
            f"{mass}[...] = scale * {mass}[...] + p.sum(-1)",
            f"{top}[...] = new",
        ]
        result = Value(f"{top}[...] + jnp.log({mass}[...])", self.dims(rows), "float32", 100, exact=False)
        weighted = self.chance(0.7)
        if weighted:
            p = Value("p", s.dims, "float32", 1, exact=False)
            part = self.body.product(p, self.fresh((*shared, column, head)), self.dims((*rows, head)))
            acc = self.scratch("acc", (*rows, head), "float32", 0.0, depth).name
            lines.append(f"{acc}[...] = {_spread('scale')} * {acc}[...] + {part.text}")
            self.finish((*rows, head), replace(result, text=f"{acc}[...] / {_spread(f'{mass}[...]')}"), depth)
        if not weighted or self.chance(0.3):
            self.finish(rows, result, depth)

    def argmax(self):
        """A running maximum, and where it was found."""
        depth, rows, column = self._rows()
        if not column:
            return
        self.body.unused = [v for v in self.body.unused if v.exact]
        s = self.total((*rows, column), self.fresh((*rows, column)))
        best = self.scratch("best", rows, s.dtype, -9999, depth).name
        place = self.scratch("place", rows, "int32", -1, depth).name
        self.body.lines += [
            f"s = {s.text}",
            f"found = s.argmax(-1) + step('{column}') * {self.draft.block[column]}",
            f"{place}[...] = jnp.where(s.max(-1) > {best}[...], found, {place}[...])",
            f"{best}[...] = jnp.maximum({best}[...], s.max(-1))",
        ]
        self.finish(rows, replace(s, text=f"{place}[...]", dtype="int32"), depth)

    def running(self):
        """A scan along the innermost axis, which each step takes up from a carry."""
        draft, rng = self.draft, self.rng
        axes, column = self.layout(len(draft.sequential)), draft.sequential[-1]
        self.body.unused = [v for v in self.body.unused if not v.averaged]
        v = numeric(self.total(axes, self.fresh(axes)), SMALL)
        rows = [axis for axis in axes if axis != column]
        carry = self.scratch("carry", rows, v.dtype, rng.choice([0, 1, -9]), len(draft.sequential) - 1).name + "[...]"
        out = self.output(axes, replace(v, bound=(v.bound + 9) * draft.sizes[column])).name
        if draft.block[column] is None:
            step = rng.choice([f"{carry} + {v.text}", f"{v.text} - {carry}", f"jnp.maximum({carry} - 1, {v.text})"])
            lines = [f"{carry} = {step}", f"{out}[...] = {carry}"]
            return self.body.lines.extend(self.shuffled(lines))
        axis, reverse = list(draft.widths(axes)).index(column), draft.steps.get(column) == "reversed"
        kind, combine = rng.choice([("sum", "jnp.add"), ("sum", "jnp.add"), ("max", "jnp.maximum")])
        ends = [f"{combine}({carry}, s.{kind}({axis}))", f"y[{':, ' * axis}{0 if reverse else -1}]"]
        self.body.lines += [
            f"s = {v.text}",
            f"y = {combine}(lax.cum{kind}(s, {axis}, reverse={reverse}), jnp.expand_dims({carry}, {axis}))",
            f"{out}[...] = y",
            f"{carry} = {rng.choice(ends)}",
        ]
