"""Follows absent lanes through eager JAX ops, which stay plain arrays: the padding rules, applied as values appear."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from safepallas import _jax
from safepallas.errors import PaddingError
from safepallas.ir.dims import ELEMENTWISE
from safepallas.ir.numerics import identity
from safepallas.ir.source import calling_line, is_user_file

Bind = Callable[..., Any]
_LANEWISE = ELEMENTWISE | {"select_n", "clamp", "convert_element_type", "stop_gradient", "copy", "stage", "add_any"}
_MOVES = {
    **dict.fromkeys(("broadcast_in_dim", "broadcast_to", "reshape", "squeeze", "transpose", "slice", "rev"), 1),
    **dict.fromkeys(("split", "unstack", "tile", "dynamic_slice", "gather"), 1),
    **dict.fromkeys(("pad", "dynamic_update_slice"), 2),
    **dict.fromkeys(("concatenate", "stack"), None),
}
"""How many of the leading operands hold the lanes that move. None stands for all."""
_SCATTERS = {"scatter-add": "sum", "scatter-mul": "prod", "scatter-min": "min", "scatter-max": "max"}


class Known(NamedTuple):
    """What is known of an array beyond its values."""

    real: Any = True
    is_edge: bool = False
    """Whether it comes from `ref.mask`, so that a `where` on it fills."""
    loaded: frozenset[Any] = frozenset()
    """The buffers whose lanes it is elementwise in."""
    carry: Any = None
    """The loop carry that it updates, which shows through its absent lanes once the step is over."""


def _callers(*names: str) -> list[Mapping[str, Any]]:
    """The locals of the functions of JAX with these names that lie between here and the user's code."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inner = takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames)
    return [frame.f_locals for frame in inner if frame.f_code.co_name in names]


