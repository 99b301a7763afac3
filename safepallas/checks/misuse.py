"""Stores that can be faulted from the text of the body alone."""

from __future__ import annotations

from collections.abc import Iterator

from safepallas.analysis.kleene import YES
from safepallas.analysis.skeleton import Skeleton
from safepallas.errors import RaceError, RefTypeError, SafetyError
from safepallas.ir.program import WRITES, Axis, Op, Program, Space, is_const, walk
from safepallas.ir.prune import needed, placement


def check_stores_to_inputs(program: Program, errors: list[SafetyError]) -> None:
    placing = needed(program.body, lambda op: False, placement(program), stop=lambda op: op.name in WRITES)
    tables = {op.view.buffer for op in placing if op.name == "load"}
    for op in walk(program.body):
        operand = program.operand_of.get(op.view.buffer) if op.name in WRITES else None
        if operand is None or operand.result is not None:
            continue
        name = operand.buffer.name
        if operand.buffer in tables:
            detail = "Blocks are fetched ahead of the steps that use them, so the index map may see either value."
            remedy = "Keep what changes in a table or scratch of its own."
            errors.append(
                RaceError(f"this writes to `{name}`, a table that an index map reads.", op.source.line, detail, remedy)
            )
        elif program.typed or not operand.table:
            if program.typed:
                kind = "GmemInOut" if operand.buffer.space is Space.GLOBAL else "InOut"
                remedy = f"Annotate `{name}` as `{kind}`, or copy it to a `Scratch`."
            else:
                remedy = "Store to an output that `input_output_aliases` ties to it, or copy it to a scratch."
            errors.append(RefTypeError(f"this stores to `{name}`, which is an input.", op.source.line, remedy))


def _carries_state(program: Program, store: Op, skeleton: Skeleton) -> bool:
    """Whether the stored value may owe anything to an earlier step."""
    feeding = needed(program.body, lambda op: False, store.inputs)
    local = {op.view.buffer for op in walk(program.body) if op.name == "alloc"}
    for buffer in {op.view.buffer for op in feeding if op.name == "load"} & program.mutable - local:
        first = next(op for op in walk(program.body) if op.views and op.view.buffer is buffer)
        resets = first.name == "store" and first.view.is_whole and is_const(first.inputs[0], True)
        if not (resets and (skeleton.paths[first] == YES).all()):
            return True
    return False


def check_overwrites(program: Program, skeleton: Skeleton, errors: list[SafetyError]) -> None:
    """In a typed kernel, refuses `out[...] = f(step)` where `+=` was meant: only the last step would count."""
    errors += [RaceError(texts[0], store.source.line, *texts[1:]) for _, store, texts in overwrites(program, skeleton)]


def overwrites(program: Program, skeleton: Skeleton) -> Iterator[tuple[Axis, Op, tuple[str, str, str]]]:
    """Each store that every step of an axis makes to one block, unread, with its summary, detail and remedy."""
    read = {op.view.buffer for op in walk(program.body) if op.name in ("load", "atomic")}
    for store in walk(program.body) if program.typed else ():
        operand = program.operand_of.get(store.view.buffer) if store.name == "store" else None
        if operand is None or operand.result is None or operand.buffer in read or not is_const(store.inputs[0], True):
            continue

        def ids(*values: object) -> set[object]:
            ops = needed(program.body, lambda op: False, values)  # type: ignore[arg-type]
            return {*values, *(atom for op in ops for atom in op.uses())}

        places = ids(*(block.index for block in operand.block), *(span.start for span in store.view.spans))
        loaded = {op.view.buffer for op in needed(program.body, lambda op: False, store.inputs) if op.name == "load"}
        data = ids(*(block.index for o in program.operands if o.buffer in loaded for block in o.block))
        for level, axis in enumerate(program.axes):
            repeats = not axis.parallel and axis.size != 1 and axis.id in data and axis.id not in places
            every_step = skeleton.paths[store].shape[level] == 1 and (skeleton.paths[store] == YES).any()
            if repeats and every_step and not _carries_state(program, store, skeleton):
                name = operand.buffer.name
                texts = (
                    f"each step along `{axis.name}` overwrites what the last one stored in `{name}`, unread.",
                    f"`{name}` lacks `{axis.name}`, so its {axis.size} steps share one block and only the last would "
                    "count.",
                    f'Accumulate with `+=` and `init={{"{name}": 0}}`, store under '
                    f'`sp.when(sp.is_last("{axis.name}"))`, or leave `{axis.name}` out of `block`.',
                )
                yield axis, store, texts
