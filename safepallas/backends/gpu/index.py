"""Positions along one dimension, for every register of every thread.

An `Index` is a sum of run-time terms and a table of constants with one entry for each register. Keeping the two apart
is what lets an access use one address register and many immediate offsets, prove that neighbouring registers form an
aligned vector, and drop the guards that cannot fail.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safepallas.ir.builder import Builder
from safepallas.ir.program import INT, TRUE, Atom, Const, const

LEAST, MOST = -(2**31), 2**31 - 1


class Term(NamedTuple):
    value: Atom
    low: int = LEAST
    high: int = MOST
    divisor: int = 1


def _shrink(table: np.ndarray) -> np.ndarray:
    """Keeps one entry along each axis that the table does not vary along."""
    for axis in range(table.ndim):
        if (table == (first := table.take([0], axis))).all():
            table = first
    return table.reshape(()) if table.size == 1 else table


class Index:
    def __init__(self, table: ArrayLike = 0, terms: Mapping[Term, int] | None = None) -> None:
        self.table = _shrink(np.asarray(table, np.int64))
        self.terms = {term: factor for term, factor in (terms or {}).items() if factor}

    @staticmethod
    def of(value: Atom, low: int = LEAST, high: int = MOST, divisor: int = 1) -> Index:
        if isinstance(value, Const):
            return Index(int(value.value))
        return Index(low) if low == high else Index(0, {Term(value, low, high, max(1, divisor)): 1})

    def __add__(self, other: Index | int) -> Index:
        other = other if isinstance(other, Index) else Index(other)
        terms = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in self.terms | other.terms}
        return Index(self.table + other.table, terms)

    def __mul__(self, factor: int) -> Index:
        return Index(self.table * factor, {term: old * factor for term, old in self.terms.items()})

    @cached_property
    def key(self) -> Hashable:
        return frozenset(self.terms.items()), self.table.shape, self.table.tobytes()

    @cached_property
    def range(self) -> tuple[int, int]:
        ends = [sorted((term.low * factor, term.high * factor)) for term, factor in self.terms.items()]
        low, high = int(self.table.min()) + sum(e[0] for e in ends), int(self.table.max()) + sum(e[1] for e in ends)
        return (low, high) if low >= LEAST and high <= MOST else (LEAST, MOST)

    @property
    def term_divisor(self) -> int:
        """A divisor of the run-time part; 0 if there is none."""
        return math.gcd(*(factor * term.divisor for term, factor in self.terms.items()))

    def _vector_starts(self, width: int, step: int) -> Index | None:
        if any(term.value.shape[-1:] not in ((), (1,)) for term in self.terms):
            return None
        if self.table.shape[-1:] in ((), (1,)):
            return None if step else self
        vectors = self.table.reshape(*self.table.shape[:-1], -1, width)
        return (
            Index(vectors[..., 0], self.terms)
            if (vectors - vectors[..., :1] == np.arange(width) * step).all()
            else None
        )

    def vector_starts(self, width: int) -> Index | None:
        """Where each vector starts, if every `width` registers of the last axis hold an aligned run of positions."""
        starts = self._vector_starts(width, 1)
        return starts if starts and starts.term_divisor % width == 0 and not (starts.table % width).any() else None

    def same_in_vectors(self, width: int) -> Index | None:
        """The position of each vector, if its `width` registers share one."""
        return self._vector_starts(width, 0)


def flatten(indices: Iterable[Index], strides: Iterable[int]) -> Index:
    return sum((index * stride for index, stride in zip(indices, strides)), Index())


def strides_of(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(shape)
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


class Indexer:
    """Emits the arithmetic that an `Index` cannot do symbolically. It is valid within one region of the builder."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._values: dict[Hashable, Atom] = {}

    def run_time_part(self, index: Index) -> Atom:
        total: Atom = const(0)
        for term, factor in sorted(index.terms.items(), key=lambda item: math.prod(item[0].value.shape)):
            total = self.b.add(total, self.b.mul(term.value, const(factor)))
        return total

    def value(self, index: Index) -> Atom:
        if index.key not in self._values:
            table = index.table.astype(INT)
            numbers = self.b.emit("numbers", [], table.shape, INT, table=table) if table.ndim else const(table)
            self._values[index.key] = self.b.add(self.run_time_part(index), numbers)
        return self._values[index.key]

    def within(self, index: Index, size: int) -> Atom:
        """Whether each position is from 0 up to `size`."""
        low, high = index.range
        if low >= 0:
            return TRUE if high < size else self.b.less(self.value(index), size)
        return self.b.less(self.b.convert(self.value(index), np.uint32), size)

    def divmod(self, index: Index, size: int) -> tuple[Index, Index]:
        """Floor division. Only the part of the index that can cross a multiple of `size` is computed at run time."""
        if index.range == (LEAST, MOST):
            return self._divide(index, size)
        whole = Index(index.table // size, {t: f // size for t, f in index.terms.items() if f % size == 0})
        rest = Index(index.table % size, {t: f for t, f in index.terms.items() if f % size})
        if rest.range[0] >= 0 and rest.range[1] < size:
            return whole, rest
        unit = math.gcd(size, *rest.terms.values())  # what lies below it, such as the lanes of a vector, stays static
        units = Index(rest.table // unit, {term: factor // unit for term, factor in rest.terms.items()})
        quotient, remainder = self._divide(units, size // unit)
        return whole + quotient, remainder * unit + Index(rest.table % unit)

    def _divide(self, index: Index, size: int) -> tuple[Index, Index]:
        b, x, (low, high) = self.b, self.value(index), index.range
        if size == 1:
            return index, Index()
        if size.bit_count() == 1:
            quotient, remainder = (
                b.apply("shift_right_arithmetic", x, size.bit_length() - 1),
                b.apply("and", x, size - 1),
            )
        else:
            quotient, remainder = b.apply("div", x, size), b.apply("rem", x, size)
            if low < 0:
                below = b.less(remainder, 0)
                quotient = b.select(below, b.sub(quotient, 1), quotient)
                remainder = b.select(below, b.add(remainder, size), remainder)
        return Index.of(quotient, low // size, high // size), Index.of(remainder, 0, size - 1)

    def unflatten(self, index: Index, shape: Iterable[int]) -> list[Index]:
        """The position along each dimension. The first is not wrapped, so one past the end stays past the end."""
        indices: list[Index] = []
        for size in reversed(tuple(shape)[1:]):
            index, position = self.divmod(index, size)
            indices.insert(0, position)
        return [index, *indices]
