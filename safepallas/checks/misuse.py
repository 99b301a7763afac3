"""Stores that can be faulted from the text of the body alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from safepallas.analysis.kleene import MAYBE, YES
from safepallas.analysis.skeleton import Skeleton
from safepallas.errors import RaceError, RefTypeError, SafetyError
from safepallas.ir.program import WRITES, Atom, Axis, Buffer, Const, Op, Program, Space, is_const, walk
from safepallas.ir.prune import EFFECTS, needed, placement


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


def _loaded(program: Program, values: Sequence[Atom]) -> set[Buffer]:
    return {op.view.buffer for op in needed(program.body, lambda op: False, values) if op.name == "load"}


def _carries_state(program: Program, store: Op, skeleton: Skeleton) -> bool:
    """Whether the stored value may owe anything to an earlier step."""
    local = {op.view.buffer for op in walk(program.body) if op.name == "alloc"}
    for buffer in _loaded(program, store.inputs) & program.mutable - local:
        stores = [op for op in walk(program.body) if op.name in WRITES and op.view.buffer is buffer]
        fixed = lambda op: all(isinstance(x, Const) for x in op.uses()) and not (skeleton.paths[op] == MAYBE).any()
        if all(op.name == "store" and fixed(op) for op in stores):  # it holds no more than its `init`
            continue
        first = next(op for op in walk(program.body) if op.views and op.view.buffer is buffer)
        resets = first.name == "store" and first.view.is_whole and is_const(first.inputs[0], True)
        if not (resets and (skeleton.paths[first] == YES).all()):
            return True
    return False


def _behind(program: Program, values: Sequence[Atom], only_blocks: bool = False) -> set[Atom]:
    """The values that place the blocks and global windows behind these; unless `only_blocks`, also all behind them."""
    views = [op.view for op in needed(program.body, lambda op: False, values) if op.name == "load"]
    loaded = {view.buffer for view in views}
    indices = [block.index for o in program.operands if o.buffer in loaded for block in o.block]
    indices += [span.start for view in views if view.buffer.space is Space.GLOBAL for span in view.spans]
    roots = indices if only_blocks else [*indices, *values]
    return {*roots, *(atom for op in needed(program.body, lambda op: False, roots) for atom in op.uses())}


def _is_unread(program: Program, buffer: Buffer, skeleton: Skeleton, level: int) -> bool:
    """Whether what a step leaves in the buffer goes nowhere else before the last step along an axis."""
    accesses = [op for op in walk(program.body) if op.name in ("load", "atomic") and op.view.buffer is buffer]
    loads = [op for op in accesses if op.name == "load"]

    def early(op: Op) -> bool:
        path = skeleton.paths[op]
        return path.shape[level] == 1 or bool(np.delete(path, -1, level).any())

    def escapes(op: Op) -> bool:
        return early(op) and (op.name in EFFECTS or (op.name in WRITES and op.view.buffer is not buffer))

    if len(loads) < len(accesses) or (not loads and buffer in program.scratch):
        return False
    return not loads or needed(program.body, escapes).isdisjoint(loads)


def check_overwrites(program: Program, skeleton: Skeleton, errors: list[SafetyError]) -> None:
    """In a typed kernel, refuses `out[...] = f(step)` where `+=` was meant: only the last step would count."""
    errors += [RaceError(texts[0], store.source.line, *texts[1:]) for _, store, texts in overwrites(program, skeleton)]


def overwrites(program: Program, skeleton: Skeleton) -> Iterator[tuple[Axis, Op, tuple[str, str, str]]]:
    """Each store that every step of an axis makes to one block, unread, with its summary, detail and remedy."""
    for store in walk(program.body) if program.typed else ():
        if store.name != "store" or _loaded(program, store.inputs[:1]) & program.mutable:
            continue
        buffer, operand = store.view.buffer, program.operand_of.get(store.view.buffer)
        if buffer not in program.scratch and (operand is None or operand.result is None):
            continue

        blocks = [block.index for block in operand.block] if operand else []
        places, data = (
            _behind(program, [*blocks, *(span.start for span in store.view.spans), store.inputs[0]]),
            _behind(program, store.inputs, True),
        )
        for level, axis in enumerate(program.axes):
            repeats = not axis.parallel and axis.size != 1 and axis.id in data and axis.id not in places
            every_step = skeleton.paths[store].shape[level] == 1 and (skeleton.paths[store] == YES).any()
            if (
                repeats
                and every_step
                and _is_unread(program, buffer, skeleton, level)
                and not _carries_state(program, store, skeleton)
            ):
                name = buffer.name
                texts = (
                    f"each step along `{axis.name}` overwrites what the last one stored in `{name}`, unread.",
                    f"`{name}` lacks `{axis.name}`, so its {axis.size} steps share one block and only the last would "
                    "count.",
                    f'Accumulate with `+=` and `init={{"{name}": 0}}`, store under '
                    f'`sp.when(sp.is_last("{axis.name}"))`, or leave `{axis.name}` out of `block`.',
                )
                yield axis, store, texts
