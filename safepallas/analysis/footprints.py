"""Where in an array each program's blocks and windows fall, for the whole grid at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from safepallas.analysis.kleene import MAYBE, YES, Known, encode
from safepallas.analysis.lanes import Lanes
from safepallas.analysis.linear import Lane, Linear, Term, lane
from safepallas.analysis.predicates import Negative, dims_of, parts_of
from safepallas.analysis.regions import as_box
from safepallas.analysis.skeleton import MOST_PROGRAMS, Skeleton
from safepallas.ir.builder import Builder
from safepallas.ir.program import BOOL, ZERO, Atom, Axis, Const, Op, Operand, Program, Shape, Span, View, is_const

MOST_BOXES = 2**22
"""More irregular blocks or windows than this are left for a run to check."""
MOST_LANE_BOXES = 2**19
"""The same, for the lanes of strided and gathered accesses."""


@dataclass(frozen=True)
class Boxes:
    """A box for each of some programs, in the order that they run."""

    starts: np.ndarray
    """One row a box."""
    sizes: np.ndarray
    """One row a box."""
    ids: np.ndarray
    """The program's ids, one row a box."""
    owners: np.ndarray
    """Equal for boxes of programs that share all their parallel ids."""


def _boxes(
    program: Program, skeleton: Skeleton, starts: Sequence[Known], sizes: Sequence[Known], path: np.ndarray
) -> Boxes | None:
    known = [*starts, *sizes]
    if any(x is None for x in known) or (path == MAYBE).any() or any(axis.size is None for axis in program.axes):
        return None
    grid = np.broadcast_shapes(path.shape, *map(np.shape, known))
    # Two steps of an axis that the boxes ignore show all that its other steps would.
    twice = [min(2, axis.size or 0) for axis in program.axes] + [1] * (len(grid) - len(program.axes))
    grid = tuple(size if size != 1 else least for size, least in zip(grid, twice))
    if math.prod(grid) > MOST_BOXES:
        return None
    chosen = np.broadcast_to(path == YES, grid)
    ids = np.argwhere(chosen)[:, : len(program.axes)]
    columns = [np.broadcast_to(start, grid)[chosen].astype(np.int64) for start in known]
    owners = np.zeros(len(ids), np.int64)
    for column, axis in zip(ids.T, program.axes):
        owners = owners * (axis.size or 1) + column if axis.parallel else owners
    table = np.stack(columns, 1) if columns else np.zeros((len(ids), 0), np.int64)
    return Boxes(table[:, : len(starts)], table[:, len(starts) :], ids, owners)


def blocks_of(program: Program, skeleton: Skeleton, operand: Operand, every: bool = False) -> Boxes | None:
    """The operand's blocks, or None if data decides where they are. With `every`, no program is left out."""
    grid = [(axis.size or 0) if every else 1 for axis in program.axes] + [1] * (skeleton.rank - len(program.axes))
    indices = [skeleton.read(block.index) for block in operand.block]
    starts = [
        None if i is None else i.astype(np.int64) * block.unit + block.offset
        for i, block in zip(indices, operand.block)
    ]
    return _boxes(program, skeleton, starts, tuple(block.size for block in operand.block), np.full(grid, YES))


def _builder_of(program: Program) -> Builder:
    """A builder that knows the program's values, for reading predicates off them."""
    builder = Builder()
    builder.definitions.update(program.definitions)
    return builder


def _evaluated(skeleton: Skeleton, form: Linear | None, lanes: Mapping[Term, np.ndarray]) -> Known:
    """A linear form in every program, with a trailing dimension for each of the `lanes`."""
    if form is None:
        return None
    total = np.full((1,) * (skeleton.rank + len(lanes)), form.constant, np.int64)
    for term, factor in form.terms.items():
        if (value := lanes.get(term, skeleton.env.get(term))) is None:  # type: ignore[arg-type]
            return None
        total = total + value.reshape(value.shape + (1,) * (total.ndim - value.ndim)).astype(np.int64) * factor
    return total


