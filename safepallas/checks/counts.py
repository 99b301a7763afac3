"""Padding: a block's width used as a count of its real lanes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from safepallas.errors import PaddingError, SafetyError
from safepallas.ir.numerics import is_float
from safepallas.ir.program import Atom, Const, Op, Program, Var, walk
from safepallas.masking.facts import Facts

_UNLIKELY = 16
"""From this width up, a literal that equals the width is taken for it, even if it does not change with the block."""


def ragged_widths(program: Program) -> set[int]:
    return {
        block.size
        for o in program.operands
        for block, size in zip(o.block, o.shape)
        if block.size and size % block.size
    }


def _other_sizes(program: Program) -> set[int]:
    """The sizes that are real counts: of arrays, and of blocks that divide theirs."""
    dims = [(block.size, size) for o in program.operands for block, size in zip(o.block, o.shape)]
    return {size for _, size in dims} | {width for width, size in dims if width and not size % width}


def _scales_by(op: Op, number: int, widths: frozenset[int]) -> int | None:
    """The width that the op divides by, if input `number` is that width or its reciprocal."""
    x = op.inputs[number]
    if not isinstance(x, Const) or not (value := float(x.value.real)) or not math.isfinite(value):
        return None
    divisor = value if op.name == "div" and number else 1 / value if op.name == "mul" else 0
    return next((width for width in widths if width > 1 and math.isclose(divisor, width, rel_tol=2**-8)), None)


def _counted_width(program: Program, op: Op, facts: Mapping[Var, Facts]) -> str | None:
    def of(x: Atom) -> Facts:
        return facts.get(x, Facts())  # type: ignore[arg-type]

    moving = op.params.get("moves_with", {})  # set by a typed kernel's second trace
    plain = set() if program.typed else ragged_widths(program) - _other_sizes(program)
    if op.name == "reduce" and op.params["kind"] == "sum" and isinstance(x := op.inputs[0], Const) and x.value:
        width = next((x.shape[dim] for dim in op.params["axes"] if dim in moving or x.shape[dim] in plain), None)
        return width and f"This sums a constant over all {width} lanes of the block."  # type: ignore[return-value]
    if op.name == "store" and moving:
        return f"This stores {op.inputs[1].value}, which comes from the block's width."  # type: ignore[union-attr]
    if len(op.inputs) != 2 or op.params.get("mean") or op.name not in ("add", "sub", "mul", "div", "pow"):
        return None
    for number, (x, other) in enumerate((op.inputs, op.inputs[::-1])):
        width = _scales_by(op, number, of(other).widths)
        if width and (
            number in moving or not program.typed or (width >= _UNLIKELY and width not in _other_sizes(program))
        ):
            return f"This divides a sum of the real lanes by {width}."
        if not isinstance(x, Const) or of(other).uniform:
            continue
        counts = op.name == "add" and any(update.old is other for update in of(other).updates.values())
        if number in moving and (counts or is_float(x.dtype)):
            return f"The {x.value} here comes from the block's width."
        if counts and float(x.value.real) in plain and _is_stored(program, op):
            return f"This adds the block's width, {x.value}, to a count."
    return None


def _is_stored(program: Program, op: Op) -> bool:
    """Whether a count is a result or a divisor, rather than a position."""
    homes = {
        other.view.buffer for other in walk(program.body) if other.name == "store" and other.inputs[1] is op.output
    }
    values: set[Atom] = {op.output}
    for other in walk(program.body):
        if (other.name == "load" and other.view.buffer in homes) or (
            other.name in ("convert", "broadcast", "reshape") and other.inputs[0] in values
        ):
            values.add(other.output)
        elif (
            other.name in ("div", "store")
            and other.inputs[1] in values
            and (other.name == "div" or other.view.buffer in program.operand_of)
        ):
            return True
    return False


def check_counts(program: Program, facts: Mapping[Var, Facts], errors: list[SafetyError]) -> None:
    for op in walk(program.body) if ragged_widths(program) else ():
        if detail := _counted_width(program, op, facts):
            remedy = (
                "Use `jnp.mean`, or count with `valid_shape` or `sp.size(axis)`."
                if program.typed
                else "Use `jnp.mean`, or the array's own size; a typed kernel has `valid_shape`."
            )
            errors.append(
                PaddingError(
                    "the block's width is not a count: at the edge, some of its lanes are absent.",
                    op.source.line,
                    detail,
                    remedy,
                )
            )
