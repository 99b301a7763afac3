"""Carries absence through memory.

Most buffers get the same extents from every store, so a load's are known outright. For the rest, a shadow buffer
records each lane's state as the kernel runs; it is pruned unless a mask ends up needing it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from safepallas.analysis.lanes import Lanes
from safepallas.analysis.predicates import (
    Flag,
    Predicate,
    both,
    dims_of,
    either,
    implies,
    literals,
    parts_of,
    values_of,
)
from safepallas.analysis.regions import Shadow, placed_by, seen_through
from safepallas.ir.program import INT, Buffer, Space, Var, View
from safepallas.masking.facts import NO_DIMS, Dims, Extents, Facts, Update, extents, real, renumber

ABSENT, SKIPPED, BLANK, TOUCHED = range(4)
"""A lane's state in a shadow. The last two read as real.

A blank lane holds a constant. Once skipped it reads as absent, but a later update can still build on its value.
"""


@dataclass(frozen=True)
class Write:
    """A store, in the buffer's dimensions. An extent is None if it is not the same all through the buffer's life."""

    extents: frozenset[tuple[Dims, Predicate | None]]
    kind: str
    """ "blank" (a constant), "plain" or "update"."""
    touches: Dims
    varies: Dims
    """The dimensions along which the store treats lanes differently, leaving aside those that its extents shorten."""


@dataclass(frozen=True)
class Summary:
    writes: frozenset[Write] = frozenset()
    facts: Facts = field(default_factory=Facts)
    """What is stored, but for its extents."""

    def joined(self, other: Summary) -> Summary:
        one, two = self.facts, other.facts
        facts = Facts(
            data=one.data or two.data,
            data_dims=one.data_dims | two.data_dims,
            origins=one.origins | two.origins,
            filled=one.filled | two.filled,
            widths=one.widths | two.widths,
        )
        return Summary(self.writes | other.writes, facts)

    @property
    def shortened(self) -> list[Dims]:
        return sorted({along for write in self.writes for along, _ in write.extents}, key=sorted)

    def claims(self, along: Dims) -> list[Predicate | None]:
        """The extent that each store of data gives."""
        relevant = (w for w in self.writes if w.kind == "plain" or along & w.touches or along in dict(w.extents))
        return [dict(write.extents).get(along, True) for write in relevant]

    def floor(self, along: Dims) -> Predicate:
        """The lanes that are real whenever they have been written."""
        return both(*sorted((False if claim is None else claim for claim in self.claims(along)), key=hash))

    def is_exact(self, along: Dims) -> bool:
        claims = set(self.claims(along))
        return len(claims) == 1 and None not in claims and not any(write.kind == "blank" for write in self.writes)

    def always(self, along: Dims, part: Predicate) -> bool:
        """Whether no store ever puts data where `part` fails."""
        return all(claim is not None and implies(claim, part) for claim in self.claims(along))


Summaries = dict[Buffer, Summary]


def _lane_dims(view: View) -> Callable[[int], Iterable[int]]:
    """The dimensions of a view's lanes that come from one of its buffer's."""
    gathered = range(len(view.gather_shape))
    return lambda dim: gathered if view.spans[dim].start.shape else [d for d in [view.lane_dims[dim]] if d is not None]


def _buffer_dims(view: View) -> Callable[[int], Iterable[int]]:
    return lambda along: [dim for dim in range(len(view.spans)) if along in _lane_dims(view)(dim)]


def _key(view: View, along: Dims) -> Dims:
    """An extent's key in a buffer. A value that is absent as a whole shortens the dimensions that pick its place."""
    return renumber(along, _buffer_dims(view)) or frozenset(d for d in range(len(view.spans)) if not view.spans_all(d))


