"""The masking rules for memory and control flow: where absence starts, and where it is dropped."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from safepallas.analysis.predicates import Predicate, both, dims_of, negation, parts_of, values_of
from safepallas.analysis.questions import Answers, Asker
from safepallas.analysis.regions import edges, inside, inside_along, seen_through
from safepallas.errors import PaddingError, SafetyError
from safepallas.ir.blocks import at_end, at_visit_end, place_blocks, sequential
from safepallas.ir.numerics import identity
from safepallas.ir.program import Atom, Buffer, Const, Op, Operand, Program, Space, Var, View, written
from safepallas.masking.contents import Contents, Summaries
from safepallas.masking.facts import Extents, Facts, Update, extents, meet, real
from safepallas.masking.updates import updating_ops


class Accesses(Asker):
    def __init__(self, program: Program, answers: Answers | None, summaries: Summaries, with_edges: bool) -> None:
        super().__init__(program, answers)
        self.with_edges = with_edges
        self.memory = Contents(self.lanes, summaries, {*program.definitions, *(axis.id for axis in program.axes)})
        self.facts: dict[Var, Facts] = {}
        """Keyed by the variables of the unmasked program."""
        self.errors: list[SafetyError] = []
        self.changed = False
        """Whether any mask was derived."""
        self.overhangs = False
        """Whether a store may rely on its absent lanes being dropped outside the ref."""
        self.edges: dict[Buffer, Extents] = {}
        self._updating = updating_ops(program.body)
        self._updated = set().union(*self._updating.values())
        self._old_facts: dict[Atom, Facts] = {}
        """For a load that an update builds on, its facts as that update sees them."""

    def of(self, atom: Atom) -> Facts:
        return Facts() if isinstance(atom, Const) else self.facts.get(atom, Facts())

    def operands(self, op: Op) -> list[Facts]:
        old = self._updating.get(op, ())
        return [self._old_facts[x] if x in old and x in self._old_facts else self.of(x) for x in op.inputs]

    def refuse(self, summary: str, *details: str) -> None:
        self.errors.append(PaddingError(summary, self.b.source.line, *details))

    def masked(self, x: Atom, where: Predicate, otherwise: Atom, reason: str) -> Atom:
        if where is True:
            return x
        self.changed = True
        mask = self.lanes.mask(where, x.shape)
        # `mark` outlives a select that folds away, so the check for dropped data still sees this point.
        return self.b.select(mask, self.b.apply("mark", x, mask, kind="skipped"), otherwise, reason=reason)

    def neutral(self, x: Atom, where: Predicate, kind: str) -> Atom:
        return self.masked(x, where, identity(kind, x.dtype), f"a {kind} skips absent lanes")

    # The start of each buffer's life

    def _input_facts(self, operand: Operand) -> Facts:
        dims = frozenset(range(len(operand.buffer.shape)))
        origins = frozenset({operand.buffer.name})
        data = False if operand.constant else real(self.edges[operand.buffer])
        return Facts(self.edges[operand.buffer], data, dims, origins, uniform=False)

    def rewrite(self) -> Program:
        placed, rest = self._place()
        parallel = {axis.id for axis in placed.axes if axis.parallel}
        early = set(self.b.definitions) | parallel

        def steady(own: set[Var], var: Var) -> bool:
            ids = self.lanes.scalars.ids(var)
            return var in own or (var in early and ids is not None and ids <= parallel)

        shadows: list[Buffer] = []
        for buffer in (*(o.buffer for o in placed.operands), *placed.scratch):
            if buffer in self.program.mutable and buffer.space is not Space.GLOBAL:
                operand, own = placed.operand_of.get(buffer), self.edges.get(buffer)
                shadows += (made := self.memory.declare(buffer, partial(steady, values_of(real(own or {}))), own))
                start = self._input_facts(operand) if operand and operand.argument is not None else None
                if made:
                    first = (
                        at_visit_end(self.b, placed, operand, -1) if operand else at_end(self.b, sequential(placed), -1)
                    )
                    self.b.when(first, partial(self.memory.reset, buffer, start))
                else:
                    self.memory.reset(buffer, start)
        self.run(rest)
        return self.result(scratch=(*placed.scratch, *shadows))

    def _place(self) -> tuple[Program, tuple[Op, ...]]:
        self.edges = {operand.buffer: {} for operand in self.program.operands}
        placed, rest = place_blocks(self)
        for operand in placed.operands if self.with_edges else ():
            self.edges[operand.buffer] = extents(({dim}, p) for dim, p in edges(self.lanes, operand).items())
        return placed, rest

    def on_alloc(self, op: Op) -> None:
        self.copy(op, ())
        outer = len(self.b.definitions)

        def steady(var: Var) -> bool:
            return var not in self.b.definitions or list(self.b.definitions).index(var) < outer

        for shadow in self.memory.declare(op.view.buffer, steady):
            self.b.effect("alloc", (), [View.of(shadow)], quiet=True)
        self.memory.reset(op.view.buffer)

    # Control flow

    def run_region(self, op: Op, number: int) -> None:
        changed = written([op])
        if op.name != "cond":
            self.memory.forget(changed)
        known, self.memory.known = self.memory.known, dict(self.memory.known)
        super().run_region(op, number)
        self.memory.known = known

    def step(self, op: Op) -> None:
        super().step(op)
        if op.regions:
            self.memory.forget(written([op]))

    # Accesses

    def _enabled(self, op: Op, skipping: Callable[[Atom], bool]) -> Extents:
        """Where the mask, and each index that `skipping` picks, is real."""
        indices = [span.start for span in op.view.spans if skipping(span.start)]
        return meet(*(self.of(x).extents for x in (op.inputs[0], *indices)))

    def _narrowed(self, mask: Atom, where: Predicate) -> Atom:
        self.changed |= where is not True
        return self.b.all_of(mask, self.lanes.mask(where, mask.shape))

    def on_load(self, op: Op, mask: Atom) -> Atom:
        view, buffer = self.view(op.view), op.view.buffer
        enabled = self._enabled(op, lambda index: bool(index.shape))
        [value] = self.copy(op, [mask if op.params.get("copy") else self._narrowed(mask, real(enabled))])
        if buffer in self.memory.shadows:
            facts = self.memory.load(view)
        elif operand := self.program.operand_of.get(buffer):
            whole = self._input_facts(operand)
            pairs = [(along, seen_through(self.lanes, p, view)) for along, p in whole.extents.items()]
            facts = self.memory.viewed(
                replace(whole, data=not operand.constant and buffer not in self.program.mutable), pairs, view
            )
        else:
            facts = Facts(uniform=False)
        windows = (
            ({along}, inside_along(self.lanes, view, dim))
            for dim, along in enumerate(view.lane_dims)
            if along is not None
        )
        asked = ((dims_of(part), part) for part in parts_of(self.lanes.truth(mask)))
        reached = meet(enabled, extents(windows), extents(asked))
        found = meet(facts.extents, reached)
        updates = {view: Update(value)} if buffer in self.program.mutable else {}
        self.facts[op.output] = replace(facts, extents=found, data=both(facts.data, real(found)), updates=updates)
        if op.output in self._updated and buffer in self.memory.shadows:
            held = meet(self.memory.load(view, for_update=True).extents, reached)
            self._old_facts[op.output] = replace(self.facts[op.output], extents=held)
        return value

    def on_store(self, op: Op, mask: Atom, value: Atom) -> None:
        """The new op gains a third input, which says where the value is real. The bounds pass takes it off again."""
        view, facts, is_copy = self.view(op.view), self.of(op.inputs[1]), len(op.views) > 1
        atomic = op.name == "atomic"
        enabled = self._enabled(op, lambda index: atomic or bool(index.shape))
        update = facts.updates.get(view)
        present = real(meet(enabled, facts.extents))
        if (update or atomic) and not self.memory.is_steady(view.buffer, facts.averaged):
            self._refuse_mean_of_means(view)
        if (atomic or view.buffer.space is Space.GLOBAL) and not is_copy:
            if present is not True:
                value = self.b.apply("mark", value, self.lanes.mask(present, value.shape), kind="skipped")
            enabled, update = meet(enabled, facts.extents), Update(value, {}, frozenset(range(len(view.shape))))
        elif update:
            value = self.masked(value, self.memory.must_keep(view, update), update.old, "an update keeps the old value")
        self.overhangs |= (
            present is not True and both(negation(inside(self.lanes, view)), self.lanes.truth(mask)) is not False
        )
        mask = mask if is_copy else self._narrowed(mask, real(enabled))
        self.copy(op, [mask, value, self.lanes.mask(is_copy or present, value.shape)])
        if view.buffer in self.memory.shadows:
            self.memory.store(view, facts, self.lanes.truth(mask), update)

    on_atomic = on_store

    def _refuse_mean_of_means(self, view: View) -> None:
        self.refuse(
            f"`{view.buffer.name}` accumulates means of blocks, and the last block has fewer real lanes than the rest.",
            "Accumulate sums and divide by `sp.size(axis)`, or weight each `jnp.mean` by `valid_shape`.",
        )
