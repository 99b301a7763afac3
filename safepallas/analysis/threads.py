"""Follows one grid axis through a body: which dimension of each value and buffer runs along it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from safepallas.analysis.linear import Lane, Linear
from safepallas.analysis.scalars import Scalars
from safepallas.ir.dims import signature
from safepallas.ir.numerics import COMPARISONS
from safepallas.ir.program import ACCESSES, INT, Atom, Axis, Const, Op, Program, Span, Var, is_const, walk
from safepallas.ir.prune import EFFECTS

Node = tuple[Hashable, int]
"""A dimension of a variable, a buffer, or a constant input of an op."""


@dataclass
class Thread:
    axis: Axis
    block: int
    size: int
    scalars: Scalars
    dims: dict[Hashable, int] = field(default_factory=dict)
    combining: set[Op] = field(default_factory=set)
    """The reductions and contractions along it."""
    phases: set[Op] = field(default_factory=set)
    """The comparisons of the axis's id with its first or last value."""
    slides: bool = False
    """Whether some block has a halo. Values along the axis may then be longer than a block, and be sliced."""

    def slope(self, form: Linear, value: Atom) -> tuple[int, int]:
        """How a linear form of this value's lanes changes with the axis's id, and with a lane along the axis."""
        return form.terms.get(self.axis.id, 0), form.terms.get(Lane(self.dims.get(value, -1)), 0)

    def is_balanced(self, form: Linear, value: Atom) -> bool:
        """Whether the form depends on the id and the lane only through the position in the array."""
        by_id, by_lane = self.slope(form, value)
        return by_id == by_lane * self.block


def input_key(op: Op, number: int) -> Hashable:
    return op.inputs[number] if isinstance(op.inputs[number], Var) else (op, number)


def _links(op: Op) -> Iterator[tuple[list[Node], str]]:
    """Groups of dimensions that run together, each with what the op does: "keeps", "slides", "combines" or "mixes"."""
    if op.name in ACCESSES:
        view = op.view
        values = [*(input_key(op, number) for number in range(len(op.inputs))), *op.outputs]
        for dim, along in enumerate(view.lane_dims):
            lanes = [(value, along) for value in values if along is not None]
            span, nodes = view.spans[dim], [(view.buffer, dim), *lanes]
            if view.spans_all(dim) and len(op.views) == 1:
                yield nodes, "keeps"
            else:
                fixed = isinstance(span.start, Const) and span == Span(span.start, span.size) and along is not None
                yield nodes, "slides" if fixed and op.name == "load" else "mixes"
        indices = [span.start for span in view.spans if span.start.shape]
        for dim in range(len(view.gather_shape)):
            gathers = op.name == "load" and all(isinstance(index, Var) for index in indices)
            yield [(value, dim) for value in (*values, *indices)], "keeps" if gathers else "mixes"
    elif op.name == "slice":
        for dim, (before, after) in enumerate(zip(op.inputs[0].shape, op.output.shape)):
            effect = "keeps" if before == after else "slides" if op.params["strides"][dim] == 1 else "mixes"
            yield [(input_key(op, 0), dim), (op.output, dim)], effect
    elif op.outputs and not op.regions:
        labels, groups = signature(op), defaultdict(list)
        sides = [
            *((input_key(op, n), own) for n, own in enumerate(labels.inputs)),
            *((var, labels.output) for var in op.outputs),
        ]
        for value, own in sides:
            for dim, label in enumerate(own):
                groups[label].append((value, dim))
        yield from (([node], "mixes") for node in groups.pop(None, []))
        yield from ((nodes, "keeps" if label in labels.output else "combines") for label, nodes in groups.items())


def spread(program: Program, thread: Thread, seeds: list[Node]) -> bool:
    """Adds every dimension that runs in lockstep with the seeds. False if some op mixes lanes along one."""
    links: dict[Node, list[tuple[list[Node], str, Op]]] = defaultdict(list)
    for op in walk(program.body):
        for nodes, effect in _links(op):
            for node in nodes:
                links[node].append((nodes, effect, op))
    todo = list(seeds)
    while todo:
        thing, dim = node = todo.pop()
        if thing in thread.dims:
            if thread.dims[thing] != dim:
                return False
            continue
        thread.dims[thing] = dim
        for nodes, effect, op in links[node]:
            if effect == "mixes" or effect == ("combines" if thread.slides else "slides"):
                return False
            thread.combining |= {op} if effect == "combines" else set()
            todo += nodes
    return True


def _uses_positions_soundly(program: Program, thread: Thread) -> bool:
    """Whether the id, and positions within the block, only ever add up to positions in the array."""
    scalars, axis = thread.scalars, thread.axis
    skewed: set[Atom] = {axis.id} if axis.size != 1 else set()
    for op in walk(program.body):
        if op.name != "iota" and skewed.isdisjoint(op.uses()):
            continue
        forms = [scalars.linear(x) for x in op.inputs]
        if (
            op.name == "eq"
            and op.inputs[0] is axis.id
            and any(is_const(op.inputs[1], end) for end in (0, (axis.size or 0) - 1))
        ):
            thread.phases.add(op)
        elif op.name in COMPARISONS and forms[0] is not None and forms[1] is not None:
            if not thread.is_balanced(forms[0] - forms[1], op.output) and axis.size != 1:
                return False
        elif (
            op.views
            or op.regions
            or len(op.outputs) != 1
            or (form := scalars.linear(op.output)) is None
            or op.output in form.terms
            or op.output.dtype != INT  # a narrower position could wrap round in a wider block
        ):
            return False
        elif not thread.is_balanced(form, op.output) and axis.size != 1:
            skewed.add(op.output)
    return all(
        operand.buffer in thread.dims and dim == operand.kept_dims[thread.dims[operand.buffer]]
        for operand in program.operands
        for dim, block in enumerate(operand.block)
        if block.index in skewed
    )


def follow(program: Program, axis: Axis) -> Thread | None:
    """The axis's thread, or None if the body does more along it than keep lanes apart, slide or combine them."""
    scalars = Scalars(program.definitions, program.axes)
    seeds: list[Node] = []
    extents, strides = set(), set()
    for operand in program.operands:
        for dim, kept in enumerate(operand.kept_dims):
            block = operand.block[kept]
            if block.index is axis.id and block.aligned:
                extents.add((block.size, operand.shape[kept]))
            elif (form := scalars.linear(block.index)) and form.terms.keys() == {axis.id} and operand.result is None:
                strides.add(form.terms[axis.id] * block.unit)
            else:
                continue
            seeds.append((operand.buffer, dim))
    if len(extents) != 1 or any(op.name in EFFECTS for op in walk(program.body)):
        return None
    [(width, size)] = extents
    thread = Thread(axis, width, size, scalars, slides=bool(strides))
    if not (width and size) or math.ceil(size / width) != axis.size or (axis.size == 1 and width == size):
        return None
    if strides - {width} or not spread(program, thread, seeds):
        return None
    tiled = all((buffer, thread.dims[buffer]) in seeds for buffer in program.operand_of if buffer in thread.dims)
    return thread if tiled and _uses_positions_soundly(program, thread) else None
