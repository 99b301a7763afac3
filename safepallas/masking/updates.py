"""Finds the updates in a body, and puts those made in a branch into a form that masking can see."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.program import Atom, Op, Space, is_const, walk


def _trailing_stores(ops: Sequence[Op], place: int) -> Iterator[tuple[Op, Op]]:
    """Each load of a result of the `cond` at `place` with its store, as far as nothing comes between them."""
    loads: dict[Atom, Op] = {}
    late: set[Atom] = set()
    results = {op.view.buffer for op in ops[place].regions[0] if op.name == "store"}
    for op in ops[place + 1 :]:
        plain = op.name in ("load", "store") and len(op.views) == 1 and is_const(op.inputs[0], True)
        if plain and op.name == "load" and op.view.buffer.space is Space.REGISTER and op.view.buffer in results:
            loads[op.output] = op
        elif plain and op.name == "store" and late & set(op.uses()) == {op.inputs[1]} <= loads.keys():
            if not any(load.view.buffer is op.view.buffer for load in loads.values()):
                yield loads[op.inputs[1]], op
                continue
            return
        elif op.views or op.regions:
            return
        late.update(op.outputs)


def _stored_last(region: Sequence[Op], load: Op) -> Atom | None:
    """The value that a branch leaves for the load, if a plain store decides it."""
    for op in reversed(region):
        if op.name == "store" and op.view == load.view and is_const(op.inputs[0], True):
            return op.inputs[1]
        if op.name != "store" or op.view.buffer is load.view.buffer:
            break
    return None


def sink_stores(body: Sequence[Op]) -> tuple[Op, ...]:
    ops, place = list(body), 0
    while place < len(ops):
        regions = ops[place].regions
        for load, store in list(_trailing_stores(ops, place)) if ops[place].name == "cond" else ():
            values = [_stored_last(region, load) for region in regions]
            if None in values:
                break
            sunk = (replace(store, inputs=(store.inputs[0], value)) for value in values)  # type: ignore[arg-type]
            regions = tuple((*region, new) for region, new in zip(regions, sunk))
            ops.remove(store)
        if regions:
            ops[place] = replace(ops[place], regions=tuple(map(sink_stores, regions)))
        place += 1
    return tuple(ops)


def updating_ops(body: Sequence[Op]) -> dict[Op, set[Atom]]:
    """The elementwise ops between a load and a store to the same view, each with those loads."""
    loads: dict[Atom, set[Op]] = defaultdict(set)
    makers: dict[Atom, Op] = {}
    found: dict[Op, set[Atom]] = defaultdict(set)
    for op in walk(body):
        if op.name == "load":
            loads[op.output] = {op}
        elif op.name in ELEMENTWISE:
            loads[op.output], makers[op.output] = set().union(*(loads[x] for x in op.inputs)), op
        elif op.name == "store":
            old, todo = {load.output for load in loads[op.inputs[1]] if load.view == op.view}, [op.inputs[1]]
            while old and todo:
                maker = makers.get(x := todo.pop())
                if maker and not old <= found[maker] and any(load.output in old for load in loads[x]):
                    found[maker] |= old
                    todo += maker.inputs
    return found
