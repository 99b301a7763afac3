"""Finds the constants of a body that come from the width of a ragged block, by tracing it again at another width."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from safepallas.ir.program import Const, Op, Program, walk
from safepallas.ir.widths import ragged_widths, repeated_dims


def _resembles(x: float, width: int) -> bool:
    guesses = (width, width - 1, math.sqrt(width))
    near = any(guess and math.isclose(y, guess, rel_tol=2**-8) for guess in guesses for y in (x, 1 / x))
    return near or any(
        y >= width and math.isclose(y / width, round(y / width), rel_tol=1e-6) for y in (x, 1 / x) if y < 2**31
    )


def _is_suspect(program: Program, op: Op, widths: set[int]) -> bool:
    if op.params.get("if_width"):
        return op.output.shape[-1] in widths
    constants = [x for x in op.inputs[op.name == "store" :] if isinstance(x, Const) and x.dtype.kind not in "bc"]
    if op.name == "reduce":
        repeats = any(op.inputs[0].shape[dim] in widths for dim in repeated_dims(program, op))
        return repeats or (op.params["kind"] == "sum" and bool(constants))
    if (
        op.name not in ("add", "sub", "mul", "div", "pow", "store")
        or op.params.get("mean")
        or op.params.get("capped")
        or (not op.inputs[-1].shape + op.inputs[0].shape and op.name == "mul" and op.output.dtype.kind == "i")
    ):
        return False
    values = (abs(float(x.value)) for x in constants)
    return any(_resembles(value, width) for value in values if 0 < value < math.inf for width in widths)


def _moved(op: Op, other: Op) -> frozenset[int]:
    """The inputs whose constant differs between the two traces; for a reduction, the dimensions whose size does."""
    if op.params.get("if_width"):  # the mark is made only where the size equals the width, so it did both times
        return frozenset({0} if op.output.shape[-1] != other.output.shape[-1] else ())
    if op.name == "reduce":
        return frozenset(
            dim for dim, sizes in enumerate(zip(op.inputs[0].shape, other.inputs[0].shape)) if len(set(sizes)) > 1
        )
    pairs = enumerate(zip(op.inputs, other.inputs))
    return frozenset(
        n for n, (x, y) in pairs if isinstance(x, Const) and isinstance(y, Const) and Const(x.value) != Const(y.value)
    )


def mark_widths(program: Program, retrace: Callable[[], Program | None]) -> Program:
    """Gives each op with such a constant the param `moves_with`. `retrace` returns None if the body needs its width."""
    widths = ragged_widths(program)
    suspects = [op for op in walk(program.body) if _is_suspect(program, op, widths)] if widths else []
    if not suspects:
        return program
    other = retrace()
    marks: dict[Op, frozenset[int]] = {}
    for op in suspects:

        def alike(one: Program, op: Op = op) -> list[Op]:
            return [x for x in walk(one.body) if x.name == op.name and x.source.line == op.source.line]

        ours, theirs = alike(program), alike(other) if other else []
        if len(ours) == len(theirs):
            marks[op] = _moved(op, theirs[ours.index(op)])

    def marked(ops: Sequence[Op]) -> tuple[Op, ...]:
        return tuple(
            replace(op, params={**op.params, "moves_with": marks[op]})
            if marks.get(op)
            else replace(op, regions=tuple(map(marked, op.regions)))
            for op in ops
        )

    return replace(program, body=marked(program.body))
