"""Writes random statements that mean the same on a padded block as they do in NumPy on the block's real part.

Each dimension has a label that says how its real lanes were derived. Only dimensions with equal labels meet, so no
lane of data is ever dropped, and every statement is one that the library must accept.
"""

import math
from dataclasses import dataclass, replace

SMALL, LARGE = 32, 4096
"""Operands are kept within these magnitudes, so that float32 holds every integer result exactly."""
MOST_LANES = 2000
_SCANS = ["associative_scan(jnp.add, {}, {}, {})", "associative_scan(lambda a, b: jnp.where(b > 0, b, a), {}, {}, {})"]


@dataclass(frozen=True)
class Dim:
    label: str
    width: int
    prefix: bool = True
    """The real lanes come first, so positions agree with NumPy's."""
    ordered: bool = True
    nonempty: bool = True
    filled: bool = False


@dataclass(frozen=True)
class Value:
    text: str
    dims: tuple[Dim, ...]
    dtype: str
    bound: float
    exact: bool = True
    averaged: bool = False
    scanned: bool = False

    def along(self, axis, *dims):
        return (*self.dims[:axis], *dims, *self.dims[axis + 1 :])


def numeric(v, bound=LARGE, dtype=None):
    """The value as an int32 or a float32 no larger than `bound`."""
    dtype = dtype or ("float32" if "float" in v.dtype else "int32")
    v = v if v.dtype == dtype else replace(v, text=f"{v.text}.astype('{dtype}')", dtype=dtype)
    if v.bound <= bound:
        return v
    text = f"({v.text} % 17 - 8)" if v.exact else f"(8 * jnp.tanh({v.text} * {1.1 / v.bound}))"
    return replace(v, text=text, bound=8)


def alike(*values, bound=LARGE):
    dtype = "float32" if any("float" in v.dtype for v in values) else "int32"
    return [numeric(v, bound, dtype) for v in values]


def derived(text, dims, bound, *operands, **changes):
    exact, averaged = all(v.exact for v in operands), any(v.averaged for v in operands)
    scanned = any(v.scanned for v in operands)
    return replace(Value(text, tuple(dims), operands[0].dtype, bound, exact, averaged, scanned), **changes)


