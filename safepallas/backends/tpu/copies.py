"""Leaves as DMAs the copies that a DMA can do, and turns the rest into loads and stores.

A wait counts bytes, and need not name the copy that it waits for. So if one copy on a semaphore is done at once, all of
them are, and the waits go. The race check has shown that nothing looks at a buffer in between.
"""

from dataclasses import replace
from typing import Any

from safepallas.analysis.scalars import Scalars
from safepallas.backends.tpu.rewriting import Pass, is_copy, may_spill
from safepallas.ir.program import BOOL, Atom, Op, Program, View, const, is_const, walk


class _Copies(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.before = Scalars(program.definitions, program.axes)
        self.loads = {op: program.definitions[op.inputs[1]] for op in walk(program.body) if _is_start(op)}  # type: ignore[index]
        self.at_once = {store.views[1].buffer for store, load in self.loads.items() if not self.fits_dma(store, load)}
        self.direct = {load for store, load in self.loads.items() if store.views[1].buffer in self.at_once}

    def fits_dma(self, store: Op, load: Op) -> bool:
        spans = [pair for view in (store.view, load.view) for pair in zip(view.spans, view.buffer.shape)]
        if any(span.start.shape or (span.stride != 1 and (span.size or 1) > 1) for span, _ in spans):
            return False
        if any(span.length is None and may_spill(self.before, span, size) for span, size in spans):
            return False
        return any(span.length is not None for span, _ in spans) or is_const(store.inputs[0], True)

    def ends(self, *views: View) -> list[View]:
        """A DMA of traced size needs that size at both ends."""
        views = tuple(map(self.view, views))
        lengths: dict[int | None, Atom] = {}
        for view in views:
            for span, dim in zip(view.spans, view.lane_dims):
                if span.length is not None:
                    lengths[dim] = span.length

        sized = lambda span, dim: span._replace(length=lengths.get(dim))
        return [View(view.buffer, tuple(map(sized, view.spans, view.lane_dims))) for view in views]

    def plain(self, view: View) -> View:
        spans = (span._replace(length=None, spills=span.spills or span.length is not None) for span in view.spans)
        return self.view(view._replace(spans=tuple(spans)))

    def on_load(self, op: Op, mask: Atom) -> Any:
        if op in self.direct:
            return self.b.load(self.plain(op.view), mask)
        return [] if is_copy(op) else self.copy(op, [mask])

    def on_store(self, op: Op, *inputs: Atom) -> None:
        if op not in self.loads:
            self.copy(op, inputs)
        elif self.loads[op] in self.direct:
            self.b.store(self.plain(op.view), inputs[1], inputs[0])
        else:
            source, destination = self.ends(self.loads[op].view, op.view)
            inputs = const(True, BOOL, source.shape), self.b.load(source, copy=True)
            self.copy(replace(op, params={"copy": True}), inputs, [destination, self.view(op.views[1])])

    def on_wait(self, op: Op, amount: Atom) -> None:
        if op.view.buffer not in self.at_once:
            self.copy(op, [amount], [self.view(op.view), *self.ends(*op.views[1:])])


def _is_start(op: Op) -> bool:
    return op.name == "store" and len(op.views) > 1


def sort_copies(program: Program) -> Program:
    """Afterwards both halves of each DMA have the param `copy`."""
    return (
        _Copies(program).rewrite() if any(op.name == "wait" or _is_start(op) for op in walk(program.body)) else program
    )
