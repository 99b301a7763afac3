"""Which lanes of a block lie inside its array, and which lanes of a view inside its buffer."""

from collections.abc import Callable

import numpy as np

from safepallas.analysis.lanes import Intractable, Lanes
from safepallas.analysis.linear import Linear, lane
from safepallas.analysis.predicates import Flag, Predicate, both, dims_of, literals, negation
from safepallas.ir.program import BOOL, Atom, Buffer, Op, Operand, Shape, Space, Span, View, const


def _within(lanes: Lanes, position: Linear, low: Linear | int, high: Linear | int, shape: Shape) -> Predicate:
    return both(negation(lanes.less(position, low, shape)), lanes.less(position, high, shape))


def edges(lanes: Lanes, operand: Operand) -> dict[int, Predicate]:
    """For each dimension of an operand's buffer that may overhang, the lanes that are in the array.

    The operand's indices must be values of the body that `lanes` builds.
    """
    found = {}
    for dim, kept in enumerate(operand.kept_dims):
        block, size = operand.block[kept], operand.shape[kept]
        position = lanes.linear(block.index) * block.unit + block.offset + lane(dim)
        if not block.aligned:
            found[dim] = _within(lanes, position, 0, size, operand.buffer.shape)
        elif size % block.size if size and block.size else block.size:
            found[dim] = lanes.less(position, size, operand.buffer.shape)
    return {dim: p for dim, p in found.items() if p is not True}


def limits(view: View, dim: int) -> tuple[list[Atom], list[Atom]]:
    """The lower and upper bounds on positions along a dimension: the buffer's, and those of enclosing views."""
    span = view.spans[dim]
    return [const(0), *filter(None, [span.low])], [const(view.buffer.shape[dim]), *filter(None, [span.high])]


def inside_along(lanes: Lanes, view: View, dim: int) -> Predicate:
    """The lanes of a view that are in bounds along one dimension of its buffer."""
    span, along, (lows, highs) = view.spans[dim], view.lane_dims[dim], limits(view, dim)
    b, scalars = lanes.b, lanes.scalars
    first, last = scalars.range(span.start)
    last += ((span.size or 1) - 1) * span.stride
    lows = [low for low in lows if scalars.range(low)[1] > first]
    highs = [high for high in highs if scalars.range(high)[0] <= last]
    if span.start.shape:
        tests = [b.apply("ge", span.start, low) for low in lows] + [b.less(span.start, high) for high in highs]
        return lanes.truth(b.all_of(*tests)) if tests else True
    position = lanes.linear(span.start) + (0 if along is None else lane(along) * span.stride)
    above = (negation(lanes.less(position, lanes.linear(low), view.shape)) for low in lows)
    return both(*above, *(lanes.less(position, lanes.linear(high), view.shape) for high in highs))


def inside(lanes: Lanes, view: View) -> Predicate:
    return both(*(inside_along(lanes, view, dim) for dim in range(len(view.spans))))


def as_box(view: View, linear: Callable[[Atom], Linear | None]) -> list[tuple[Linear, int | None]] | None:
    """The start and size along each dimension, if the view is a plain window, or a gather that amounts to one."""
    box: list[tuple[Linear, int | None]] = []
    for span in view.spans:
        if span.stride != 1 or span.length or (form := linear(span.start)) is None:
            return None
        (varying, start), along = form.split(), sum(size is not None for _, size in box)
        gathering = along < len(view.gather_shape)
        if varying != (lane(along) if gathering and varying.terms else Linear()) or (gathering and span.size):
            return None
        box.append((start, view.gather_shape[along] if varying.terms else span.size))
    return box if tuple(size for _, size in box if size is not None) == view.shape else None


def seen_through(lanes: Lanes, p: Predicate, view: View) -> Predicate:
    """A predicate on a buffer's lanes, as one on the lanes of a view of it."""
    if isinstance(p, bool) or view.is_whole:
        return p
    if not any(view.spans[dim].start.shape for dim in dims_of(p)):

        def position(dim: int) -> Linear:
            span, along = view.spans[dim], view.lane_dims[dim]
            return lanes.linear(span.start) + (0 if along is None else lane(along) * span.stride)

        try:
            return lanes.substitute(p, position, view.shape)
        except Intractable:
            pass
    shadow = Shadow(view.buffer, dims_of(p), BOOL, Space.REGISTER)
    lanes.b.effect("alloc", (), [View.of(shadow.buffer)], quiet=True)
    lanes.b.store(View.of(shadow.buffer), lanes.mask(p, shadow.buffer.shape), quiet=True)
    return lanes.flag(shadow.load(lanes, view))


def placed_by(lanes: Lanes, p: Predicate, view: View) -> Predicate | None:
    """A predicate on a view's lanes, as one on the buffer's, if it has such a form."""
    if view.is_whole:
        return p
    windows = {
        along: dim for dim, along in enumerate(view.lane_dims) if along is not None and view.spans[dim].stride == 1
    }
    if not dims_of(p) <= windows.keys() or any(isinstance(x, Flag) for x in literals(p)):
        return None
    position = lambda along: lane(windows[along]) - lanes.linear(view.spans[windows[along]].start)
    return lanes.substitute(p, position, view.buffer.shape)


class Shadow:
    """A buffer that holds a fact about each lane of another, with size 1 where the fact cannot vary."""

    def __init__(self, of: Buffer, dims: frozenset[int], dtype: np.dtype, space: Space) -> None:
        self.dims = dims
        shape = tuple(size if dim in dims else 1 for dim, size in enumerate(of.shape))
        self.buffer = Buffer(of.name, shape, dtype, space, of.source)

    def view(self, view: View) -> View:
        spans = (
            span if dim in self.dims else Span(const(0, shape=span.start.shape), span.size and 1)
            for dim, span in enumerate(view.spans)
        )
        return View(self.buffer, tuple(span._replace(length=None) for span in spans))

    def load(self, lanes: Lanes, view: View) -> Atom:
        return lanes.b.load(self.view(view), quiet=True)

    def store(self, lanes: Lanes, view: View, value: Atom | int, where: Predicate = True) -> None:
        own = self.view(view)
        lanes.b.store(own, value, lanes.mask(where, own.shape), quiet=True)


def is_quiet(op: Op) -> bool:
    """Whether a pass added the access for its own records. It is confined like any other, but is never a fault."""
    return bool(op.params.get("quiet"))