class Statements:
    def __init__(self, rng, typed):
        self.rng, self.typed = rng, typed
        self.lines, self.values, self.unused = [], [], []

    def add(self, v):
        self.lines.append(f"v{len(self.values)} = {v.text}")
        self.values.append(named := replace(v, text=f"v{len(self.values)}"))
        self.unused.append(named)
        return named

    def pick(self, wanted=lambda v: True):
        options = [v for v in (*self.values, *self.unused, *self.unused) if wanted(v)]
        return self.rng.choice(options) if options else None

    def grow(self):
        """Adds one statement, if the rule that is drawn suits the value that is drawn."""
        v = self.pick()
        rule, suits = self.rng.choice(RULES)
        axes = [axis for axis, dim in enumerate(v.dims) if suits and suits(dim)]
        if suits and not axes:
            return
        new = rule(self, v, self.rng.choice(axes)) if suits else rule(self, v)
        if new and math.prod(dim.width for dim in new.dims) <= MOST_LANES:
            self.unused = [other for other in self.unused if other is not v]
            self.add(new)

    def reduced(self, v, axis):
        kinds = ["sum", "sum"] + ["max", "min"] * v.dims[axis].nonempty
        if (kind := self.rng.choice(kinds)) == "sum":
            v = numeric(v)
        bound = v.bound * (v.dims[axis].width if kind == "sum" else 1)
        return derived(f"{v.text}.{kind}({axis})", v.along(axis), bound, v)

    def fitted(self, v, dims):
        """The value reduced and transposed so that it broadcasts to `dims`."""
        for axis in reversed(range(len(v.dims))):
            if v.dims[axis] not in dims or v.dims[axis] in v.dims[:axis]:
                v = self.reduced(v, axis)
        places = [dims.index(dim) for dim in v.dims]
        order = tuple(sorted(range(len(places)), key=places.__getitem__))
        text = v.text + (f".transpose({order})" if list(order) != sorted(order) else "")
        if places and len(places) < len(dims):
            text += f"[{', '.join(':' if axis in places else 'None' for axis in range(len(dims)))}]"
        return replace(v, text=text)

    def partner(self, v, wanted=lambda v: True):
        """Another value that broadcasts against `v`, or `v` itself."""
        return self.fitted(self.pick(wanted) or v, v.dims)

    def condition(self, dims=()):
        source = self.pick(lambda v: v.exact)
        return f"({numeric(self.fitted(source, dims)).text} {self.rng.choice('<>')} {self.rng.randint(-3, 3)})"

    # Rules for any value

    def unary(self, v):
        v = numeric(v, SMALL)
        forms = ["({} + 3)", "abs({})", "(1 - {})", "({0} * {0})", "({} * 0 + 2)", "({0} - {0} - 1)"]
        form = self.rng.choice(forms if self.typed else forms[:-2])
        return derived(form.format(v.text), v.dims, v.bound**2 + 3, v)

    def smooth(self, v):
        v = numeric(v, SMALL, "float32")
        return derived(f"jnp.cos({v.text})", v.dims, 8, v, exact=False)

    def narrow(self, v):
        if v.exact:
            v, dtype = numeric(v, SMALL), self.rng.choice(["bfloat16", "float16", "int8", "int16", "float32", "bool"])
            return derived(f"cast({v.text}, '{dtype}')", v.dims, v.bound, v, dtype=dtype)

    def distinct(self, w):
        """A `pallas_call` whose operands cancel, as in `x - x`, ignores padding, and keeps its raw answer."""
        return w if self.typed else replace(w, text=f"({w.text} + 1)", bound=w.bound + 1)

    def binary(self, v):
        v, w = alike(v, self.partner(v), bound=SMALL)
        w = self.distinct(w)
        form = self.rng.choice(["({} + {})", "({} - {})", "({} * {})", "jnp.maximum({}, {})", "jnp.minimum({}, {})"])
        return derived(form.format(v.text, w.text), v.dims, (v.bound + 1) * (w.bound + 1), v, w)

    def compare(self, v):
        v, w = alike(v, self.partner(v, lambda w: w.exact))
        if v.exact and w.exact:
            sign = self.rng.choice(["<", "<=", "==", "!="])
            return derived(f"({v.text} {sign} {self.distinct(w).text})", v.dims, 1, v, w, dtype="bool")

    def outer(self, v):
        w = self.pick()
        dims = (*v.dims, *(dim for dim in dict.fromkeys(w.dims) if dim not in v.dims))
        if len(set(dims)) == len(dims) <= 3:
            v, w = alike(self.fitted(v, dims), self.fitted(w, dims), bound=SMALL)
            return derived(f"({v.text} * {w.text} + 1)", dims, v.bound * w.bound + 1, v, w)

    def where(self, v):
        v, w = alike(v, self.partner(v))
        branches = self.rng.sample([v.text, self.rng.choice([w.text, "2"])], 2)
        text = f"jnp.where({self.condition(v.dims)}, {', '.join(branches)})"
        return derived(text, v.dims, max(v.bound, w.bound, 2), v, w)

    def transpose(self, v):
        order = tuple(self.rng.sample(range(len(v.dims)), len(v.dims)))
        return derived(f"{v.text}.transpose({order})", [v.dims[axis] for axis in order], v.bound, v)

    def product(self, v, w, kept):
        """Contracts every dimension but those kept. Narrow operands of one dtype stay as they are."""
        option = ""
        if v.dtype == w.dtype in ("bfloat16", "float16", "int8"):
            option = f", preferred_element_type='{numeric(v).dtype}'"
        else:
            v, w = alike(v, w, bound=SMALL)
        letters = {dim: chr(97 + number) for number, dim in enumerate(dict.fromkeys((*v.dims, *w.dims)))}
        terms = math.prod(dim.width for dim in letters if dim not in kept)
        spelled = ["".join(letters[dim] for dim in dims) for dims in (v.dims, w.dims, kept)]
        text = "jnp.einsum('{},{}->{}', {}, {}{})".format(*spelled, v.text, w.text, option)
        return derived(text, kept, v.bound * w.bound * terms, v, w, dtype=numeric(v).dtype)

    def stack(self, v):
        v, w = alike(v, self.pick(lambda w: w.dims == v.dims))
        axis = self.rng.randint(0, len(v.dims))
        dims = (*v.dims[:axis], Dim("stack", 2), *v.dims[axis:])
        return derived(f"jnp.stack([{v.text}, {w.text} + 1], {axis})", dims, v.bound + w.bound + 1, v, w)

    def contract(self, v):
        w = self.pick()
        if all(len(set(x.dims)) == len(x.dims) > 0 for x in (v, w)):
            dims = list(dict.fromkeys((*v.dims, *w.dims)))
            result = self.product(v, w, self.rng.sample(dims, self.rng.randint(0, min(2, len(dims)))))
            return result if result.bound < 2**22 else None

    def branch(self, v):
        v, w = alike(v, self.partner(v))
        text = f"lax.cond({self.condition()}, lambda: {v.text} + {w.text}, lambda: 1 - {v.text})"
        return derived(text, v.dims, v.bound + w.bound + 1, v, w)

    def loop(self, v):
        v, w = alike(v, self.partner(v))
        start, term = self.rng.choice([(v.text, w.text), (f"jnp.ones_like({v.text})", v.text)])
        step = self.rng.choice([f"c + {term}", f"jnp.maximum(c - 1, {term})", f"{term} - c"])
        if self.rng.random() < 0.3 and start == v.text:
            step = f"lax.cond(i % 2 == 0, lambda: {step}, lambda: c)"
        count = self.rng.choice(["3", f"1 + {self.condition()}.astype('int32')"])
        text = self.rng.choice(
            [
                f"lax.fori_loop(0, {count}, lambda i, c: {step}, {start})",
                f"while_loop({count}, lambda i, c: {step}, {start})",
            ]
        )
        return derived(text, v.dims, 4 * (v.bound + w.bound + 1), v, w)

    # Rules along one dimension

    def truth(self, v, axis):
        if v.exact:
            text = f"({numeric(v).text} < 1).{self.rng.choice(['any', 'all'])}({axis})"
            return derived(text, v.along(axis), 1, v, dtype="bool")

    def moment(self, v, axis):
        v, kind = numeric(v, SMALL, "float32"), self.rng.choice(["mean", "var"])
        axes = (axis, *(a for a, dim in enumerate(v.dims) if a != axis and _countable(dim) and self.rng.random() < 0.3))
        dims, bound = [dim for a, dim in enumerate(v.dims) if a not in axes], v.bound ** (1 + (kind == "var")) + 1
        return derived(f"{v.text}.{kind}({axes})", dims, bound, v, exact=False, averaged=True)

    def softmax(self, v, axis):
        v = numeric(v, SMALL, "float32")
        return derived(f"softmax({v.text}, {axis})", v.dims, 8, v, exact=False)

    def argmax(self, v, axis):
        if v.exact:
            text = f"{v.text}.{self.rng.choice(['argmax', 'argmin'])}({axis})"
            return derived(text, v.along(axis), v.dims[axis].width, v, dtype="int32")

    def cumulate(self, v, axis):
        v, reverse, dim = numeric(v), self.rng.random() < 0.3, v.dims[axis]
        form = self.rng.choice(
            ["lax.cumsum({}, {}, reverse={})"] * 2 + ["lax.cummax({}, {}, reverse={})", *_SCANS[: 1 + v.exact]]
        )
        running = derived(form.format(v.text, axis, reverse), v.dims, v.bound * dim.width, v, scanned=True)
        if dim.nonempty and not reverse and self.rng.random() < 0.2:  # the last lane holds the total, absent or not
            return replace(running, text=f"{running.text}[{':, ' * axis}-1]", dims=v.along(axis))
        return running

    def top(self, v, axis):
        dim = v.dims[axis]
        count, which = self.rng.randint(1, dim.width), int(dim.prefix and v.exact and self.rng.random() < 0.4)
        v, kept = numeric(v), replace(dim, label=f"top({dim.label}, {count})", width=count, prefix=True, ordered=True)
        text, v = (
            f"top_k({v.text}, {count}, {axis})[{which}]",
            replace(v, dtype="int32", bound=dim.width) if which else v,
        )
        return derived(text, v.along(axis, kept), v.bound, v)

    def pad(self, v, axis):
        v, dim, margin = numeric(v), v.dims[axis], (self.rng.randint(0, 2), self.rng.randint(0, 2))
        dim = _joined(dim, "padded", Dim(str(margin), 1), dim.width + sum(margin), dim.nonempty or any(margin))
        margins = [margin if number == axis else (0, 0) for number in range(len(v.dims))]
        text = f"jnp.pad({v.text}, {margins}, constant_values=2)" if self.rng.random() < 0.6 else None
        return derived(text or f"bordered({v.text}, {axis}, {margin})", v.along(axis, dim), v.bound + 2, v)

    def sort(self, v, axis):
        dim, descending = v.dims[axis], self.rng.random() < 0.5
        by_position = dim.prefix and v.exact and self.rng.random() < 0.4
        dim = dim if dim.prefix else replace(dim, label=f"sorted({dim.label})", prefix=True, ordered=True)
        text = f"jnp.{'arg' * by_position}sort({v.text}, {axis}, descending={descending})"
        v = replace(v, dtype="int32", bound=dim.width) if by_position else v
        return derived(text, v.along(axis, dim), v.bound, v)

    def gather(self, v, axis):
        if v.exact:
            text = f"jnp.take_along_axis({v.text}, jnp.argsort(abs({numeric(v).text}), {axis}), {axis})"
            return derived(text, v.dims, v.bound, v)

    def flip(self, v, axis):
        dim = replace(v.dims[axis], label=f"flip({v.dims[axis].label})", prefix=False)
        return derived(f"jnp.flip({v.text}, {axis})", v.along(axis, dim), v.bound, v)

    def roll(self, v, axis):
        shift = self.rng.randint(-9, 9)
        dim = replace(v.dims[axis], label=f"roll({v.dims[axis].label}, {shift})", prefix=False, ordered=False)
        return derived(f"jnp.roll({v.text}, {shift}, {axis})", v.along(axis, dim), v.bound, v)

    def slice(self, v, axis):
        dim = v.dims[axis]
        start = self.rng.choice([0, self.rng.randrange(dim.width)])
        stop, step = self.rng.randint(start + 1, dim.width), self.rng.choice([1, 1, 2, 3])
        if dim.nonempty and self.rng.random() < 0.2:
            return derived(f"{v.text}[{':, ' * axis}0]", v.along(axis), v.bound, v)
        if v.scanned and start == dim.width - 1 and (start or not dim.nonempty):
            return None  # this is `[-1:]`, the total, although the model's shorter block has no such lane
        label, width = f"{dim.label}[{start}:{stop}:{step}]", len(range(start, stop, step))
        dim = replace(dim, label=label, width=width, nonempty=dim.nonempty and not start)
        return derived(f"{v.text}[{':, ' * axis}{start}:{stop}:{step}]", v.along(axis, dim), v.bound, v)

    def concatenate(self, v, axis):
        w = self.pick(lambda w: len(w.dims) == len(v.dims) and w.along(axis) == v.along(axis))
        (v, w), one, two = alike(v, w), v.dims[axis], w.dims[axis]
        dim = _joined(one, "+", two, one.width + two.width, one.nonempty or two.nonempty)
        text = f"jnp.concatenate([{v.text}, {w.text}], {axis})"
        return derived(text, v.along(axis, dim), max(v.bound, w.bound), v, w)

    def merge(self, v, axis):
        if axis:
            one, two = v.dims[axis - 1 : axis + 1]
            if len(v.dims) > 2 and any(dim.width == 1 and not dim.nonempty for dim in (one, two)):
                return None  # the shapes would not say which neighbour it joins
            dim = _joined(one, "*", two, one.width * two.width, one.nonempty and two.nonempty)
            if dim.ordered and self.rng.random() < 0.3:
                v = numeric(v, SMALL)
                text = f"merge({v.text}, {axis}).cumsum({axis - 1}).reshape({v.text}.shape)"
                return derived(text, v.dims, v.bound * dim.width, v, scanned=True)
            return derived(f"merge({v.text}, {axis})", (*v.dims[: axis - 1], dim, *v.dims[axis + 1 :]), v.bound, v)

    def position(self, v, axis):
        v = numeric(v)
        places = f"positions({v.text}, {axis})"
        if self.typed and self.rng.random() < 0.5:  # in a `pallas_call` this could be a hand mask
            return derived(f"jnp.where({places} < {self.rng.randint(0, 5)}, {v.text}, 1)", v.dims, v.bound + 1, v)
        return derived(f"({v.text} + {places})", v.dims, v.bound + v.dims[axis].width, v)

    def scan(self, v, axis):
        v = numeric(v, SMALL)
        step = self.rng.choice(["c + row", "row - c", "jnp.maximum(c, row) + 1"])
        text, bound = f"scan(lambda c, row: {step}, {v.text}, {axis})", (v.bound + 1) * (v.dims[axis].width + 1)
        if self.rng.random() < 0.5:
            return derived(f"{text}[0]", v.along(axis), bound, v)
        return derived(f"{text}[1]", (v.dims[axis], *v.along(axis)), bound, v)


