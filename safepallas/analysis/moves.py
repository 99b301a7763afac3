"""Follows a predicate through an op that moves lanes."""

import math
from collections.abc import Callable, Iterator, Sequence

from safepallas.analysis.lanes import Intractable, Lanes
from safepallas.analysis.linear import Linear, lane
from safepallas.analysis.predicates import Predicate, both, dims_of, either, negation
from safepallas.ir.dims import signature
from safepallas.ir.program import Op, Shape

Piece = tuple[int, Predicate, dict[int, Linear]]
"""Part of a result: the input that it comes from, the lanes that it fills, and where they lay along moved dims."""


def reshape_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of dimensions, leaving out those of size 1, that a reshape turns into each other."""
    sides = [[dim for dim, size in enumerate(shape) if size != 1] for shape in (before, after)]
    groups: list[tuple[list[int], list[int]]] = []
    while all(sides):
        old, new = [sides[0].pop(0)], [sides[1].pop(0)]
        while excess := math.prod(before[d] for d in old) - math.prod(after[d] for d in new):
            (new if excess > 0 else old).append(sides[excess > 0].pop(0))
        groups.append((old, new))
    return groups


def unit_destinations(before: Shape, after: Shape) -> dict[int, list[int]]:
    """For each dimension of size 1, those of a reshape's result that would be empty if it were."""

    def units_at(shape: Shape, offset: int) -> list[int]:
        return [dim for dim, size in enumerate(shape) if size == 1 and math.prod(shape[:dim]) == offset]

    found: dict[int, list[int]] = {}
    for offset in {math.prod(before[:dim]) for dim, size in enumerate(before) if size == 1}:
        old, new = units_at(before, offset), units_at(after, offset)
        around = [
            dim for dim, size in enumerate(after) if math.prod(after[:dim]) <= offset <= math.prod(after[: dim + 1])
        ]
        found |= {dim: [new[i]] if len(old) == len(new) else new or around for i, dim in enumerate(old)}
    return found


def _reshape(lanes: Lanes, op: Op) -> Iterator[Piece]:
    before, after, positions = op.inputs[0].shape, op.output.shape, {}
    for old, new in reshape_groups(before, after):
        strides = {dim: math.prod(after[d] for d in new if d > dim) for dim in new}
        for dim in old:
            inner = math.prod(before[d] for d in old if d > dim)
            span = inner * before[dim]
            # New dimensions that lie wholly outside or inside this one drop out, which keeps the form simple.
            used = [d for d in new if strides[d] % span]
            coarse = [d for d in used if inner % (strides[d] * after[d])]
            if all(strides[d] % inner == 0 for d in coarse):
                position = sum((lane(d) * (strides[d] // inner) for d in coarse), Linear())
            else:
                position = sum((lane(d) * strides[d] for d in used), Linear()) // inner
            wraps = lanes.scalars.bounds(position, after)[1] >= before[dim]
            positions[dim] = position % before[dim] if wraps else position
    yield 0, True, positions


def _slice(lanes: Lanes, op: Op) -> Iterator[Piece]:
    windows = enumerate(zip(op.params["starts"], op.params["strides"], op.output.shape))
    yield 0, True, {dim: lane(dim) * (stride * (size > 1)) + start for dim, (start, stride, size) in windows}


def _flip(lanes: Lanes, op: Op) -> Iterator[Piece]:
    yield 0, True, {dim: -lane(dim) + op.output.shape[dim] - 1 for dim in op.params["axes"]}


def _between(lanes: Lanes, op: Op, dim: int, start: int, stop: int) -> Predicate:
    shape = op.output.shape
    return both(negation(lanes.less(lane(dim), start, shape)), lanes.less(lane(dim), stop, shape))


def _concatenate(lanes: Lanes, op: Op) -> Iterator[Piece]:
    dim, start = op.params["axis"], 0
    for number, x in enumerate(op.inputs):
        yield number, _between(lanes, op, dim, start, start + x.shape[dim]), {dim: lane(dim) - start}
        start += x.shape[dim]


def _roll(lanes: Lanes, op: Op) -> Iterator[Piece]:
    dim, shift = op.params["axis"], lanes.linear(op.inputs[1])
    wrapped = lanes.less(lane(dim), shift, op.output.shape)
    yield 0, wrapped, {dim: lane(dim) - shift + op.output.shape[dim]}
    yield 0, negation(wrapped), {dim: lane(dim) - shift}


def _pad(lanes: Lanes, op: Op) -> Iterator[Piece]:
    config, sizes = op.params["config"], op.inputs[0].shape
    if any(interior for _, _, interior in config):
        raise Intractable
    inside = both(*(_between(lanes, op, dim, low, low + sizes[dim]) for dim, (low, _, _) in enumerate(config)))
    yield 0, inside, {dim: lane(dim) - low for dim, (low, _, _) in enumerate(config)}
    yield 1, negation(inside), {}


def _in_lockstep(lanes: Lanes, op: Op) -> Iterator[Piece]:
    yield 0, True, {}


_PIECES: dict[str, Callable[[Lanes, Op], Iterator[Piece]]] = {
    "broadcast": _in_lockstep,
    "transpose": _in_lockstep,
    "reshape": _reshape,
    "slice": _slice,
    "flip": _flip,
    "concatenate": _concatenate,
    "roll": _roll,
    "pad": _pad,
}


def moved_inputs(op: Op) -> int:
    """How many of the op's inputs are moved, rather than say where to."""
    return 1 if op.name in ("roll", "gather") else len(op.inputs)


def move(lanes: Lanes, op: Op, predicates: Sequence[Predicate]) -> Predicate:
    """The predicate on the op's output, given one for each moved input. The op is one of the new body."""
    labels, shape, first = signature(op), op.output.shape, predicates[0]
    if 0 in shape:
        return first is not False
    if all(p == first for p in predicates) and dims_of(first) <= labels.dim_map(0).keys():
        return lanes.relabel(first, labels.dim_map(0), shape)
    try:
        if op.name not in _PIECES:
            raise Intractable
        found = []
        for number, where, positions in _PIECES[op.name](lanes, op):
            positions = {dim: lane(new) for dim, new in labels.dim_map(number).items()} | positions
            found.append(both(where, lanes.substitute(predicates[number], _lookup(positions), shape)))
        return lanes.bounded(either(*found), shape)
    except Intractable:
        return lanes.through(op, predicates)


def _lookup(positions: dict[int, Linear]) -> Callable[[int], Linear]:
    return lambda dim: positions.get(dim, Linear())


def repack(lanes: Lanes, op: Op, p: Predicate) -> Predicate:
    """The lanes of a `bitcast`'s output that take any bit from a lane where `p` holds."""
    before, after = op.inputs[0].shape, op.output.shape
    dim = next((dim for dim in dims_of(p) if before[dim] != after[dim]), None)
    if dim is None:
        return p
    mask, (words, parts) = lanes.compact(p, before), sorted((before[dim], after[dim]))
    head, tail = mask.shape[:dim], mask.shape[dim + 1 :]
    split = (*head, words, parts // words, *tail)
    if after[dim] == words:
        return lanes.flag(lanes.b.reduce("or", lanes.b.reshape(mask, split), [dim + 1]), dims_of(p))
    spread = lanes.b.broadcast(mask, split, (d for d in range(len(split)) if d != dim + 1))
    return lanes.flag(lanes.b.reshape(spread, (*head, parts, *tail)), dims_of(p))
