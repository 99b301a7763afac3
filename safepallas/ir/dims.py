"""The one table of how each op maps dimensions. Masking, taint tracking and the back ends all read it.

An op's signature labels the dimensions of its inputs and outputs, as an einsum does. Dimensions that share a label
run in lockstep. A label that no output has is combined away, and one that no input has is a broadcast. `None` marks a
dimension along which lanes move or mix in some other way.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from safepallas.ir import numerics
from safepallas.ir.program import Op, Shape

Labels = tuple[Hashable | None, ...]


class Signature(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels
    """All outputs of an op have the same labels."""

    def dim_map(self, operand: int) -> dict[int, int]:
        """The output dimension that each dimension of this input becomes, for those that run in lockstep."""
        labels = enumerate(self.inputs[operand])
        return {dim: self.output.index(label) for dim, label in labels if label is not None and label in self.output}


ELEMENTWISE = frozenset(numerics.ELEMENTWISE) | frozenset(
    """
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e bitcast_convert_type
    cbrt ceil clz complex conj cos cosh cospi digamma eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd
    igamma igamma_grad_a igammac imag integer_pow is_finite le_to lgamma log log1p log2 log2p1 logistic lt_to mulhi
    nextafter one_minus_square philox2x32 philox4x32 polygamma polynomial population_count pow random_gamma_grad real
    reciprocal reduce_precision regularized_incomplete_beta round rsqrt sin sinh sinpi sqrt square stochastic_round
    tan tanh tanpi threefry2x32 threefry4x32 zeta
    fill mark absent_unless edge_mask share absent_like sized capped
    """.split()  # noqa: SIM905
)
MOVES = frozenset({"broadcast", "reshape", "transpose", "slice", "concatenate", "flip", "pad", "roll"})


def _all(shape: Shape, but: Callable[[int], bool] = lambda dim: False) -> Labels:
    return tuple(None if but(dim) else dim for dim in range(len(shape)))


def _lockstep(op: Op, but: Callable[[int], bool] = lambda dim: False) -> Signature:
    return Signature(tuple(_all(x.shape, but) for x in op.inputs), _all(op.output.shape, but))


def _broadcast(op: Op) -> Signature:
    kept = zip(op.params["dims"], op.inputs[0].shape)
    return Signature((tuple(d if size == op.output.shape[d] else None for d, size in kept),), _all(op.output.shape))


def _reshape(op: Op) -> Signature:
    def labels(shape: Shape) -> Labels:  # a dimension survives if its size and all that precedes it are unchanged
        return tuple((math.prod(shape[:dim]), size) if size > 1 else None for dim, size in enumerate(shape))

    before, after = labels(op.inputs[0].shape), labels(op.output.shape)
    shared = set(before) & set(after)
    before, after = (tuple(label if label in shared else None for label in side) for side in (before, after))
    return Signature((before,), after)


def _reduce(op: Op) -> Signature:
    labels = _all(op.inputs[0].shape)
    return Signature((labels,), tuple(dim for dim in labels if dim not in op.params["axes"]))


def _dot(op: Op) -> Signature:
    contracted, batch = op.params["dimension_numbers"]
    sides: list[Labels] = []
    free: list[Hashable] = []
    for side, x in enumerate(op.inputs):
        shared = {dim: ("sum", i) for i, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", i) for i, dim in enumerate(batch[side])}
        sides.append(tuple(shared.get(dim, (side, dim)) for dim in range(len(x.shape))))
        free += [(side, dim) for dim in range(len(x.shape)) if dim not in shared]
    return Signature(tuple(sides), (*(("batch", i) for i in range(len(batch[0]))), *free))


def _gather(op: Op) -> Signature:
    x, numbers, shape = op.inputs[0], op.params["dimension_numbers"], op.output.shape
    batch = [dim for dim in range(len(shape)) if dim not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = dict(zip((dim for dim in range(len(x.shape)) if dim not in dropped), numbers.offset_dims))
    labels = {dim: out for dim, out in windows.items() if x.shape[dim] == shape[out]}
    labels |= {d: batch[i] for d, i in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)}
    output = tuple(dim if dim in batch or dim in labels.values() else None for dim in range(len(shape)))
    return Signature((tuple(labels.get(dim) for dim in range(len(x.shape))), (*batch, None)), output)


def _bitcast(op: Op) -> Signature:
    return _lockstep(op, lambda dim: op.inputs[0].shape[dim] != op.output.shape[dim])


def _split_or_join(op: Op) -> Signature:
    """A bitcast between widths: the narrower side has one more dimension, the last."""
    kept = min(len(op.inputs[0].shape), len(op.output.shape))
    before, after = (_all(x.shape, lambda dim: dim == kept) for x in (op.inputs[0], op.output))
    return Signature((before,), after)


def _along_axis(op: Op) -> Signature:
    return _lockstep(op, lambda dim: dim == op.params["axis"])


_RULES: dict[str, Callable[[Op], Signature]] = {
    **dict.fromkeys(ELEMENTWISE, _lockstep),
    **dict.fromkeys(("concatenate", "roll", "cumulate", "sort", "top_k", "scan_start", "scan_end"), _along_axis),
    "iota": _lockstep,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": lambda op: Signature((_all(op.inputs[0].shape),), tuple(op.params["permutation"])),
    "slice": _bitcast,
    "bitcast": _bitcast,
    "`bitcast_convert_type`": _split_or_join,
    "flip": lambda op: _lockstep(op, lambda dim: dim in op.params["axes"]),
    "pad": lambda op: _lockstep(op, lambda dim: any(op.params["config"][dim])),
    "reduce": _reduce,
    "arg_reduce": _reduce,
    "dot": _dot,
    "gather": _gather,
}


def is_plain_scatter(op: Op) -> bool:
    """Whether the op is `.at[].set`, which only moves lanes. `.at[].apply` has the same name."""
    return op.name == "scatter" and not getattr(op.params.get("update_jaxpr"), "eqns", None)


def signature(op: Op) -> Signature:
    """How an op on values maps dimensions. One with no entry may mix every lane with every other."""
    return _RULES[op.name](op) if op.name in _RULES else _lockstep(op, lambda dim: True)