def _joined(one, sign, two, width, nonempty):
    label = f"({one.label} {sign} {two.label})"
    return Dim(label, width, False, one.ordered and two.ordered, nonempty, one.filled or two.filled)


def _countable(dim):
    return dim.nonempty and not dim.filled


def _any(dim):
    return True


S = Statements
RULES = [
    *((rule, None) for rule in (S.unary, S.smooth, S.narrow, S.binary, S.binary, S.compare, S.outer, S.where)),
    *((rule, None) for rule in (S.transpose, S.contract, S.contract, S.branch, S.loop, S.stack)),
    *((rule, _any) for rule in (S.reduced, S.reduced, S.truth, S.sort, S.flip, S.roll, S.concatenate, S.merge)),
    *((rule, _any) for rule in (S.top, S.pad)),
    *((rule, lambda dim: dim.prefix) for rule in (S.slice, S.slice, S.position)),
    *((rule, lambda dim: dim.prefix and dim.nonempty) for rule in (S.argmax, S.gather)),
    (S.moment, _countable),
    (S.softmax, lambda dim: dim.nonempty),
    *[(S.cumulate, lambda dim: dim.ordered)] * 2,
    (S.scan, lambda dim: dim.ordered and dim.nonempty),
]
"""Each rule, and for one that works along a dimension, which dimensions suit it."""