def windows_of(program: Program, skeleton: Skeleton, op: Op) -> Boxes | None:
    """The windows that an access touches, or None unless program ids decide them.

    Along a stride, or an index array that is linear in its lanes but is no window, each lane is a box of its own.
    """
    view, known = op.view, Lanes(_builder_of(program), program.axes)
    forms = [known.scalars.linear(s.start) if s.start.shape else Linear.of(_term(s.start)) for s in view.spans]
    if view.gather_shape and (box := as_box(view, known.scalars.linear)):
        forms, view = [start for start, _ in box], View(view.buffer, tuple(Span(ZERO, size) for _, size in box))
    strided = (dim for span, dim in zip(view.spans, view.lane_dims) if dim is not None and span.stride != 1)
    apart = [*range(len(view.gather_shape)), *strided]
    count = math.prod(view.shape[dim] for dim in apart) * program.size
    if any(span.length for span in view.spans) or (apart and not 0 < count <= MOST_LANE_BOXES):
        return None
    places = np.indices([1] * skeleton.rank + [view.shape[dim] for dim in apart], sparse=True)[skeleton.rank :]
    lanes: dict[Term, np.ndarray] = dict(zip(map(Lane, apart), places))
    path = skeleton.paths[op].reshape(skeleton.paths[op].shape + (1,) * len(apart))
    lengths: list[Known] = list(view.shape)
    for part in parts_of(known.truth(op.inputs[0])):  # an edge's mask only shortens a box, or takes it away
        if not isinstance(part, Negative):
            return None
        along = min(dims_of(part) - set(apart), default=None)
        if (rest := _evaluated(skeleton, part.value if along is None else part.value - lane(along), lanes)) is None:
            return None
        if along is None:
            path = np.minimum(path, encode(rest < 0, BOOL))
        else:
            lengths[along] = np.clip(-rest, 0, lengths[along])
    starts, sizes = [], []
    for span, dim, start in zip(view.spans, view.lane_dims, forms):
        starts.append(_evaluated(skeleton, start + lane(dim) * span.stride if dim in apart else start, lanes))  # type: ignore[arg-type, operator]
        sizes.append(1 if dim is None or dim in apart else lengths[dim])
    return _boxes(program, skeleton, starts, sizes, path)


def _term(scalar: Atom) -> Term | int:
    return int(scalar.value) if isinstance(scalar, Const) else scalar


class Cells:
    """The array, cut at every side of every box, so that each cell is wholly in or out of each box."""

    def __init__(self, shape: Shape, many: Sequence[Boxes]) -> None:
        self.cuts = [
            np.unique(
                np.clip(
                    np.concatenate(
                        [[0, size], *(b.starts[:, dim] + end for b in many for end in (0, b.sizes[:, dim]))]
                    ),
                    0,
                    size,
                )
            )
            for dim, size in enumerate(shape)
        ]
        self.tractable = math.prod(map(len, self.cuts)) <= 4 * MOST_PROGRAMS

    def total(self, boxes: Boxes, weights: np.ndarray | int = 1) -> np.ndarray:
        """For each cell, the sum of the weights of the boxes that hold it."""
        sums = np.zeros([len(cuts) for cuts in self.cuts] or [1], np.int64)
        sides = [
            [
                np.searchsorted(cuts, np.clip(boxes.starts[:, dim] + end, 0, cuts[-1]))
                for end in (0, boxes.sizes[:, dim])
            ]
            for dim, cuts in enumerate(self.cuts)
        ]
        for corner in product((0, 1), repeat=len(sides)):
            where = tuple(side[end] for side, end in zip(sides, corner)) or np.zeros(len(boxes.owners), int)
            np.add.at(sums, where, weights * (-1) ** sum(corner))
        for dim in range(len(sides)):
            sums = sums.cumsum(dim)
        return sums[(slice(-1),) * len(sides)].reshape([len(cuts) - 1 for cuts in self.cuts])

    def within(self, boxes: Boxes, number: int) -> tuple[slice, ...]:
        """The cells of one box."""
        sides = zip(self.cuts, boxes.starts[number], boxes.sizes[number])
        return tuple(slice(*np.searchsorted(cuts, [start, start + size])) for cuts, start, size in sides)

    def first(self, chosen: np.ndarray) -> list[tuple[int, int]]:
        """The extent, along each dimension, of the first chosen cell."""
        return [(int(cuts[i]), int(cuts[i + 1])) for cuts, i in zip(self.cuts, np.argwhere(chosen)[0])]


def holding(boxes: Boxes, cell: Sequence[tuple[int, int]]) -> np.ndarray:
    """The numbers of the boxes that hold a cell."""
    corner = np.array([start for start, _ in cell], np.int64)
    return np.flatnonzero(((boxes.starts <= corner) & (corner < boxes.starts + boxes.sizes)).all(1))


def describe_cell(name: str, cell: Sequence[tuple[int, int]]) -> str:
    return f"`{name}[{', '.join(f'{start}:{stop}' for start, stop in cell) or '...'}]`"


def counting_axes(program: Program, operand: Operand) -> list[Axis] | None:
    """If each dimension of an operand is whole or counted through by an axis of its own, those axes.

    Such blocks cover the array and never overlap, which spares the checks a look at every program.
    """
    axes, found = {axis.id: axis for axis in program.axes}, []
    for block, size in zip(operand.block, operand.shape):
        axis = axes.pop(block.index, None)  # type: ignore[arg-type]
        count = axis.size if axis else 1 if is_const(block.index, 0) else None
        if not (block.aligned and block.size) or count != -(-size // block.size):
            return None
        found += [axis] if axis else []
    return found if all(axis.size for axis in program.axes) else None


def has_own_blocks(program: Program, operand: Operand) -> bool:
    """Whether it is plain that no two parallel programs share a block, and that visits to one are consecutive."""
    counting = counting_axes(program, operand)
    moving = [axis for axis in program.axes if axis.size != 1]
    others = [axis for axis in moving if axis not in (counting or ())]
    return (
        counting is not None and moving[len(moving) - len(others) :] == others and not any(a.parallel for a in others)
    )
