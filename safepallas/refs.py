"""The ref types that a typed kernel is annotated with, and that its body receives."""

import math
import operator
import traceback
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from safepallas.errors import RefTypeError
from safepallas.ir.program import Buffer, Shape, Space
from safepallas.ir.source import calling_line
from safepallas.trace.access import Layer, access, index_layer, positions_of
from safepallas.trace.memory import refuse_transform
from safepallas.trace.primitives import edge_mask_p

Edge = tuple[Any, Any] | list[Any] | None
"""The first real position along a dimension and the one after the last, a flag for each, or None if all are real."""


class _Indexer:
    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    def __getitem__(self, index: Any) -> Any:
        return self._ref._view(index)


class Ref:
    """A block of memory. Index it to load a value, and assign to an index to store one."""

    passed: ClassVar[bool] = False
    returned: ClassVar[bool] = False
    space: ClassVar[Space] = Space.BLOCK

    def __init__(self, buffer: Buffer, edges: Sequence[Edge], layers: tuple[Layer, ...] = ()) -> None:
        self._buffer, self._edges, self._layers = buffer, tuple(edges), layers

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, lambda ref, _: ref)

    def _flatten(self) -> tuple[tuple[()], Ref]:
        """With no leaves, a ref can be handed through `cond` and `jit`. But a copy of no leaves does nothing."""
        if any(frame.f_code.co_name == "sync_copy" for frame, _ in islice(traceback.walk_stack(None), 4)):
            summary = f"`{self._buffer.name}` is a typed kernel's ref, which `pltpu.sync_copy` does not take."
            raise RefTypeError(summary, calling_line(), "Write `destination[...] = source[...]`.")
        return (), self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._buffer.name}: {self.dtype}{list(self.shape)})"

    @property
    def shape(self) -> Shape:
        """The block's shape, the same in every program."""
        return self._layers[-1].shape if self._layers else self._buffer.shape

    @property
    def dtype(self) -> np.dtype:
        return self._buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        self._not_a_value("iterated over")

    # Edges

    def _real(self) -> list[tuple[Any, tuple[int, ...]]]:
        """Masks whose conjunction says which lanes are real, each with the dimensions that it runs along."""
        places: list[tuple[Any, tuple[int, ...]]] = [
            (jnp.arange(n, dtype=np.int32), (dim,)) for dim, n in enumerate(self._buffer.shape)
        ]
        if self._layers:
            places = positions_of(self._layers, len(places))
        masks = []
        for (positions, dims), edge, size in zip(places, self._edges, self._buffer.shape):
            if isinstance(edge, list):
                masks.append((reduce(operator.or_, (real & (positions == i) for i, real in enumerate(edge))), dims))
                continue
            low, high = edge or (0, size)
            if edge or self._layers:
                inside = (positions < high) & (positions < size) if self._layers else positions < high
                masks.append((inside if isinstance(low, int) and not low else inside & (positions >= low), dims))
        return masks

    @property
    def mask(self) -> jax.Array:
        """Which lanes of the block are real. It is itself real everywhere."""
        mask = jnp.ones(self.shape, bool)
        for inside, dims in self._real():
            mask &= lax.broadcast_in_dim(inside, self.shape, dims)
        return edge_mask_p.bind(mask)

    @property
    def valid_shape(self) -> tuple[Any, ...]:
        """The shape of the real part: ints, but traced along a dimension that has an edge."""
        if self._layers:
            counts = {dims: inside.sum(dtype=np.int32) for inside, dims in self._real()}
            return tuple(counts.get((dim,), size) for dim, size in enumerate(self.shape))
        return tuple(size if edge is None else _count(edge, size) for size, edge in zip(self.shape, self._edges))

    # Accesses

    def _view(self, index: Any, value_shape: Shape | None = None) -> Self:
        layer = index_layer(self._buffer.name, self.shape, index, value_shape)
        if layer and self._layers and self._layers[-1].flips:
            summary = f"a view of `{self._buffer.name}` that was made with a negative step cannot be indexed again."
            raise RefTypeError(summary, calling_line(), "Give all the indices at once.")
        return self if layer is None else type(self)(self._buffer, self._edges, (*self._layers, layer))

    @property
    def at(self) -> _Indexer:
        """`ref.at[index]` is a view: a ref to part of this one."""
        return _Indexer(self)

    def _access(self, kind: str, value: Any = None, mask: Any = None, other: Any = None) -> Any:
        return access(kind, self._buffer, None, self._layers, self.shape, value, mask, other)

    def __getitem__(self, index: Any) -> jax.Array:
        return self._view(index).load()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._view(index, getattr(value, "shape", None)).store(value)

    def load(self, *, mask: Any = None, other: Any = None) -> jax.Array:
        """Lanes that are past an edge or masked off are absent, or hold `other` if it is given."""
        return self._access("load", None, mask, other)

    def store(self, value: Any, *, mask: Any = None) -> None:
        self._access("store", value, mask)

    def swap(self, value: Any, *, mask: Any = None) -> jax.Array:
        """Stores the value, and returns what was there."""
        return self._access("swap", value, mask)

    def atomic_add(self, value: Any, *, mask: Any = None) -> None:
        """Duplicate indices all count, and absent lanes are skipped. So too for the other atomics."""
        self._access("sum", value, mask)

    def atomic_max(self, value: Any, *, mask: Any = None) -> None:
        self._access("max", value, mask)

    def atomic_min(self, value: Any, *, mask: Any = None) -> None:
        self._access("min", value, mask)

    def atomic_and(self, value: Any, *, mask: Any = None) -> None:
        self._access("and", value, mask)

    def atomic_or(self, value: Any, *, mask: Any = None) -> None:
        self._access("or", value, mask)

    def atomic_xor(self, value: Any, *, mask: Any = None) -> None:
        self._access("xor", value, mask)

    # Misuse

    def _not_a_value(self, use: str = "used in arithmetic") -> NoReturn:
        name = self._buffer.name
        raise RefTypeError(
            f"`{name}` is a ref, and only a value can be {use}.", calling_line(), f"Load it first: `{name}[...]`."
        )

    def _operator(self, *others: Any, **options: Any) -> NoReturn:
        self._not_a_value()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __pow__ = __rpow__ = (
        _operator
    )
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __neg__ = __abs__ = _operator
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = __lshift__ = __rshift__ = _operator
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __int__ = __float__ = __index__ = __array__ = _operator

    def __eq__(self, other: object) -> bool:
        """`ref == 0` would be False, whatever the ref holds."""
        if isinstance(other, jax.Array | np.ndarray | np.generic | int | float):
            self._not_a_value("compared")
        return self is other

    __hash__ = object.__hash__

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute in ("T", "mT", "transpose", "reshape", "bitcast", "view") and self.space is Space.GLOBAL:
            raise refuse_transform(self._buffer.name, calling_line())
        if not attribute.startswith("_") and attribute in (*_VALUE_METHODS, "bitcast"):
            self._not_a_value(f"asked for `.{attribute}`")
        if attribute in ("get", "set", "add"):
            remedy = "Write `ref[index]`, `ref[index] = value` or `ref[index] += value`."
            raise RefTypeError(f"`{self._buffer.name}` is a ref, and has no `.{attribute}`.", calling_line(), remedy)
        raise AttributeError(f"a ref has no attribute {attribute!r}")


