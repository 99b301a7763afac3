"""Takes out of a checked program what only hinders the CPU runtime."""

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.linear import Linear
from safepallas.analysis.predicates import Predicate, implies, negation
from safepallas.analysis.regions import as_box
from safepallas.ir.interpreter import Rewriter
from safepallas.ir.numerics import COMBINERS, COMPARISONS, is_int
from safepallas.ir.program import BOOL, ZERO, Atom, Const, Op, Program, Span, View, const
from safepallas.ir.prune import prune


class _Simplify(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.lanes = Lanes(self.b, program.axes)

    def on_signal(self, op: Op, amount: Atom) -> None:
        """Copies land at once here, and the check for them does the counting."""

    on_wait = on_signal

    def on_multiple_of(self, op: Op, x: Atom) -> Atom:
        return x

    def default(self, op: Op, *inputs: Atom) -> Atom | list[Atom]:
        if op.name in ("min", "max") and is_int(op.output.dtype):
            for low, high in (inputs, inputs[::-1]):
                if self.lanes.scalars.range(low)[1] <= self.lanes.scalars.range(high)[0]:
                    return low if op.name == "min" else high
        results = self.copy(op, inputs)
        if op.name in COMPARISONS and isinstance(always := self.lanes.truth(results[0]), bool):
            return const(always, BOOL, results[0].shape)
        return results

    def _unclamped(self, index: Atom, used: Predicate) -> Linear | None:
        """The form of an index in the lanes that are used, where a clamp may make no difference."""
        op = self.b.definitions.get(index)  # type: ignore[arg-type]
        if not (index.shape and op and op.name in ("min", "max") and isinstance(bound := op.inputs[1], Const)):
            return self.lanes.scalars.linear(index)
        if (form := self._unclamped(op.inputs[0], used)) is None:
            return None
        below = self.lanes.less(form, int(bound.value) + (op.name == "min"), index.shape)
        return form if implies(used, below if op.name == "min" else negation(below)) else None

    def _window(self, op: Op, mask: Atom) -> View:
        view = self.view(op.view)
        if not view.gather_shape or not (box := as_box(view, lambda x: self._unclamped(x, self.lanes.truth(mask)))):
            return view

        def span(old: Span, start: Linear, size: int | None, n: int) -> Span:
            first, last = self.lanes.scalars.bounds(start)
            if size is not None and old.start.shape and not 0 <= first <= last <= n - size:
                return Span(self.lanes.integer(start), size, spills=True)
            return Span(self.lanes.integer(start), size, spills=old.spills)

        return View(view.buffer, tuple(span(s, *own, n) for s, own, n in zip(view.spans, box, view.buffer.shape)))

    def on_load(self, op: Op, mask: Atom) -> Atom:
        """Masked lanes may hold anything, so the mask goes."""
        return self.b.load(self._window(op, mask))

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        self.b.store(self._window(op, mask), value, mask, **op.params)

    def on_atomic(self, op: Op, mask: Atom, value: Atom) -> None:
        """Nothing else runs meanwhile, so only a gather, which may name a lane twice, has to stay an atomic."""
        if (view := self._window(op, mask)).gather_shape:
            self.copy(op, [mask, value], [view])
        else:
            self.b.store(view, self.b.apply(COMBINERS[op.params["kind"]], self.b.load(view), value), mask)


def simplify(program: Program) -> Program:
    """Drops semaphores and idle clamps, and makes windows of the gathers and atomics that amount to them."""
    return prune(_Simplify(program).rewrite())


def without_single_ids(program: Program) -> Program:
    """Makes the id of an axis of one program a constant. A window placed by it then needs no branch for its edge."""
    rewriter = Rewriter(program)
    rewriter.env |= {axis.id: ZERO for axis in program.axes if axis.size == 1}
    return rewriter.rewrite()
