"""Padding: a block's width used as a count of its real lanes."""

import math
from collections.abc import Mapping

from safepallas.errors import PaddingError, SafetyError
from safepallas.ir.dims import ELEMENTWISE, signature
from safepallas.ir.numerics import is_float
from safepallas.ir.program import Atom, Const, Op, Program, Var, walk
from safepallas.ir.widths import other_sizes, ragged_widths, repeated_dims
from safepallas.masking.facts import Facts, union

_UNLIKELY = 16
"""From this width up, a literal that equals the width is taken for it, even if it does not change with the block."""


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
    plain = set() if program.typed else ragged_widths(program) - other_sizes(program)
    if op.name == "reduce" and op.params["kind"] == "sum" and isinstance(x := op.inputs[0], Const) and x.value:
        width = next((x.shape[dim] for dim in op.params["axes"] if dim in moving or x.shape[dim] in plain), None)
        return width and f"This sums a constant over all {width} lanes of the block."  # type: ignore[return-value]
    if moving and op.name == "reduce" and isinstance(x := op.inputs[0], Var) and not _is_averaged(program, op):
        short = union(of(x).extents)
        width = next((x.shape[dim] for dim in repeated_dims(program, op) if dim in moving and dim not in short), None)
        return width and f"This sums a broadcast value over all {width} lanes of the block."  # type: ignore[return-value]
    if op.name == "store" and moving:
        return f"This stores {op.inputs[1].value}, which comes from the block's width."  # type: ignore[union-attr]
    if len(op.inputs) != 2 or op.params.get("mean") or op.name not in ("add", "sub", "mul", "div", "pow"):
        return None
    if op.params.get("by_size") and of(op.inputs[1]).uniform and (widths := of(op.inputs[0]).widths):
        return f"This function of JAX takes all {max(widths)} lanes of the block for its number of samples."
    for number, (x, other) in enumerate((op.inputs, op.inputs[::-1])):
        width = _scales_by(op, number, of(other).widths)
        if width and (
            number in moving or not program.typed or (width >= _UNLIKELY and width not in other_sizes(program))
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


def _is_averaged(program: Program, op: Op) -> bool:
    """Whether a sum is part of a mean."""
    values: set[Atom] = {op.output}
    for other in walk(program.body):
        if other.name in ("convert", "broadcast", "reshape", "sub") and other.inputs[0] in values:
            values.add(other.output)
        elif other.params.get("mean") and values & set(other.inputs):
            return True
    return False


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


def _short_shares(program: Program, facts: Mapping[Var, Facts]) -> set[Op]:
    """The gradients of means that are spread over an axis along which they go on to meet absent lanes."""
    shares: dict[Atom, set[tuple[Op, int]]] = {}
    found = set()
    for op in walk(program.body):
        if op.name == "share" and op.params["divided"]:
            shares[op.output] = {(op, dim) for dim in op.params["axes"]}
        elif op.outputs and not op.views and not op.regions and any(x in shares for x in op.inputs):
            dims = signature(op)
            held = {(one, labels[dim]) for x, labels in zip(op.inputs, dims.inputs) for one, dim in shares.get(x, ())}
            short = {
                labels[dim]
                for x, labels in zip(op.inputs, dims.inputs)
                if isinstance(x, Var) and x in facts
                for dim in union(facts[x].extents)
            }
            held = {(one, label) for one, label in held if label is not None}
            found |= {one for one, label in held if label in short}
            shares[op.output] = {(one, dims.output.index(label)) for one, label in held if label in dims.output}
    return found


def _counted_shares(program: Program) -> set[Op]:
    """The gradients of sums that are added up again along a ragged axis, before anything says which lanes are real."""
    widths = ragged_widths(program) - other_sizes(program)
    shares: dict[Atom, set[tuple[Op, int]]] = {}
    found = set()

    def is_flat(x: Atom, dim: int) -> bool:
        origin = program.definitions.get(x)  # type: ignore[arg-type]
        if origin and origin.name == "broadcast":
            return dim not in origin.params["dims"] or origin.inputs[0].shape[origin.params["dims"].index(dim)] == 1
        return isinstance(x, Const) or any(dim == own for _, own in shares.get(x, ()))

    for op in walk(program.body):
        held = {pair for x in op.inputs for pair in shares.get(x, ())}
        if op.name == "share" and not op.params["divided"]:
            shares[op.output] = {(op, dim) for dim in op.params["axes"] if op.output.shape[dim] in widths}
        elif held and op.name in ELEMENTWISE:
            shares[op.output] = {(one, dim) for one, dim in held if all(is_flat(x, dim) for x in op.inputs)}
        elif held and op.name in ("reduce", "cumulate") and op.params["kind"] == "sum":
            found |= {one for one, dim in held if dim in op.params.get("axes", [op.params.get("axis")])}
    return found


def check_counts(program: Program, facts: Mapping[Var, Facts], errors: list[SafetyError]) -> None:
    if not ragged_widths(program):
        return
    gradients = dict.fromkeys(_short_shares(program, facts), "The gradient of a mean divides by the block's width.")
    gradients |= dict.fromkeys(_counted_shares(program), "The gradient of this sum is added up over every lane.")
    for op in walk(program.body):
        if detail := gradients.get(op) or _counted_width(program, op, facts):
            remedy = (
                "Use `jnp.mean`, or count with `valid_shape` or `sp.size(axis)`."
                if program.typed
                else "Use `jnp.mean`, or the array's own size; a typed kernel has `valid_shape`."
            )
            if op in gradients and not op.params["divided"]:
                remedy = "Sum a `where` that replaces the padding, as in `jnp.where(ref.mask, x, 0)`."
            elif op in gradients or op.params.get("by_size"):
                remedy = "Write it as a sum, divided by `valid_shape` in a typed kernel or by the array's own size."
            errors.append(
                PaddingError(
                    "the block's width is not a count: at the edge, some of its lanes are absent.",
                    op.source.line,
                    detail,
                    remedy,
                )
            )