class Contents:
    def __init__(self, lanes: Lanes, assumed: Summaries, lasting: set[Var]) -> None:
        """A summary may name only `lasting` values. Those that masking makes differ from run to run."""
        self.lanes, self.assumed, self._lasting = lanes, assumed, lasting
        self.known: dict[Buffer, dict[Dims, Predicate]] = {}
        """Extents that a whole store, on every path to here, has settled."""
        self.shadows: dict[Buffer, dict[Dims, Shadow]] = {}
        self._steady: dict[Buffer, Callable[[Var], bool]] = {}
        self._edges: dict[Buffer, Extents] = {}
        self._found: Summaries = defaultdict(Summary)

    def learned(self, cumulative: bool) -> Summaries:
        """The summaries, if any matters. If `cumulative`, what earlier runs saw stays, so the runs converge."""
        earlier = self.assumed if cumulative else {}
        found = {buffer: own.joined(earlier.get(buffer, Summary())) for buffer, own in self._found.items()}
        return found if any(s.shortened or s.facts.widths or s.facts.filled for s in found.values()) else {}

    def declare(self, buffer: Buffer, steady: Callable[[Var], bool], edges: Extents | None = None) -> list[Buffer]:
        """Makes the buffer's shadows. `steady` says which scalars keep their value all through its life."""
        self._steady[buffer] = steady
        if edges is not None:
            self._edges[buffer] = edges
        summary, space = (
            self.assumed.get(buffer, Summary()),
            Space.BLOCK if buffer.space is Space.GLOBAL else buffer.space,
        )
        varies = frozenset().union(*(write.varies for write in summary.writes))
        self.shadows[buffer] = {
            along: Shadow(buffer, along | varies, INT, space)
            for along in summary.shortened
            if not summary.is_exact(along)
        }
        return [shadow.buffer for shadow in self.shadows[buffer].values()]

    def reset(self, buffer: Buffer, start: Facts | None = None) -> None:
        """Begins the buffer's life: unwritten, or holding an input."""
        if start is not None:
            self.store(View.of(buffer), start, True)
        else:
            for shadow in self.shadows[buffer].values():
                shadow.store(self.lanes, View.of(buffer), BLANK)
        self.known.pop(buffer, None)

    def forget(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self.known.pop(buffer, None)

    def load(self, view: View, for_update: bool = False) -> Facts:
        """An update builds on the lanes that have only been skipped, so to it they are real."""
        summary, known = self.assumed.get(view.buffer, Summary()), self.known.get(view.buffer, {})
        pairs = []
        for along in dict.fromkeys((*summary.shortened, *known)):
            p = seen_through(self.lanes, known[along] if along in known else summary.floor(along), view)
            if for_update and not any(w.kind == "plain" and along in dict(w.extents) for w in summary.writes):
                continue
            if along not in known and (shadow := self.shadows[view.buffer].get(along)):
                least = SKIPPED if for_update else BLANK
                present = self.lanes.b.apply("ge", shadow.load(self.lanes, view), least, shadow=True)
                p = either(p, self.lanes.flag(present))
            pairs.append((along, p))
        facts = summary.facts
        is_data = facts.data and not any(write.kind == "update" for write in summary.writes)
        return self.viewed(replace(facts, data=bool(is_data), uniform=False), pairs, view)

    def viewed(self, facts: Facts, pairs: Iterable[tuple[Dims, Predicate]], view: View) -> Facts:
        """The facts of a load, given those of the buffer and its extents as the view sees them."""
        to = _lane_dims(view)
        found = extents((renumber(along, to), p) for along, p in pairs)
        data = both(facts.data, real(found))
        return replace(
            facts, extents=found, data=data, data_dims=renumber(facts.data_dims, to), filled=renumber(facts.filled, to)
        )

    def is_steady(self, buffer: Buffer, values: Iterable[Var]) -> bool:
        """Whether the values stay the same all through the buffer's life."""
        return all(buffer in self._steady and self._steady[buffer](var) for var in values)

    def _if_steady(self, p: Predicate, view: View) -> Predicate | None:
        placed = placed_by(self.lanes, p, view)
        if placed is None or any(isinstance(literal, Flag) for literal in literals(placed)):
            return None
        if not values_of(placed) <= self._lasting:
            return None
        return placed if self.is_steady(view.buffer, values_of(placed)) else None

    def must_keep(self, view: View, update: Update) -> Predicate:
        """Where an update takes its new value. Lanes that nothing could observe afterwards are left in."""
        summary, kept = self.assumed.get(view.buffer, Summary()), []
        for along, p in update.others.items():
            for part in parts_of(p):
                placed, own = self._if_steady(part, view), _key(view, along)
                dropped = view.buffer not in self._edges or (
                    placed is not None and implies(real(self._edges[view.buffer]), placed)
                )
                if placed is None or not dropped or not summary.always(own, placed):
                    kept.append(part)
        return both(*kept)

    def store(self, view: View, facts: Facts, where: Predicate, update: Update | None = None) -> None:
        buffer, lanes, to = view.buffer, self.lanes, _buffer_dims(view)
        given = extents((_key(view, along), p) for along, p in (update.others if update else facts.extents).items())
        kind = "update" if update else "blank" if facts.uniform and not given else "plain"
        touches = renumber(update.touches, to) if update else NO_DIMS
        varies = {dim for dim in range(len(view.spans)) if not view.spans_all(dim)} | renumber(dims_of(where), to)
        varies |= {dim for along, p in given.items() for dim in renumber(dims_of(p), to) - along}
        write = Write(
            frozenset((along, self._if_steady(p, view)) for along, p in given.items()), kind, touches, frozenset(varies)
        )
        self._note(buffer, write, facts, to)

        summary = self.assumed.get(buffer, Summary())
        if write not in summary.writes and summary.shortened:
            return self.forget([buffer])  # this run will be repeated
        for along, shadow in self.shadows[buffer].items():
            holds = lanes.mask(given.get(along, True), shadow.view(view).shape)
            if kind != "update":
                shadow.store(lanes, view, BLANK if kind == "blank" else lanes.b.select(holds, TOUCHED, ABSENT), where)
            elif along in given or along & touches:
                b, old = lanes.b, shadow.load(lanes, view)
                touched, skipped = b.mul(b.apply("min", old, 1), TOUCHED), b.select(b.equal(old, BLANK), SKIPPED, old)
                shadow.store(lanes, view, b.select(holds, touched, skipped), where)
        self.forget([buffer])
        if view.is_whole and where is True and update is None:
            self.known[buffer] = {**dict.fromkeys(summary.shortened, True), **given}
        elif view.is_whole and where is True and summary.shortened:
            self.known[buffer] = {along: p for along, p in given.items() if summary.always(along, p)}

    def _note(self, buffer: Buffer, write: Write, facts: Facts, to: Callable[[int], Iterable[int]]) -> None:
        is_data = facts.data is not False and implies(real(facts.extents), facts.data)
        dims = renumber(facts.data_dims, to) if is_data else NO_DIMS
        stored = replace(facts, data=is_data, data_dims=dims, filled=renumber(facts.filled, to))
        self._found[buffer] = self._found[buffer].joined(Summary(frozenset({write}), stored))
