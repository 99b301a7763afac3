"""Draws a whole kernel: its axes, blocks, refs and body, and the arrays to call it on."""

import random
from dataclasses import dataclass, field, replace
from functools import reduce

import jax.numpy as jnp
import numpy as np

from fuzz.values import SMALL, Dim, Statements, Value, alike, derived, numeric

DTYPES = ["float32"] * 4 + ["int32"] * 3 + ["bfloat16", "float16", "int8", "uint8", "bool"]
BINS = 5


@dataclass
class Ref:
    name: str
    kind: str
    axes: tuple[str, ...]
    dtype: str
    init: int | None = None
    halo: tuple[str, int, int] | None = None
    """An axis, and how far the window reaches before and after the block."""


@dataclass
class Draft:
    seed: int
    typed: bool
    sizes: dict[str, int]
    block: dict[str, int | None]
    refs: list[Ref] = field(default_factory=list)
    backwards: list[str] = field(default_factory=list)
    source: str = ""
    tolerance: float = 0

    @property
    def output(self):
        return next(ref for ref in self.refs if "Out" in ref.kind)

    @property
    def sequential(self):
        return [axis for axis in self.block if axis not in self.output.axes]

    @property
    def grid(self):
        """The number of blocks along each tiled axis, outermost first."""
        order = sorted(self.block, key=self.sequential.__contains__)
        return {axis: -(-self.sizes[axis] // (self.block[axis] or 1)) for axis in order}

    def shape(self, ref):
        return tuple(self.sizes[axis] for axis in ref.axes)

    def dims(self, axes):
        widths = {axis: self.block.get(axis, self.sizes[axis]) for axis in axes}
        return tuple(Dim(axis, width) for axis, width in widths.items() if width)

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        return [
            rng.integers(*{"u": (1, 8), "bool": (0, 2)}.get(ref.dtype.replace("uint8", "u"), (-7, 4)), self.shape(ref))
            .astype(jnp.dtype(ref.dtype))
            for ref in self.refs
            if "In" in ref.kind
        ]  # fmt: skip

    def __str__(self):
        way = "safe_kernel" if self.typed else "pallas_call"
        head = f"seed {self.seed}: {way}, sizes {self.sizes}, block {self.block}, backwards {self.backwards}"
        return "\n".join([head, *map(str, self.refs), self.source])


class _Drafter:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        sizes = {
            axis: rng.choice([rng.randint(1, 6), rng.randint(5, 14)]) for axis in "MNK"[: rng.choice([1, 2, 2, 3])]
        }
        widths = [1, 2, 3, 4, 4, 5, 6, 8, 8, 9, None]
        block = {axis: rng.choice(widths) for axis in rng.sample(list(sizes), len(sizes)) if rng.random() < 0.85}
        self.draft = Draft(seed, rng.random() < 0.7, sizes, block)
        self.body = Statements(rng, self.draft.typed)

    def some(self, axes, least=0):
        return tuple(self.rng.sample(list(axes), self.rng.randint(least, len(axes))))

    def _inputs(self):
        draft, rng = self.draft, self.rng
        layouts = [self.some(draft.sizes, 1) for _ in range(rng.randint(1, 3))]
        layouts += filter(None, [tuple(axis for axis in draft.sizes if not any(axis in own for own in layouts))])
        for number, axes in enumerate(layouts):
            draft.refs.append(ref := Ref(f"x{number}", "In", axes, rng.choice(DTYPES)))
            self.body.add(self._load(ref, Value(f"{ref.name}[...]", draft.dims(axes), ref.dtype, 7)))

    def _load(self, ref, v):
        draft, rng, chance = self.draft, self.rng, self.rng.random()
        if not v.dims:
            return v
        dim = v.dims[axis := rng.randrange(len(v.dims))]
        if chance < 0.08:
            size = rng.randint(1, dim.width)
            part = numeric(replace(v, text=f"{ref.name}[{':, ' * axis}sp.ds(i * {size}, {size})]"))
            start = f"jnp.zeros_like({numeric(v).text}.sum({axis}))"
            text = f"lax.fori_loop(0, {-(-dim.width // size)}, lambda i, c: c + ({part.text} + 1).sum({axis}), {start})"
            return derived(text, v.along(axis), 8 * dim.width, part)
        if chance < 0.16 and draft.typed:
            text = rng.choice(["{0}.load(other={1})", "jnp.where({0}.mask, padded({0}), {1})"])
            dims = [replace(dim, label=f"filled({dim.label})", filled=True) for dim in v.dims]
            return derived(text.format(ref.name, True if ref.dtype == "bool" else 1), dims, 7, v)
        if chance < 0.26 and draft.typed and dim.label in draft.block:
            _, before, after = ref.halo = dim.label, rng.randint(0, 2), rng.randint(0, 2)
            dim = Dim(f"{dim.label}-{before}+{after}", dim.width + before + after, prefix=not before)
            return replace(v, dims=v.along(axis, dim))
        if chance < 0.36 and draft.typed:
            v, index = numeric(v), f"sp.index('{dim.label}')[{', '.join([':'] + ['None'] * (len(v.dims) - axis - 1))}]"
            return replace(v, text=f"({v.text} + {index})", bound=v.bound + draft.sizes[dim.label])
        return v

    def _total(self, dims, values=None):
        """The sum of the values that nothing has used, fitted to `dims`."""
        parts = alike(*(self.body.fitted(v, dims) for v in values or self.body.unused))
        text = " + ".join(part.text for part in parts)
        return derived(f"({text})", dims, sum(part.bound for part in parts), *parts)

    def _update(self, ref, v, may_skip):
        """Accumulates `v` into the ref, and returns what the ref then holds."""
        rng, old = self.rng, f"{ref.name}[...]"
        forms = [f"jnp.maximum({old}, {v.text})"]
        forms += [] if v.averaged else [f"{old} + {v.text}"] * 3 + [f"{v.text} - {old}", f"{old} + {v.text} + 1"]
        forms += [f"({old} + {old} + {v.text}) % 17"] if v.exact and not v.averaged else []
        line = f"{old} = {rng.choice(forms)}"
        if may_skip and rng.random() < 0.3:
            axis = rng.choice([*self.draft.block, None])
            condition = f"step('{axis}') != {rng.randint(0, 2)}" if axis else self.body.condition()
            self.body.lines += [f"@sp.when({condition})", "def _():", f"    {line}"]
        else:
            self.body.lines.append(line)
        return replace(
            v, text=f"everything({ref.name})", bound=(v.bound + 17) * np.prod([*self.draft.grid.values(), 1])
        )

    def _histogram(self):
        draft, v = self.draft, self.body.pick(lambda v: v.exact and v.dims and not v.averaged)
        weight = self._total(v.dims)
        if not weight.exact or weight.averaged:
            return None
        draft.sizes["B"], kind = BINS, self.rng.choice(["add", "add", "max", "min"])
        draft.refs.append(Ref("o", self.rng.choice(["InOut", "GmemInOut"]), ("B",), "int32"))
        bins, weight = numeric(v, dtype="int32").text, numeric(weight, dtype="int32")
        self.body.lines.append(f"o.at[{bins} % {BINS}].atomic_{kind}({weight.text})")
        return weight

    def _staged(self, out):
        """Accumulates into a scratch, which may be as wide as a sequential axis, and finishes at the last step."""
        draft, widest = self.draft, self.body.pick()
        own = [axis for axis in draft.sizes if set(draft.dims([axis])) & set(widest.dims)]
        wide = [axis for axis in own if axis not in out.axes and self.rng.random() < 0.7]
        axes = self.some([*out.axes, *wide], len(out.axes) + len(wide))
        v = numeric(self._total(draft.dims(axes), [widest, *self.body.unused]), SMALL)
        draft.refs.append(scratch := Ref("acc", "Scratch", axes, v.dtype, self.rng.choice([0, 1, -9])))
        held = self._update(scratch, v, may_skip=not wide)
        for axis in reversed(range(len(held.dims))):
            if held.dims[axis].label in wide and self.rng.random() < 0.3:
                held = derived(
                    f"{held.text}.mean({axis})", held.along(axis), held.bound, held, dtype="float32", exact=False
                )
        result = numeric(self.body.fitted(held, draft.dims(out.axes)), np.inf)
        last = reduce("{} & {}".format, (f"is_last('{axis}')" for axis in draft.sequential))
        self.body.lines += [f"@sp.when({last})", "def _():", f"    store(o, {result.text})"]
        return result

    def _output(self):
        draft, rng = self.draft, self.rng
        binnable = any(v.exact and v.dims and not v.averaged for v in self.body.values)
        if draft.typed and rng.random() < 0.12 and binnable and (result := self._histogram()):
            return result
        draft.refs.append(out := Ref("o", "Out", self.some(draft.sizes), ""))
        if draft.typed:
            draft.backwards = [axis for axis in draft.sequential if rng.random() < 0.15]
        if draft.sequential and rng.random() < 0.45:
            result = self._staged(out)
        elif draft.sequential or rng.random() < 0.2:
            out.kind, out.init = ("InOut", None) if rng.random() < 0.3 else ("Out", rng.choice([0, 1, -9]))
            result = self._update(out, self._total(draft.dims(out.axes)), may_skip=True)
        else:
            result = self._total(draft.dims(out.axes))
            self.body.lines.append(f"store(o, {result.text})")
        out.dtype = result.dtype
        return result

    def finish(self):
        draft = self.draft
        self._inputs()
        for _ in range(self.rng.randint(0, 12)):
            self.body.grow()
        result = self._output()
        draft.tolerance = 0 if result.exact else 2e-6 * result.bound + 1e-4
        head = f"def body({', '.join(ref.name for ref in draft.refs)}):"
        draft.source = "\n    ".join([head, *self.body.lines]) + "\n"
        return draft


def draw(seed):
    return _Drafter(seed).finish()
