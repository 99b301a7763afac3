"""The primitives that stand for safepallas's own operations while a body is traced. They never run."""

from typing import Any

import jax
from jax.extend import core

from safepallas import _jax


class _AccessEffect(core.Effect):
    """Keeps an access from being dropped as dead code."""


_jax.allow_in_control_flow(_AccessEffect)
_EFFECTS = frozenset({_AccessEffect()})

access_p = core.Primitive("safepallas_access")
"""A load, store, swap or atomic. Its operands are the leaves of (raw ref, index layers, value, mask, other)."""
access_p.multiple_results = True


@access_p.def_effectful_abstract_eval
def _access_type(*_: Any, result: tuple[Any, Any] | None, **params: Any) -> tuple[list[Any], Any]:
    return [jax.core.ShapedArray(*result)] if result else [], _EFFECTS


edge_mask_p = core.Primitive("edge_mask")
"""Marks a bool array as a `ref.mask`, so that a `where` on it fills."""
edge_mask_p.def_abstract_eval(lambda mask: mask)

absent_unless_p = core.Primitive("absent_unless")
"""A value whose lanes are absent where a mask of the same shape is false."""
absent_unless_p.def_abstract_eval(lambda x, mask: x)
