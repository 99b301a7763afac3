"""`Grid`: a ceil-div grid over named axes, and the block specs that go with it."""

import ast
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jax.experimental import pallas as pl

from safepallas.errors import Line, ShapeError, listing, user_facing
from safepallas.ir.source import calling_line


def names_in(axis: str) -> set[str]:
    """The names that an axis, such as `N-2`, is computed from."""
    try:
        return {node.id for node in ast.walk(ast.parse(axis, mode="eval")) if isinstance(node, ast.Name)}
    except SyntaxError:
        return set()


def _is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and operator.index(value) >= least


def checked_block(block: Mapping[str, int | None], axes: Iterable[str], line: Line | None) -> dict[str, int | None]:
    """`block` with plain ints, once it is known to name axes and hold sizes."""
    axes = list(axes)
    if not isinstance(block, Mapping):
        raise ShapeError(f"`block` is {block!r}.", line, 'It maps axis names to sizes, as in `block={"M": 128}`.')
    for axis, size in block.items():
        if axis not in axes:
            raise ShapeError(f"`block` names `{axis}`, which is not an axis.", line, f"The axes are {listing(axes)}.")
        if size is not None and not _is_count(size, 1):
            raise ShapeError(
                f"the `block` of `{axis}` is {size!r}.", line, "Give a positive int, or None for one element a program."
            )
        if other := next((other for other in block if other != axis and names_in(other) & names_in(axis)), None):
            remedy = "Tile one of them, and place the other with `window=`."
            raise ShapeError(f"`block` tiles both `{axis}` and `{other}`, which depend on each other.", line, remedy)
    return {axis: size and operator.index(size) for axis, size in block.items()}


class Grid:
    """A grid with an axis for each entry of `block`: the parallel ones first, and then the sequential ones.

    `shape`, `dimension_semantics` and `spec` are what a `pallas_call` takes.
    """

    @user_facing
    def __init__(
        self, sizes: Mapping[str, int], block: Mapping[str, int | None] | None = None, sequential: Iterable[str] = ()
    ) -> None:
        for axis, size in sizes.items():
            if not _is_count(size, 0):
                raise ShapeError(
                    f"the size of `{axis}` is {size!r}.", calling_line(), "Give an int that is not negative."
                )
        self.sizes = {axis: operator.index(size) for axis, size in sizes.items()}
        self.block = checked_block({} if block is None else block, self.sizes, calling_line())
        chosen = {sequential} if isinstance(sequential, str) else set(sequential)
        if untiled := chosen - self.block.keys():
            raise ShapeError(
                f"`sequential` names {listing(sorted(untiled))}, which `block` does not tile.",
                calling_line(),
                f"It tiles {listing(self.block)}.",
            )
        self.sequential = tuple(axis for axis in self.block if axis in chosen)
        self.axes = (*(axis for axis in self.block if axis not in chosen), *self.sequential)

    def __repr__(self) -> str:
        return f"Grid({self.sizes}, block={self.block}, sequential={self.sequential})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(-(-self.sizes[axis] // (self.block[axis] or 1)) for axis in self.axes)

    @property
    def dimension_semantics(self) -> tuple[Literal["parallel", "arbitrary"], ...]:
        return tuple("arbitrary" if axis in self.sequential else "parallel" for axis in self.axes)

    def is_ragged(self, axis: str) -> bool:
        """Whether the last block along the axis hangs over the end."""
        size = self.block.get(axis)
        return size is not None and (self.sizes[axis] % size != 0 or self.sizes[axis] == 0)

    @user_facing
    def spec(self, axes: str) -> pl.BlockSpec:
        """The `BlockSpec` of an array with these axes, such as "M K". A number stands for a whole axis of that size."""
        names = axes.split()
        if unknown := [name for name in names if name not in self.sizes and not name.isdigit()]:
            raise ShapeError(
                f"this grid has no axis {listing(unknown)}.", calling_line(), f"Its axes are {listing(self.sizes)}."
            )
        shape = tuple(self.block.get(name, self.sizes[name]) if name in self.sizes else int(name) for name in names)
        return pl.BlockSpec(
            shape, lambda *ids: tuple(ids[self.axes.index(name)] if name in self.axes else 0 for name in names)
        )
