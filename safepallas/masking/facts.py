"""What masking knows about the lanes of a value."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from safepallas.analysis.predicates import Predicate, both, dims_of
from safepallas.ir.program import Atom, Shape, Var, View

Dims = frozenset[int]
Extents = Mapping[Dims, Predicate]
"""A lane is real where all the predicates hold. Each is keyed by the dimensions that it shortens.

The key matters to a reduction. Along a shortened dimension it skips lanes and its result is real; along another, the
result is shortened in turn. The empty key is for a value that is absent as a whole, such as a row past the edge.
"""
NO_DIMS: Dims = frozenset()


def extents(pairs: Iterable[tuple[Iterable[int], Predicate]]) -> Extents:
    merged: dict[Dims, Predicate] = {}
    for along, p in pairs:
        merged[frozenset(along)] = both(merged.get(frozenset(along), True), p)
    return {along: p for along, p in merged.items() if p is not True}


def meet(*many: Extents) -> Extents:
    return extents(pair for one in many for pair in one.items())


def real(of: Extents) -> Predicate:
    return both(*of.values())


def crossing(found: Extents, axes: Iterable[int]) -> Extents:
    """The extents that matter to an op that combines along `axes`."""
    axes = set(axes)
    return {along: p for along, p in found.items() if (along | dims_of(p)) & axes or not along}


def shortening(found: Extents, axes: Iterable[int]) -> Extents:
    """The same, leaving aside a value's being absent as a whole."""
    return {along: p for along, p in crossing(found, axes).items() if along}


@dataclass(frozen=True)
class Update:
    """Says that a value is elementwise in `old`, an earlier load."""

    old: Atom
    others: Extents = field(default_factory=dict)
    """Where the other operands are real."""
    touches: Dims = NO_DIMS
    """The dimensions along which they vary."""


@dataclass(frozen=True)
class Count:
    """Says that a value is a sum over `width` lanes, of which `lanes` were real."""

    lanes: Atom
    width: int
    present: Predicate
    """Which lanes of the summed value, of this `shape`, were real."""
    shape: Shape
    over_fill: bool


@dataclass(frozen=True)
class Facts:
    extents: Extents = field(default_factory=dict)
    data: Predicate = False
    """The lanes that hold the caller's data, rather than a constant, position, fill or accumulator."""
    data_dims: Dims = NO_DIMS
    """The dimensions along which that data is not a mere broadcast."""
    origins: frozenset[str] = frozenset()
    """The refs that the data came from."""
    filled: Dims = NO_DIMS
    scanned: Dims = NO_DIMS
    """Dimensions whose last lane holds a running total, absent or not."""
    updates: Mapping[View, Update] = field(default_factory=dict)
    """By the view that was loaded."""
    count: Count | None = None
    widths: frozenset[int] = frozenset()
    """The widths of the shortened sums that went into it."""
    averaged: frozenset[Var] = frozenset()
    """If it holds a bare mean, the values that decide how many lanes that was over."""
    from_mask: bool = False
    """Whether it is a condition made from a `ref.mask`."""
    uniform: bool = True
    """Whether no memory went into it."""


def union(sets: Iterable[frozenset]) -> frozenset:
    return frozenset().union(*sets)


def renumber(dims: Iterable[int], to: Callable[[int], Iterable[int]]) -> Dims:
    return frozenset(new for dim in dims for new in to(dim))