_VALUE_METHODS = frozenset(
    """
    T mT all any argmax argmin astype clip cumsum dot flatten max mean min prod ravel reshape squeeze std sum swapaxes
    transpose var view
    """.split()  # noqa: SIM905
)


def _count(edge: Sequence[Any], size: int) -> Any:
    if isinstance(edge, list):
        return sum(real.astype(np.int32) for real in edge)
    low, high = edge
    if isinstance(low, int) and isinstance(high, int):
        return min(high, size) - max(low, 0)
    return jnp.clip(high, 0, size) - (0 if isinstance(low, int) and not low else jnp.clip(low, 0, size))


class In(Ref):
    """This program's block of an array that the caller passes."""

    passed = True


class Out(Ref):
    """This program's block of an array that the call returns."""

    returned = True


class InOut(In, Out):
    """This program's block of an array that is passed, and returned updated."""


class Scratch(Ref):
    """One block of on-chip memory, alive across the sequential axes."""


class SmemIn(Ref):
    """A whole small table, or one scalar, that the caller passes."""

    passed = True
    space = Space.SCALAR


class GmemIn(Ref):
    """A whole array that the caller passes, left in global memory. It can only be indexed."""

    passed = True
    space = Space.GLOBAL


class GmemOut(Ref):
    """A whole array that the call returns, left in global memory. It can only be indexed."""

    returned = True
    space = Space.GLOBAL


class GmemInOut(GmemIn, GmemOut):
    """A whole array that is passed, and returned updated, left in global memory. It can only be indexed."""
