"""Draws a kernel's grid, tables and inputs, and the conditions under which its steps are skipped."""

import math
import random
from dataclasses import replace

from fuzz.drafts import Draft, Ref
from fuzz.values import Dim, Statements, Value, derived, numeric

DTYPES = ["float32"] * 4 + ["int32"] * 3 + ["bfloat16", "float16", "int8", "uint8", "bool"]
MOST_PROGRAMS = 300


def _grid(rng, seed):
    sizes, block, typed, batch = {}, {}, rng.random() < 0.75, ()
    for axis in rng.sample("MNK", rng.choice([1, 2, 2, 2, 3])):
        width = rng.choice([1, 2, 3, 4, 4, 5, 6, 8, 8, 9, None, None])
        sizes[axis] = rng.choice([rng.randint(1, 6), rng.randint(5, 14)])
        if rng.random() < 0.85:
            block[axis] = width
            sizes[axis] = rng.choice([sizes[axis]] * 2 + [rng.randint(15, 50), (width or 1) * rng.randint(1, 7)])
    if typed and len(sizes) < 3 and rng.random() < 0.15:
        batch = rng.choice([(), (3,), (5,), (2, 3), (1, 2), (2, 1, 2)])
        sizes["batch"], block = math.prod(batch), {"batch": rng.choice([None, None, 2, 4]), **block}
    draft = Draft(seed, typed, sizes, block, [axis for axis in block if rng.random() < 0.5], batch=batch)
    return draft if draft.programs <= MOST_PROGRAMS else _grid(rng, seed)


