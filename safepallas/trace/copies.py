"""Imports local asynchronous copies and semaphores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from safepallas.errors import RefTypeError, ShapeError
from safepallas.ir.blocks import bytes_moved, stored_size
from safepallas.ir.builder import Builder
from safepallas.ir.program import FALSE, TRUE, Atom, Buffer, Space, View, const
from safepallas.trace.memory import Place, Unsupported
from safepallas.trace.values import rule

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer


def _plain_view(im: Importer, buffer: Any, layers: Any = ()) -> View:
    if not isinstance(buffer, Buffer):
        buffer, layers = buffer.ref, buffer.transforms
    if not isinstance(buffer, Buffer) or (place := Place(im, buffer, layers)).staged:
        raise Unsupported("a copy of a reshaped, bitcast or selected ref")
    return place.view


def _is_pipelined(im: Importer, eqn: Any) -> bool:
    """Whether `emit_pipeline` made the copy or wait."""
    return im.within(eqn, "copy_in", "copy_out", "wait_in", "wait_out")


def _with_one_size(b: Builder, views: list[View], pipelined: bool) -> list[View]:
    """Requires that each traced size is the same at both ends, and fits them. Returns ends that share it."""
    if views[0].shape != views[1].shape or any(view.gather_shape for view in views):
        return views
    spans, names = [list(view.spans) for view in views], tuple(view.buffer.name for view in views)
    for along, room in enumerate(views[0].shape):
        dims = [view.lane_dims.index(along) for view in views]
        lengths = [view.spans[dim].length for view, dim in zip(views, dims)]
        whole = any(v.buffer.space is Space.GLOBAL and v.buffer.shape[dim] == room for v, dim in zip(views, dims))
        if any(lengths) and not (pipelined and (whole or not all(lengths))):  # a pipeline rounds up to whole tiles
            b.effect("require_size", [length or const(room) for length in lengths], room=room, names=names)
            if all(lengths):
                spans[1][dims[1]] = spans[1][dims[1]]._replace(length=lengths[0])
    return [View(view.buffer, tuple(own)) for view, own in zip(views, spans)]


def _copy_views(im: Importer, eqn: Any, leaves: Sequence[Any]) -> tuple[View, View, View]:
    """The source, destination and semaphore of a local copy. A window of traced size is as large as both allow."""
    source, destination, semaphore, sender, device = eqn.params["tree"].unflatten(leaves)
    if sender is not None or device is not None or semaphore is None or eqn.params.get("add"):
        raise Unsupported("a remote copy")
    views = [_plain_view(im, ref) for ref in (source, destination)]

    def fitted(view: View, other: View) -> View:
        spans = (
            span._replace(size=min(view.shape[dim], other.shape[dim])) if span.length and dim is not None else span
            for span, dim in zip(view.spans, view.lane_dims)
        )
        return View(view.buffer, tuple(spans))

    views = [fitted(*views), fitted(*views[::-1])]
    views = _with_one_size(im.b, views, _is_pipelined(im, eqn))
    if _is_pipelined(im, eqn):  # its last copy runs on to the end of a tile, so every size counts as traced
        sized = lambda span: span._replace(length=span.length or const(span.size)) if span.size else span
        views = [View(v.buffer, tuple(map(sized, v.spans))) if v.buffer.space is Space.GLOBAL else v for v in views]
    return views[0], views[1], _plain_view(im, semaphore)


def _moved(b: Builder, view: View, pipelined: bool) -> Atom:
    """The lanes of a view that a copy moves, less those that a pipeline takes from the padding of the last tile."""
    mask: Atom = TRUE
    for dim, (span, along) in enumerate(zip(view.spans, view.lane_dims)):
        if span.length and along is not None:
            lane, size, stored = b.iota(view.shape, along), view.buffer.shape[dim], stored_size(view.buffer, dim)
            position = b.add(lane, span.start)
            padding = b.all_of(b.apply("ge", position, size), b.less(position, stored)) if pipelined else FALSE
            mask = b.all_of(mask, b.less(lane, span.length), b.negate(padding))
    return b.broadcast(mask, view.shape)


@rule("dma_start")
def _start_copy(im: Importer, eqn: Any, *leaves: Any) -> None:
    b, (source, destination, semaphore) = im.b, _copy_views(im, eqn, leaves)
    pipelined = _is_pipelined(im, eqn)
    if (given := source.buffer).dtype != (wanted := destination.buffer).dtype:
        summary = f"`{wanted.name}` holds {wanted.dtype}, and this copies {given.dtype} to it from `{given.name}`."
        raise RefTypeError(summary, b.source.line, "Copy to a scratch of the same dtype, and cast what you load.")
    if source.shape != destination.shape:
        summary = f"this copies {source.shape} from `{given.name}` to {destination.shape} in `{wanted.name}`."
        raise ShapeError(summary, b.source.line, "Give both ends one shape, with `.at[]`.")
    value = b.load(source, _moved(b, source, pipelined), copy=True)
    # Past the edge of one of `emit_pipeline`'s blocks lies the last step's data, which is as absent as any padding.
    mask = b.broadcast(TRUE, value.shape) if im.within(eqn, "copy_in") else _moved(b, destination, pipelined)
    b.effect("store", [mask, value], [destination, semaphore])


@rule("dma_wait")
def _wait_for_copy(im: Importer, eqn: Any, *leaves: Any) -> None:
    source, destination, semaphore = _copy_views(im, eqn, leaves)
    im.b.effect("wait", [bytes_moved(im.b, destination)], [semaphore, source, destination])


@rule("semaphore_signal", "semaphore_wait")
def _semaphore(im: Importer, eqn: Any, *leaves: Any) -> None:
    buffer, layers, amount, *remote = jax.tree.unflatten(eqn.params["args_tree"], leaves)
    remote = [part for part in remote if part is not None and part != TRUE]  # before 0.12 a wait's `decrement` is here
    if remote or not eqn.params.get("decrement", True):
        raise Unsupported("a semaphore of another core")
    im.b.effect(eqn.primitive.name.removeprefix("semaphore_"), [amount], [_plain_view(im, buffer, layers)])


@rule("semaphore_read")
def _read_semaphore(im: Importer, eqn: Any, *leaves: Any) -> Atom:
    view = _plain_view(im, *jax.tree.unflatten(eqn.params["args_tree"], leaves))
    return im.b.convert(im.b.load(view, count=True), eqn.outvars[0].aval.dtype)
