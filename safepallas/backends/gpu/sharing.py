"""Lets values whose lives do not overlap share memory, and puts a barrier wherever threads hand data to each other."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from safepallas.ir.program import Buffer, Op, View, walk

Accesses = frozenset[tuple[Buffer, bool]]
"""Buffers, and whether each access writes."""


def _lives(body: Sequence[Op]) -> dict[Buffer, tuple[int, int]]:
    """From each `reserve` to the last use, or to the end of a loop that comes back to that use."""
    lives: dict[Buffer, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    for place, op in enumerate(walk(body)):
        loops = [loop for loop in loops if loop[1] >= place]
        if op.name in ("loop", "while"):
            loops.append((place, place + sum(1 for _ in walk(op.regions[0]))))
        if op.name == "reserve":
            lives[op.view.buffer] = place, place
        for buffer in (view.buffer for view in op.views if view.buffer in lives):
            first, last = lives[buffer]
            lives[buffer] = first, max(last, place, *(end for start, end in loops if start > first))
    return lives


def pool(body: Sequence[Op]) -> dict[Buffer, Buffer]:
    """The allocation that each reserved buffer lives in."""
    groups: list[list[Buffer]] = []
    lives = _lives(body)
    form = lambda buffer: (buffer.name, buffer.dtype, buffer.allocation and (buffer.allocation, buffer.shape))
    for buffer in sorted(lives, key=lambda buffer: -math.prod(buffer.shape)):
        apart = lambda other: lives[other][1] < lives[buffer][0] or lives[buffer][1] < lives[other][0]  # noqa: B023
        group = next((group for group in groups if form(group[0]) == form(buffer) and all(map(apart, group))), None)
        if group is None:
            groups.append(group := [])
        group.append(buffer)
    return {buffer: group[0] for group in groups for buffer in group}


class _Barriers:
    def __init__(self, homes: dict[Buffer, Buffer]) -> None:
        self.homes = homes
        self.pending: Accesses = frozenset()
        """What some threads may still be doing, on any path to here."""

    def run(self, ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            if op.name == "phase":
                accesses = {(self.homes.get(buffer, buffer), writes) for buffer, writes in op.params["accesses"]}
                if any(
                    (buffer, True) in self.pending or (writes and (buffer, False) in self.pending)
                    for buffer, writes in accesses
                ):
                    yield Op("barrier", params={"fence": False}, source=op.source)
                    self.pending = frozenset()
                self.pending |= accesses
            elif op.regions:
                yield replace(op, regions=self.branches(op) if op.name == "cond" else (self.loop(op.regions[0]),))
            elif op.name != "reserve":
                self.pending = frozenset() if op.name == "barrier" else self.pending
                yield replace(op, views=tuple(View(self.homes.get(v.buffer, v.buffer), v.spans) for v in op.views))

    def branches(self, op: Op) -> tuple[tuple[Op, ...], ...]:
        before, after, regions = self.pending, frozenset[tuple[Buffer, bool]](), []
        for region in op.regions:
            self.pending = before
            regions.append(tuple(self.run(region)))
            after |= self.pending
        self.pending = after
        return tuple(regions)

    def loop(self, region: Sequence[Op]) -> tuple[Op, ...]:
        """The body may follow itself, or never run."""
        while True:
            before, ops = self.pending, tuple(self.run(region))
            if self.pending <= before:
                self.pending = before
                return ops
            self.pending |= before


def share(body: Sequence[Op]) -> tuple[Op, ...]:
    """Resolves the `reserve` and `phase` ops."""
    return tuple(_Barriers(pool(body)).run(body))
