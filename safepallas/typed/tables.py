"""The ref through which a `window` or `steps` function reads a table."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from safepallas.errors import PaddingError, RefTypeError
from safepallas.ir.program import Shape
from safepallas.ir.source import calling_line
from safepallas.refs import SmemIn
from safepallas.trace.access import positions_of


def conjunction(flags: Iterable[Any]) -> Any:
    """The conjunction of the flags that are not None, or None."""
    given = [flag for flag in flags if flag is not None]
    return functools.reduce(operator.and_, given) if given else None


class Table(SmemIn):
    """A table as a `window` or `steps` function sees it: read only where some step will use the result."""

    live: Any = None
    array: Any = None
    """The table itself, where the function runs before the call."""
    reads: list[tuple[Any, Any]] | None = None
    """Where entries may be absent, as in a list, it collects `Position.reads`."""

    lazy = False
    """Whether a row is a view, so that `table[B][j]` is one entry, which may be absent. A value's index is clamped."""

    def __getitem__(self, index: Any) -> Any:
        view = self._view(index)
        gathers = any(getattr(x, "shape", ()) for layer in view._layers for x in layer.indices)
        return view if self.lazy and view.shape and not gathers else view.load()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[number] for number in range(len(self)))

    def _view(self, index: Any, value_shape: Shape | None = None) -> Table:
        view = super()._view(index, value_shape)
        view.live, view.reads, view.array, view.lazy = self.live, self.reads, self.array, self.lazy
        return view

    def _access(self, kind: str, value: Any = None, mask: Any = None, other: Any = None) -> Any:
        if kind != "load":
            name = self._buffer.name
            raise RefTypeError(f"this stores to `{name}`, a table that places blocks.", calling_line(), "Only read it.")
        if other is None and self.reads is not None:
            mask = conjunction([mask, *(inside for inside, _ in self._real())] if not self.shape else [mask])
        elif other is None and mask is not None:
            raise PaddingError(
                f"an entry of `{self._buffer.name}` that is masked off would decide where a block lies.",
                calling_line(),
                "Pass `other=`. Only an entry of a gathered list can be absent.",
            )
        enabled = conjunction([mask, self.live])
        fill = 0 if other is None and enabled is not None else other
        if self.array is not None:
            return self._entries() if enabled is None else jnp.where(enabled, self._entries(), fill).astype(self.dtype)
        value = super()._access(kind, None, enabled, fill)
        if other is None and self.reads is not None and mask is not None:
            self.reads.append((value, jnp.all(mask)))
        return value

    def _entries(self) -> jax.Array:
        """An index that is out of range gives any entry: the kernel makes the same read, and reports it."""
        if not self._layers or not self.array.size:
            return self.array if self.array.size else jnp.zeros(self.shape, self.dtype)
        places = positions_of(self._layers, self.array.ndim)
        return self.array.at[tuple(lax.broadcast_in_dim(x, self.shape, dims) for x, dims in places)].get(mode="clip")
