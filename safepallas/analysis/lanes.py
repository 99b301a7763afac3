"""Connects predicates to a body under construction: reads them off its values, moves them, and computes them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from safepallas.analysis.linear import Lane, Linear, Quotient, Term, lane
from safepallas.analysis.predicates import (
    Flag,
    Junction,
    Negative,
    Predicate,
    both,
    dims_of,
    either,
    literals,
    negation,
    parts_of,
)
from safepallas.analysis.scalars import Scalars
from safepallas.ir.builder import Builder
from safepallas.ir.dims import ELEMENTWISE, MOVES, signature
from safepallas.ir.program import BOOL, INT, Atom, Axis, Const, Op, Shape, Var, const

LARGEST = 12
"""A predicate with more literals than this is computed and replaced by a flag, so that none grows without bound."""


class Intractable(Exception):
    """A flag cannot follow its lanes through this move symbolically."""


class Lanes:
    def __init__(self, builder: Builder, axes: Iterable[Axis]) -> None:
        self.b = builder
        self.scalars = Scalars(builder.definitions, axes)
        self._varying: dict[Var, frozenset[int]] = {}

    def linear(self, scalar: Atom) -> Linear:
        form = self.scalars.linear(scalar)
        assert form is not None
        return form

    def less(self, x: Linear, y: Linear | int, shape: Shape) -> Predicate:
        difference = x - y
        low, high = self.scalars.bounds(difference, shape)
        return high < 0 if high < 0 or low >= 0 else Negative(difference)

    # From values to predicates

    def varying(self, atom: Atom, depth: int = 40) -> frozenset[int]:
        """The dimensions along which a value may differ."""
        if isinstance(atom, Const):
            return frozenset()
        if atom not in self._varying:
            op, dims = self.b.definitions.get(atom), {dim for dim, size in enumerate(atom.shape) if size > 1}
            if op and op.name == "iota":
                dims = {op.params["axis"]}
            elif op and depth and (op.name in ELEMENTWISE or op.name in ("broadcast", "transpose", "reshape")):
                maps = [(signature(op).dim_map(i), self.varying(x, depth - 1)) for i, x in enumerate(op.inputs)]
                if all(varied <= moved.keys() for moved, varied in maps):
                    dims = {moved[dim] for moved, varied in maps for dim in varied}
            self._varying[atom] = frozenset(dims)
        return self._varying[atom]

    def flag(self, atom: Atom, dims: Iterable[int] | None = None) -> Predicate:
        """The predicate that a bool value holds, given that it varies along `dims` at most."""
        dims = self.varying(atom) if dims is None else set(dims)
        kept = tuple(dim for dim, size in enumerate(atom.shape) if dim in dims and size != 1)
        for dim, size in enumerate(atom.shape):
            atom = atom if dim in kept else self.b.slice(atom, dim, 0, min(1, size))
        if 0 in atom.shape:
            return False
        atom = self.b.reshape(atom, [atom.shape[dim] for dim in kept])
        return bool(atom.value) if isinstance(atom, Const) else Flag(atom, kept)

    def truth(self, atom: Atom, depth: int = 8) -> Predicate:
        """Where a bool value holds, in terms of positions as far as possible."""
        return self.b.remembered(("truth", atom), lambda: self._truth(atom, depth))

    def _truth(self, atom: Atom, depth: int) -> Predicate:
        op = self.b.definitions.get(atom) if depth else None  # type: ignore[arg-type]
        if op is None:
            return self.flag(atom)
        if op.name in ("lt", "le", "gt", "ge"):
            x, y = map(self.scalars.linear, op.inputs if op.name[0] == "l" else op.inputs[::-1])
            if x is not None and y is not None and max(map(abs, self.scalars.bounds(x - y, atom.shape))) < 2**31 - 1:
                return self.less(x, y + (op.name[1] == "e"), atom.shape)
        elif op.name in ("and", "or", "not", "edge_mask"):
            parts = [self.truth(x, depth - 1) for x in op.inputs]
            if sum(len(list(literals(part))) for part in parts) > LARGEST:
                return self.flag(atom)
            return negation(*parts) if op.name == "not" else either(*parts) if op.name == "or" else both(*parts)
        elif op.name in ("broadcast", "transpose", "reshape"):
            inner, moved = self.truth(op.inputs[0], depth - 1), signature(op).dim_map(0)
            if dims_of(inner) <= moved.keys():
                return self.relabel(inner, moved, atom.shape)
        return self.flag(atom)

    # From predicates to values

    def integer(self, linear: Linear, shape: Shape = ()) -> Atom:
        def term(x: Term) -> Atom:
            if isinstance(x, Quotient):
                return self.b.apply("div", self.integer(x.numerator, shape if x.numerator.dims else ()), x.denominator)
            return self.b.iota(shape, x.dim) if isinstance(x, Lane) else self.b.convert(x, INT)

        varying, uniform = linear.split()
        total: Atom = const(uniform.constant)
        for x, factor in (*uniform.terms.items(), *varying.terms.items()):
            total = (self.b.add if factor > 0 else self.b.sub)(total, self.b.mul(term(x), abs(factor)))
        return self.b.broadcast(total, shape)

    def mask(self, p: Predicate, shape: Shape) -> Atom:
        if isinstance(p, bool):
            return const(p, BOOL, shape)
        if shape and not dims_of(p):
            return self.b.broadcast(self.mask(p, ()), shape)
        if isinstance(p, Junction):
            return (self.b.all_of if p.every else self.b.any_of)(*(self.mask(part, shape) for part in p.parts))
        if isinstance(p, Flag):
            return self.b.broadcast(self.b.negate(p.value) if p.negated else p.value, shape, p.dims)
        varying, uniform = p.value.split()
        if varying.terms and max(varying.terms.values()) < 0:
            return self.b.apply("gt", self.integer(-varying, shape), self.integer(uniform))
        return self.b.less(self.integer(varying, shape), self.integer(-uniform))

    def compact(self, p: Predicate, shape: Shape) -> Atom:
        """The mask with size 1 along each dimension where it does not vary."""
        dims = dims_of(p)
        return self.mask(p, tuple(size if dim in dims else 1 for dim, size in enumerate(shape)))

    def bounded(self, p: Predicate, shape: Shape) -> Predicate:
        return self.flag(self.compact(p, shape), dims_of(p)) if len(list(literals(p))) > LARGEST else p

    def somewhere(self, p: Predicate, shape: Shape, dims: Iterable[int] | None = None) -> Predicate:
        """Whether `p` holds for some position along `dims` (by default all). The result does not vary along them."""
        dims = set(range(len(shape)) if dims is None else dims)
        if any(shape[dim] == 0 for dim in dims):
            return False
        if not dims_of(p) & dims:
            return p
        if isinstance(p, Junction) and not p.every:
            return either(*(self.somewhere(part, shape, dims) for part in p.parts))
        inner = both(*(part for part in parts_of(p) if dims_of(part) & dims))
        outer = [part for part in parts_of(p) if not dims_of(part) & dims]
        if isinstance(inner, Negative):  # a linear form is least at a corner
            factors = {dim: inner.value.terms.get(Lane(dim), 0) for dim in dims}
            if not any(isinstance(term, Quotient) for term in inner.value.terms):
                corner = {dim: Linear.of((shape[dim] - 1) * (factor < 0)) for dim, factor in factors.items()}
                return both(*outer, self.substitute(inner, lambda dim: corner.get(dim, lane(dim)), shape))
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        found = self.b.reduce("or", self.compact(inner, shape), dims)
        return both(*outer, self.relabel(self.flag(found, range(len(kept))), dict(enumerate(kept)), shape))

    def ever(self, p: Predicate, shape: Shape) -> Atom:
        """A scalar that says whether `p` holds in any lane."""
        return self.mask(self.somewhere(p, shape), ())

    # Moving

    def _divided(self, linear: Linear, shape: Shape) -> Linear:
        """Works out quotients such as `(8 * row + column) // 8`, which a reshape and its inverse leave behind."""
        total = linear
        for term, factor in linear.terms.items():
            if isinstance(term, Quotient):
                top, size = self._divided(term.numerator, shape), term.denominator
                whole = Linear({x: n // size for x, n in top.terms.items() if n % size == 0})
                low, high = self.scalars.bounds(top - whole * size, shape)
                if low // size == high // size:
                    total += (whole + low // size - Linear.of(term)) * factor
        return total

    def substitute(self, p: Predicate, position: Callable[[int], Linear], shape: Shape) -> Predicate:
        """The predicate on lanes of `shape` that holds where `p` holds at `position(dim)`."""
        if isinstance(p, Negative):
            return self.less(self._divided(p.value.substitute(position), shape), 0, shape)
        if isinstance(p, Junction):
            return (both if p.every else either)(*(self.substitute(part, position, shape) for part in p.parts))
        if isinstance(p, bool):
            return p
        dims = [next(iter(position(dim).dims), -1) for dim in p.dims]
        if any(position(old) != lane(new) or shape[new] != n for old, new, n in zip(p.dims, dims, p.value.shape)):
            raise Intractable
        return Flag(p.value, tuple(dims), p.negated)

    def relabel(self, p: Predicate, dims: Mapping[int, int], shape: Shape) -> Predicate:
        """`p` with its dimensions renumbered. Any that `dims` leaves out must have size 1."""
        return self.substitute(p, lambda dim: lane(dims[dim]) if dim in dims else Linear(), shape)

    def through(self, op: Op, predicates: Iterable[Predicate]) -> Predicate:
        """Computes the masks and moves them as `op` moves its inputs. Its inputs must be values of the new body."""
        predicates = list(predicates)
        masks = [self.mask(p, x.shape) for p, x in zip(predicates, op.inputs)]
        params = op.params if op.name in MOVES or "fill_value" not in op.params else {**op.params, "fill_value": False}
        out = (Var(op.output.shape, BOOL),)
        moved = self.b.append(replace(op, inputs=(*masks, *op.inputs[len(masks) :]), outputs=out, params=params))[0]
        labels = signature(op)
        dims = {labels.dim_map(i).get(dim) for i, p in enumerate(predicates) for dim in dims_of(p)}
        return self.flag(
            moved, [d for d, label in enumerate(labels.output) if d in dims or label is None or op.name not in MOVES]
        )
