"""Symbolic statements about the lanes of a value, kept simple enough that equal ones compare equal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from safepallas.analysis.linear import Linear, lane
from safepallas.ir.program import Var


@dataclass(frozen=True)
class Negative:
    """Holds in the lanes where `value` is below zero."""

    value: Linear


@dataclass(frozen=True)
class Flag:
    """Holds where a bool value does. `dims` gives the lanes' dimension for each of the value's."""

    value: Var
    dims: tuple[int, ...]
    negated: bool = False


@dataclass(frozen=True)
class Junction:
    """All of the parts (`every`), or any."""

    every: bool
    members: frozenset[Predicate]
    parts: tuple[Predicate, ...] = field(compare=False)
    """The members in a fixed order, so that the code built from them is reproducible."""


Predicate = bool | Negative | Flag | Junction
_WORTH_SIMPLIFYING = 32
"""Simplifying takes time that grows steeply with the number of literals."""


@lru_cache(maxsize=4096)
def negation(p: Predicate) -> Predicate:
    if isinstance(p, Negative):
        return Negative(-p.value - 1)
    if isinstance(p, Flag):
        return Flag(p.value, p.dims, not p.negated)
    if isinstance(p, Junction):
        parts = tuple(map(negation, p.parts))
        return Junction(not p.every, frozenset(parts), parts)
    return not p


def parts_of(p: Predicate, every: bool = True) -> tuple[Predicate, ...]:
    """The conjuncts of `p`, or with `every` false its disjuncts."""
    if isinstance(p, Junction) and p.every == every:
        return p.parts
    return () if p is every else (p,)


@lru_cache(maxsize=16384)
def implies(p: Predicate, q: Predicate) -> bool:
    """True only if it does; some implications are missed."""
    if p == q or p is False or q is True:
        return True
    if isinstance(q, Junction) and q.every:
        return all(implies(p, part) for part in q.parts)
    if isinstance(p, Junction) and not p.every:
        return all(implies(part, q) for part in p.parts)
    if isinstance(p, Junction) and any(implies(part, q) for part in p.parts):
        return True
    if isinstance(q, Junction):
        return any(implies(p, part) for part in q.parts)
    if isinstance(p, Negative) and isinstance(q, Negative):
        return p.value.shape_key == q.value.shape_key and p.value.constant >= q.value.constant
    return False


def _given(p: Predicate, facts: list[Predicate]) -> Predicate:
    """`p` without the parts, at any depth, that the facts settle."""
    if any(implies(fact, p) for fact in facts):
        return True
    if any(implies(fact, negation(p)) for fact in facts):
        return False
    if isinstance(p, Junction) and (parts := tuple(_given(part, facts) for part in p.parts)) != p.parts:
        return (both if p.every else either)(*parts)
    return p


def both(*predicates: Predicate) -> Predicate:
    parts = list(dict.fromkeys(part for p in predicates for part in parts_of(p)))
    if False in parts:
        return False
    if len(parts) < 2:
        return parts[0] if parts else True
    for part in parts if sum(len(list(literals(part))) for part in parts) <= _WORTH_SIMPLIFYING else ():
        others = [other for other in parts if other is not part]
        if (simpler := _given(part, others)) is not part:
            return both(*others, simpler)
    return Junction(True, frozenset(parts), tuple(parts))


def either(*predicates: Predicate) -> Predicate:
    given = list(dict.fromkeys(p for p in predicates if p is not False))
    return given[0] if len(given) == 1 else negation(both(*map(negation, given)))


def choose(condition: Predicate, yes: Predicate, no: Predicate) -> Predicate:
    return yes if yes == no else either(both(condition, yes), both(negation(condition), no))


def literals(p: Predicate) -> Iterable[Negative | Flag]:
    if isinstance(p, Junction):
        return [literal for part in p.parts for literal in literals(part)]
    return [] if isinstance(p, bool) else [p]


def dims_of(p: Predicate) -> frozenset[int]:
    """The dimensions along which `p` may vary."""
    return frozenset(dim for x in literals(p) for dim in (x.dims if isinstance(x, Flag) else x.value.dims))


def prefix_dim(p: Predicate) -> int | None:
    """If `p` says `position along one dimension < a scalar`, that dimension."""
    dims = dims_of(p)
    return min(dims) if isinstance(p, Negative) and len(dims) == 1 and p.value.split()[0] == lane(min(dims)) else None


def values_of(p: Predicate) -> set[Var]:
    leaves = (leaf for x in literals(p) for leaf in ([x.value] if isinstance(x, Flag) else x.value.leaves))
    return {leaf for leaf in leaves if isinstance(leaf, Var)}