class Absence:
    def __init__(self, typed: bool) -> None:
        self.typed = typed
        self.known: dict[int, tuple[Any, Known]] = {}
        """By the id of the array, which each entry keeps alive."""
        self.skipped: Any = 0
        """How many lanes the latest sum skipped, which a mean takes from its count."""

    def of(self, x: Any) -> Known:
        return self.known.get(id(x), (x, Known()))[1]

    def real(self, x: Any) -> np.ndarray:
        return np.broadcast_to(self.of(x).real, np.shape(x))

    def note(self, x: Any, real: Any = True, **more: Any) -> Any:
        """A copy of `x` of which this is known."""
        x = jax.device_put(np.array(x)) if not getattr(x, "weak_type", False) else jnp.array(x, copy=True)
        self.known[id(x)] = x, Known(real, **more)
        return x

    def _settled(self, x: Any, running: Sequence[Any]) -> Any:
        """A value that outlives its step of a loop is the new carry. The old one shows through its absent lanes."""
        old = self.of(x).carry
        if old is None or any(old is carry for carry in running):
            return x
        if not self.real(x).all():
            updated, old = self.of(old).carry is not None, self._settled(old, running)
            return self.note(np.where(self.real(x), x, old), self.real(x) | (self.real(old) & updated))
        return self.note(x)

    def arriving(self, args: Sequence[Any]) -> list[Any]:
        """An op's operands, once it is known which of them are loop carries."""
        innermost, running = _jax.loop_carries()
        found = [self._settled(x, running) for x in args]
        is_carry = lambda x: isinstance(x, jax.Array) and any(x is carry for carry in innermost)
        return [self.note(y, self.real(y), carry=x) if is_carry(x) else y for x, y in zip(args, found)]

    def apply(self, name: str, bind: Bind, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        """`bind(*args, **params)` runs the op."""
        if name == "edge_mask":
            return self.note(args[0], is_edge=True)
        if name == "absent_unless":
            return self.note(args[0], self.real(args[0]) & np.asarray(args[1]))
        if name == "div" and np.ndim(args[1]) == 0 and np.any(self.skipped) and _callers("_mean", "_var"):
            args = args[0], args[1] - np.reshape(self.skipped, np.shape(args[0])).astype(args[0].dtype)
        self.skipped = 0 if name == "reduce_sum" else self.skipped
        if not any(id(x) in self.known for x in args):
            return bind(*args, **params)
        if name in _LANEWISE and all(np.ndim(x) in (0, max(map(np.ndim, args))) for x in args):
            return self._lanewise(name, bind(*args, **params), args)
        if name in _MOVES:
            return self._move(name, bind, args, params)
        if all(self.real(x).all() for x in args):
            return bind(*args, **params)
        return self._combine(name, partial(bind, **params), args, params)

    def _lanewise(self, name: str, out: Any, args: Sequence[Any]) -> Any:
        known = [self.of(x) for x in args]
        real = reduce(np.logical_and, (one.real for one in known))
        if name == "select_n" and (known[0].is_edge or not self.typed):
            real = known[0].real & np.choose(np.asarray(args[0], int), [one.real for one in known[1:]])
        alike = [x for x in args if np.shape(x) == out.shape]
        updated = (self.of(x).carry for x in alike)
        return self.note(
            out,
            real,
            is_edge=out.dtype == bool and any(one.is_edge for one in known),
            loaded=frozenset().union(*(self.of(x).loaded for x in alike)),
            carry=next(
                (old for old in updated if old is not None and (old.shape, old.dtype) == (out.shape, out.dtype)), None
            ),
        )

    def _move(self, name: str, bind: Bind, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        moved, out = args[: _MOVES[name]], bind(*args, **params)
        flags = [self.real(x).astype(np.float32) for x in moved]
        real = bind(*flags, *args[len(moved) :], **{**params, **({"fill_value": 1} if name == "gather" else {})})
        if name == "gather":
            real = np.asarray(real) * np.expand_dims(
                self.real(args[1]).all(-1), params["dimension_numbers"].offset_dims
            )
        mark = lambda x, real: self.note(x, np.asarray(real) != 0, is_edge=self.of(args[0]).is_edge)
        return list(map(mark, out, real)) if isinstance(out, list | tuple) else mark(out, real)

    def _filled(self, x: Any, kind: str) -> Any:
        return np.where(self.real(x), x, identity(kind, x.dtype).value)

    def _combine(self, name: str, run: Bind, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        x, real = args[0], self.real(args[0])
        if name.startswith(("reduce_", "arg")) and "axes" in params:
            self.skipped = (~real).sum(tuple(params["axes"]))
            out = run(self._filled(x, name.removeprefix("reduce_").removeprefix("arg")))
            return self.note(out, real.any(tuple(params["axes"])) | ~real.any())
        if name.startswith("cum"):
            return self.note(run(self._filled(x, name.removeprefix("cum"))), real)
        if name == "dot_general":
            flags = (self.real(side).astype(np.float32) for side in args)
            met = np.asarray(run(*flags, preferred_element_type=np.dtype(np.float32))) > 0
            return self.note(run(*(self._filled(side, "sum") for side in args)), met | ~met.any())
        if name == "sort":
            real = reduce(np.logical_and, map(self.real, args))
            flipped = any(own.get("descending") for own in _callers("sort", "argsort"))  # JAX reverses the result
            key, *outs = run(jnp.asarray(real == flipped, np.int32), *args, num_keys=params["num_keys"] + 1)
            return [self.note(out, np.asarray(key) == flipped) for out in outs]
        if name == "top_k":
            ranked = np.asarray(run(jnp.asarray(real, np.float32))[0]) > 0
            return [self.note(out, ranked) for out in run(self._filled(x, "max"))]
        if kind := _SCATTERS.get(name.replace("_", "-")):
            indices = jnp.where(self.real(args[1]), args[1], np.iinfo(args[1].dtype).max)
            return self.note(run(x, indices, self._filled(args[2], kind)), real)
        remedy = "Say what they hold with `load(other=)`, or use `debug_print` in an ordinary call."
        raise PaddingError(
            f"`{name}` gets absent lanes, and has no rule for them in an eager run.", calling_line(), remedy
        )
