"""Draws the ways in which a kernel's values reach its outputs."""

from dataclasses import replace

from fuzz.inputs import Inputs
from fuzz.values import SMALL, alike, derived, numeric

BINS = 5
NARROW = ["bfloat16", "float16", "int8", "bool"]


def under(condition, *lines):
    return [f"@sp.when({condition})", "def _():", *(f"    {line}" for line in lines)] if condition else list(lines)


def at(end, axes):
    return " & ".join(f"is_{end}('{axis}')" for axis in axes)


class Outputs(Inputs):
    """Each rule adds outputs and the lines that write them. One that does not suit the grid adds nothing."""

    def __init__(self, seed):
        super().__init__(seed)
        self.before, self.after = [], []
        """The lines that run in every step, on either side of those that `guard` may skip."""
        self.guard = None

    @property
    def is_sparse(self):
        return bool(self.guard or set(self.draft.steps.values()) - {"reversed"})

    def layout(self, depth):
        """The axes of an output that has the outer `depth` sequential ones, so that its blocks are visited in turn."""
        draft, lacking = self.draft, self.draft.sequential[depth:]
        return self.shuffled([a for a in self.axes if a not in lacking and (a in draft.block or self.chance(0.6))])

    def depth(self, spare=0):
        return self.rng.choice([0, self.rng.randint(0, len(self.draft.sequential) - spare)])

    def output(self, axes, v, filled=False):
        """A new output for values like `v`."""
        kind, init = "Out", None
        if filled or self.is_sparse:
            kind, init = ("InOut", None) if self.chance(0.3) else ("Out", self.rng.choice([0, 1, -9]))
        init = bool(init) if v.dtype == "bool" and init is not None else init
        return self.new_ref("o", kind, axes, v.dtype, init, tolerance=0 if v.exact else 2e-6 * v.bound + 1e-4)

    def total(self, axes, *values):
        """The sum of `values` and those that nothing has used, fitted to the axes."""
        values, self.body.unused = [*values, *self.body.unused] or [self.body.pick()], []
        return self.summed(self.dims(axes), values)

    def summed(self, dims, values):
        parts = alike(*(self.body.fitted(v, dims) for v in values))
        text = " + ".join(part.text for part in parts)
        return numeric(derived(f"({text})", dims, sum(part.bound for part in parts), *parts))

    def narrowed(self, v):
        if not (v.exact and self.chance(0.2)):
            return v
        v, dtype = numeric(v, SMALL), self.rng.choice(NARROW)
        return replace(v, text=f"cast({v.text}, '{dtype}')", dtype=dtype)

    def accumulated(self, v):
        """What an accumulator of `v` may come to hold."""
        return replace(v, bound=(v.bound + 17) * self.draft.programs)

    def update(self, ref, v, may_skip=True):
        rng, old = self.rng, f"{ref.name}[...]"
        forms = [f"jnp.maximum({old}, {v.text})", f"jnp.minimum({v.text}, {old})"][: rng.randint(1, 2)]
        if v.dtype == "bool":
            forms += [f"{old} {sign} {v.text}" for sign in "|&^"]
        elif v.dtype not in NARROW and not v.averaged:
            forms += [f"{old} + {v.text}"] * 5 + [f"{v.text} - {old}", f"{old} + {v.text} + 1"]
            forms += [f"({old} + {old} + {v.text}) % 17"] if v.exact else []
        condition = (
            rng.choice([self.on_ids, self.on_ids, self.body.condition])() if may_skip and self.chance(0.25) else ""
        )
        self.body.lines += under(condition, f"{old} = {rng.choice(forms)}")

    def through_table(self, ref, order):
        """Sometimes lets a table place the output's rows."""
        draft = self.draft
        own = [axis for axis in draft.sequential if axis in ref.axes]
        if draft.typed and own and draft.block[a := own[-1]] is None and self.chance(0.5):
            axis = self.new_axis(size := draft.sizes[a] + 2 if order == "distinct" else 3)
            ref.kind, ref.init, t = "InOut", None, self.table([a], 0, size, order)
            ref.axes, ref.window = tuple(axis if x == a else x for x in ref.axes), {axis: f"lambda {a}, {t}: {t}[{a}]"}

    # Rules

    def stored(self):
        v = self.narrowed(self.total(axes := self.layout(len(self.draft.sequential))))
        self.through_table(out := self.output(axes, v), "distinct")
        self.body.lines.append(f"store({out.name}, {v.text})")

    def updated(self):
        v = self.narrowed(self.total(axes := self.layout(self.depth())))
        self.through_table(out := self.output(axes, self.accumulated(v), filled=True), "sorted")
        self.update(out, v)

    def histogram(self):
        v = self.body.pick(lambda v: v.exact and v.dims and not v.averaged)
        if not (self.draft.typed and v):
            return
        weight = self.summed(v.dims, [w for w in self.body.unused if w.exact] or [v])
        kinds = ["GmemInOut"] + ["InOut"] * (len(self.draft.sequential) == len(self.draft.block))
        out = self.new_ref("o", self.rng.choice(kinds), [self.new_axis(BINS)], "int32")
        bins, weight = numeric(v, dtype="int32").text, numeric(weight, dtype="int32").text
        self.body.lines.append(f"{out.name}.at[{bins} % {BINS}].atomic_{self._combiner('int32')}({weight})")

    def _combiner(self, dtype):
        return self.rng.choice(["add"] * 4 + ["max", "min"] + ["and", "or", "xor"] * (dtype == "int32"))

    def atomic(self):
        """As in a split-K product: programs that may be parallel combine their parts in one output."""
        draft, in_place = self.draft, self.draft.typed and self.chance(0.75)
        axes = self.some(self.axes) if in_place else self.layout(self.depth())
        inner = self.rng.choice([axis for axis in self.axes if axis not in axes] or [self.new_axis(2)])
        cut = self.rng.randint(0, len(axes))
        v = self.total(axes, self.product((*axes[:cut], inner), (inner, *axes[cut:]), axes))
        if v.averaged:
            v = self.product((*axes, inner), (inner,), axes)
        out, function = self.output(axes, self.accumulated(v), filled=True), f"sp.atomic_{self._combiner(v.dtype)}"
        if not in_place:
            return self.body.lines.append(f"{function}({out.name}, {v.text})")
        out.kind = "Gmem" + out.kind
        windows = {a: f"sp.ds(step('{a}') * {n}, {n})" if n else f"step('{a}')" for a, n in draft.block.items()}
        index = [self.index(a, v.dims) for a in axes] if self.chance(0.4) else [windows.get(a, ":") for a in axes]
        self.body.lines.append(f"{function}({out.name}.at[{', '.join(index) or '...'}], {v.text})")

    def product(self, left, right, kept):
        """The contraction of two new inputs."""
        return self.body.product(self.fresh(left), self.fresh(right), self.dims(kept))
