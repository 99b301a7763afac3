"""What is known of integer values without running anything: linear forms, ranges, divisors and dependence."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import islice, product
from typing import Any

import jax.numpy as jnp

from safepallas.analysis.linear import Lane, Linear, Quotient, lane
from safepallas.ir.dims import MOVES, signature
from safepallas.ir.numerics import is_int
from safepallas.ir.program import BOOL, Atom, Axis, Const, Op, Shape, Var

Range = tuple[int, int]


def _corners(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    def rule(x: Range, y: Range) -> Range:
        values = [function(a, b) for a, b in product(x, y)]
        return min(values), max(values)

    return rule


def _truncated(x: int, y: int) -> int:
    return abs(x) // y * (1 if x >= 0 else -1)


_RANGES: dict[str, Callable[..., Range | None]] = {
    "add": _corners(lambda x, y: x + y),
    "sub": _corners(lambda x, y: x - y),
    "mul": _corners(lambda x, y: x * y),
    "min": _corners(min),
    "max": _corners(max),
    "neg": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (0, max(-x[0], x[1])),
    "sign": lambda x: (-(x[0] < 0), int(x[1] > 0)),
    "div": lambda x, y: _corners(_truncated)(x, y) if y[0] > 0 else None,
    "rem": lambda x, y: (min(0, max(x[0], 1 - y[1])), max(0, min(x[1], y[1] - 1))) if y[0] > 0 else None,
    "and": lambda x, y: (0, min(r[1] for r in (x, y) if r[0] >= 0)) if max(x[0], y[0]) >= 0 else None,
    "select": lambda _, x, y: (min(x[0], y[0]), max(x[1], y[1])),
    "convert": lambda x: x,
    "multiple_of": lambda x: x,
    "absent_unless": lambda x, _: x,
    "mark": lambda x, _: x,
    "loop": lambda count: (0, max(0, count[1] - 1)),
}


@cache
def _limits(dtype: Any) -> Range:
    return (0, 1) if dtype == BOOL else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


class Scalars:
    """`definitions` may still be growing, in order of definition, as a builder's does."""

    def __init__(self, definitions: Mapping[Var, Op], axes: Iterable[Axis]) -> None:
        self.definitions = definitions
        self._ranges: dict[Var, Range] = {a.id: (0, max(0, (2**31 if a.size is None else a.size) - 1)) for a in axes}
        self._linear: dict[Var, Linear] = {var: Linear.of(var if r[1] else 0) for var, r in self._ranges.items()}
        self._divisors: dict[Var, int] = {}
        self._ids: dict[Var, frozenset[Var] | None] = {var: frozenset({var}) for var in self._ranges}
        self._seen = 0

    def _catch_up(self) -> None:
        """Works forwards, since chains of definitions can be deeper than Python's stack."""
        if self._seen == len(self.definitions):
            return
        fresh, self._seen = list(islice(self.definitions.items(), self._seen, None)), len(self.definitions)
        for var, op in fresh:
            ids = [None if op.views or op.name in ("loop", "prng_bits") else frozenset(), *map(self.ids, op.inputs)]
            self._ids[var] = None if None in ids else frozenset().union(*ids)  # type: ignore[arg-type]
            if is_int(var.dtype) and op.name == "sort":
                self._ranges[var] = self.range(op.inputs[op.outputs.index(var)])
            elif is_int(var.dtype) and len(op.outputs) == 1:
                self._ranges[var] = self._range_of(op)
                self._divisors[var] = self._divisor_of(op)
                if (linear := self._linear_of(op)) is not None:
                    (low, high), (least, most) = self.bounds(linear, var.shape), _limits(var.dtype)
                    if least <= low and high <= most:  # else it may wrap round
                        self._linear[var] = linear
                        self._ranges[var] = max(low, self._ranges[var][0]), min(high, self._ranges[var][1])

    def range(self, atom: Atom) -> Range:
        """The least and greatest value of any lane of an integer or bool."""
        if isinstance(atom, Const):
            return int(atom.value), int(atom.value)
        self._catch_up()
        return self._ranges.get(atom) or _limits(atom.dtype)

    def divisor(self, atom: Atom) -> int:
        """The largest known divisor of an integer; 0 for zero."""
        self._catch_up()
        return abs(int(atom.value)) if isinstance(atom, Const) else self._divisors.get(atom, 1)

    def ids(self, atom: Atom) -> frozenset[Var] | None:
        """The program ids that decide a value, or None if memory or a loop has a say."""
        self._catch_up()
        return frozenset() if isinstance(atom, Const) else self._ids.get(atom)

    def linear(self, atom: Atom) -> Linear | None:
        """An integer's linear form. Every scalar has one, if only itself."""
        if not is_int(atom.dtype):
            return None
        if isinstance(atom, Const):
            return Linear.of(int(atom.value))
        self._catch_up()
        return self._linear.get(atom, None if atom.shape else Linear.of(atom))

    def bounds(self, linear: Linear, shape: Shape = ()) -> Range:
        low = high = linear.constant
        for term, factor in linear.terms.items():
            if isinstance(term, Quotient):
                ends = tuple(max(0, end) // term.denominator for end in self.bounds(term.numerator, shape))
            else:
                ends = (0, max(0, shape[term.dim] - 1)) if isinstance(term, Lane) else self.range(term)
            low, high = low + min(end * factor for end in ends), high + max(end * factor for end in ends)
        return low, high

    def _range_of(self, op: Op) -> Range:
        limits, found = _limits(op.output.dtype), None
        if op.name in ("iota", "arg_reduce"):
            found = 0, max(0, max((op.inputs or op.outputs)[0].shape) - 1)
        elif all(is_int(x.dtype) or x.dtype == BOOL for x in op.inputs):
            ranges = [self.range(x) for x in op.inputs]
            if op.name in MOVES:
                found = min(r[0] for r in ranges), max(r[1] for r in ranges)
            elif op.name in ("reduce", "cumulate") and op.params["kind"] in ("sum", "min", "max"):
                terms = math.prod(op.inputs[0].shape) if op.params["kind"] == "sum" else 1
                found = (
                    (min(0, ranges[0][0]) * terms, max(0, ranges[0][1]) * terms)
                    if 0 not in op.inputs[0].shape
                    else None
                )
            elif op.name in _RANGES:
                found = _RANGES[op.name](*ranges)
        return found if found and limits[0] <= found[0] and found[1] <= limits[1] else limits

    def _divisor_of(self, op: Op) -> int:
        divisors = [self.divisor(x) for x in op.inputs if is_int(x.dtype)]
        if op.name in ("add", "sub", "neg", "min", "max", "select", "rem", "broadcast", "mul"):
            found = math.prod(divisors) if op.name == "mul" else math.gcd(*divisors)
            may_wrap = self._ranges[op.output] == _limits(op.output.dtype)
            return found & -found if may_wrap else found
        return math.lcm(op.params["divisor"], *divisors) if op.name == "multiple_of" else 1

    def _linear_of(self, op: Op) -> Linear | None:
        if op.name == "iota":
            return lane(op.params["axis"])
        if op.name in ("absent_unless", "mark"):
            return self.linear(op.inputs[0])
        forms = [form for x in op.inputs if (form := self.linear(x)) is not None]
        if not forms or len(forms) != len(op.inputs):
            return None
        x, y = forms[0], forms[-1]
        if op.name in ("broadcast", "reshape", "transpose"):
            moved = signature(op).dim_map(0)
            return x.substitute(lambda dim: lane(moved[dim])) if x.dims <= moved.keys() else None
        if op.name == "mul" and not (x.terms and y.terms):
            return x * y.constant if x.terms else y * x.constant
        if op.name in ("add", "sub"):
            return x + y if op.name == "add" else x - y
        return -x if op.name == "neg" else x if op.name in ("convert", "multiple_of") else None