class Inputs:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.draft = _grid(self.rng, seed)
        self.axes = list(self.draft.sizes)
        """The axes of the problem, without those that only a window or a table has."""
        self.body = Statements(self.rng, self.draft.typed)

    def chance(self, p):
        return self.rng.random() < p

    def some(self, axes, least=0):
        return tuple(self.rng.sample(list(axes), self.rng.randint(least, len(axes))))

    def shuffled(self, axes):
        return self.some(axes, len(axes))

    def dims(self, axes):
        return tuple(Dim(axis, width) for axis, width in self.draft.widths(axes).items())

    def new_axis(self, size):
        self.draft.sizes[axis := f"P{len(self.draft.sizes)}"] = size
        return axis

    def new_ref(self, stem, kind, axes, dtype, init=None, **options):
        self.draft.refs.append(ref := Ref(f"{stem}{len(self.draft.refs)}", kind, tuple(axes), dtype, init, **options))
        return ref

    def table(self, axes, low, high, order="any"):
        return self.new_ref("t", "SmemIn", axes, "int32", entries=(order, low, high)).name

    # Steps

    def draw_steps(self):
        draft, rng = self.draft, self.rng
        for axis in draft.sequential if draft.typed else ():
            outer, count = list(draft.grid)[: list(draft.grid).index(axis)], draft.grid[axis]
            parallel, chance = [other for other in outer if other not in draft.sequential], rng.random()
            if chance < 0.12:
                draft.steps[axis] = "reversed"
            elif chance < 0.2 and outer:
                draft.steps[axis] = "lambda {0}: (0, {0} + 1)".format(rng.choice(outer))
            elif chance < 0.3 and parallel:
                a, t = (by := rng.choice(parallel)), self.table([by], -1, count + 2)
                ends = rng.choice([f"0, {t}[{a}]"] * 2 + [f"{t}[{a}], {count}", f"{t}[{a}] - 1, {t}[{a}] + 1"])
                draft.steps[axis] = f"lambda {a}, {t}: ({ends})"
            elif chance < 0.33:
                draft.steps[axis] = f"lambda: ({rng.randint(0, 1)}, {rng.randint(1, count)})"

    def on_ids(self):
        """A condition on the program's ids."""
        rng, block = self.rng, self.draft.block
        if not block:
            return "True"
        a, b = rng.choice(self.draft.sequential or list(block)), rng.choice(list(block))
        if self.chance(0.12):
            return f"{self.table([b], 0, self.draft.grid[a] + 1)}[step('{b}')] > step('{a}')"
        forms = [f"step('{b}') != {rng.randint(0, 2)}", f"step('{a}') < {rng.randint(1, 4)}", f"is_first('{a}')"]
        if a != b:
            causal = f"step('{a}') * {block[a] or 1} < (step('{b}') + 1) * {block[b] or 1}"
            forms += [causal, causal, f"step('{a}') <= step('{b}')", f"(step('{a}') + step('{b}')) % 2 == 0"]
        return rng.choice(forms)

    # Loads

    def fresh(self, axes):
        """The block of a new input."""
        ref = self.new_ref("x", "In", axes, self.rng.choice(DTYPES))
        return Value(f"{ref.name}[...]", self.dims(axes), ref.dtype, 7)

    def draw_inputs(self):
        layouts = [self.some(self.axes, 1) for _ in range(self.rng.choice([1, 1, 2, 2, 3]))]
        layouts += filter(None, [tuple(axis for axis in self.axes if not any(axis in own for own in layouts))])
        for axes in layouts:
            v = self.fresh(axes)
            self.body.add(self._load(self.draft.refs[-1], v))
        if self.draft.block and self.chance(0.1):
            axis = self.rng.choice(list(self.draft.block))
            self.body.add(Value(f"{self.table([axis], -7, 4)}[step('{axis}')]", (), "int32", 7))

    def _looked_up(self, ref, v):
        """Gives the ref a first axis on which a window lies."""
        draft, rng = self.draft, self.rng
        a, size, count = rng.choice(list(draft.block)), rng.randint(1, 7), rng.randint(1, 4)
        form = rng.choice(["group", "page", "page"] + ["offset", "list"] * draft.typed)
        if form == "group":
            size, function = -(-draft.grid[a] // count), f"lambda {a}: {a} // {count}"
        else:
            t = self.table([a, self.new_axis(count)] if form == "list" else [a], 0, size)
            places = {"page": "{0}[{1}]", "offset": "sp.ds({0}[{1}], {2})", "list": "[{0}[{1}, i] for i in range({2})]"}
            function = f"lambda {a}, {t}: {places[form].format(t, a, count)}"
        axis = self.new_axis(size)
        ref.axes, ref.window = (axis, *ref.axes), {axis: function}
        return replace(v, dims=(Dim(axis, count), *v.dims)) if form in ("offset", "list") else v

    def _load(self, ref, v):
        draft, rng, chance = self.draft, self.rng, self.rng.random()
        if chance > 0.88 and draft.block:
            return self._looked_up(ref, v)
        if not v.dims:
            return v
        dim = v.dims[axis := rng.randrange(len(v.dims))]
        if chance < 0.06:
            size = rng.randint(1, dim.width)
            part = numeric(replace(v, text=f"{ref.name}[{':, ' * axis}sp.ds(i * {size}, {size})]"))
            start = f"jnp.zeros_like({numeric(v).text}.sum({axis}))"
            text = f"lax.fori_loop(0, {-(-dim.width // size)}, lambda i, c: c + ({part.text} + 1).sum({axis}), {start})"
            return derived(text, v.along(axis), 8 * dim.width, part)
        if chance < 0.13 and draft.typed:
            text = rng.choice(["{0}.load(other={1})", "jnp.where({0}.mask, padded({0}), {1})"])
            dims = [replace(dim, label=f"filled({dim.label})", filled=True) for dim in v.dims]
            return derived(text.format(ref.name, True if ref.dtype == "bool" else 1), dims, 7, v)
        if chance < 0.21 and draft.typed and (a := dim.label) in draft.block:
            before, after = rng.randint(0, 2), rng.randint(0, 2)
            ref.window = {a: f"lambda {a}: sp.ds({a} * {dim.width} - {before}, {dim.width + before + after})"}
            dim = Dim(f"{a}-{before}+{after}", dim.width + before + after, prefix=not before)
            return replace(v, dims=v.along(axis, dim))
        if chance < 0.29 and draft.typed:
            v, index = numeric(v), self.index(dim.label, v.dims)
            return replace(v, text=f"({v.text} + {index})", bound=v.bound + draft.sizes[dim.label])
        return v

    def index(self, axis, dims):
        """The block's positions along an axis, shaped to broadcast against `dims`."""
        places = [":" if dim.label == axis else "None" for dim in dims]
        return f"sp.index('{axis}')" + (f"[{', '.join(places)}]" if ":" in places else "")
