"""Integer expressions that are linear in scalars and in the position of a lane."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from safepallas.ir.program import Var


@dataclass(frozen=True)
class Lane:
    """A lane's position along one dimension of its value."""

    dim: int


@dataclass(frozen=True)
class Quotient:
    """The floor of a ratio whose numerator is never negative."""

    numerator: Linear
    denominator: int


Term = Var | Lane | Quotient


class Linear:
    __slots__ = ("constant", "shape_key", "terms")

    def __init__(self, terms: Mapping[Term, int] | None = None, constant: int = 0) -> None:
        self.terms = {term: factor for term, factor in (terms or {}).items() if factor}
        self.constant = int(constant)
        self.shape_key = frozenset(self.terms.items())
        """Equal for two expressions that differ by a constant."""

    @staticmethod
    def of(value: Term | Linear | int) -> Linear:
        if isinstance(value, Linear):
            return value
        return Linear({value: 1}) if isinstance(value, Term) else Linear(None, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and self.constant == other.constant and self.shape_key == other.shape_key

    def __hash__(self) -> int:
        return hash((self.shape_key, self.constant))

    def __add__(self, other: Linear | int) -> Linear:
        other = Linear.of(other)
        terms = self.terms | {term: self.terms.get(term, 0) + factor for term, factor in other.terms.items()}
        return Linear(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        return Linear({term: old * int(factor) for term, old in self.terms.items()}, self.constant * int(factor))

    def __neg__(self) -> Linear:
        return self * -1

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -Linear.of(other)

    def __floordiv__(self, denominator: int) -> Linear:
        if not self.terms:
            return Linear(None, self.constant // denominator)
        return self if denominator == 1 else Linear.of(Quotient(self, denominator))

    def __mod__(self, denominator: int) -> Linear:
        return self - self // denominator * denominator

    @property
    def leaves(self) -> set[Var | Lane]:
        nested = (term.numerator.leaves if isinstance(term, Quotient) else {term} for term in self.terms)
        return set().union(*nested)

    @property
    def dims(self) -> frozenset[int]:
        return frozenset(leaf.dim for leaf in self.leaves if isinstance(leaf, Lane))

    def split(self) -> tuple[Linear, Linear]:
        """The part that varies between lanes, and the rest."""
        varying = Linear({term: factor for term, factor in self.terms.items() if Linear.of(term).dims})
        return varying, self - varying

    def substitute(self, position: Callable[[int], Linear]) -> Linear:
        """The expression with `position(dim)` in place of each lane position."""
        total = Linear(None, self.constant)
        for term, factor in self.terms.items():
            if isinstance(term, Quotient):
                total += term.numerator.substitute(position) // term.denominator * factor
            else:
                total += (position(term.dim) if isinstance(term, Lane) else Linear.of(term)) * factor
        return total


def lane(dim: int) -> Linear:
    return Linear.of(Lane(dim))
