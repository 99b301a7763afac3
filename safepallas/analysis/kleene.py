"""Evaluates ops with NumPy when some inputs are unknown.

A bool is an array of `NO`, `MAYBE` and `YES`. Any other value is an array, or None if it is unknown. Arrays are
compact: a dimension along which one does not vary may have size 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from safepallas.ir import numerics
from safepallas.ir.program import BOOL, Atom, Const, Op

NO, MAYBE, YES = np.uint8(0), np.uint8(1), np.uint8(2)
Known = Any


def unknown(dtype: np.dtype, rank: int) -> Known:
    return np.full((1,) * rank, MAYBE) if dtype == BOOL else None


def encode(value: Any, dtype: np.dtype) -> Known:
    return np.asarray(value, np.uint8) * YES if dtype == BOOL else np.asarray(value)


def constant(atom: Const, rank: int) -> Known:
    return np.reshape(encode(atom.value, atom.dtype), (1,) * rank)


def decode(value: Known, atom: Atom) -> Known:
    """The plain array, or None if any lane is in doubt."""
    if atom.dtype != BOOL:
        return value
    return None if (value == MAYBE).any() else value == YES


def join(x: Known, y: Known, dtype: np.dtype) -> Known:
    """What is known of a value that is one of the two."""
    if dtype == BOOL:
        return x if x is y else np.where(x == y, x, MAYBE)
    return x if x is not None and y is not None and (x == y).all() else None


def select(condition: Known, yes: Known, no: Known, dtype: np.dtype) -> Known:
    low, high = condition.min(initial=YES), condition.max(initial=NO)
    if low == high != MAYBE:
        return yes if low == YES else no
    if dtype == BOOL:
        return np.where(condition == MAYBE, join(yes, no, dtype), np.where(condition == YES, yes, no))
    if yes is None or no is None or ((condition == MAYBE) & (yes != no)).any():
        return None
    return np.where(condition == YES, yes, no)


_LOGIC: dict[str, Callable[..., Known]] = {"and": np.minimum, "or": np.maximum, "not": lambda x: YES - x}


def elementwise(op: Op, values: tuple[Known, ...], rank: int) -> Known:
    dtype = op.output.dtype
    if op.name == "select":
        return select(*values, dtype)  # type: ignore[call-arg]
    if op.name in _LOGIC and dtype == BOOL:
        return _LOGIC[op.name](*values)
    plain = [decode(value, atom) for value, atom in zip(values, op.inputs)]
    if op.name not in numerics.ELEMENTWISE or any(value is None for value in plain):
        return unknown(dtype, rank)
    return encode(numerics.evaluate(op.name, plain, dtype), dtype)
