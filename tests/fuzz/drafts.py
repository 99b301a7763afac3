"""A kernel as plain data, which both the model and the library can be given, and which can be kept as text."""

import math
from dataclasses import MISSING, dataclass, field, fields

import jax.numpy as jnp
import numpy as np

_RANGES = {"uint8": (1, 8), "bool": (0, 2)}
"""Other inputs are from -7 to 3. So a stray zero shows in a minimum or a maximum, and sums do not cancel."""


def _brief(record, *left_out):
    """The constructor's call, without the arguments that have their defaults."""
    default = lambda f: f.default if f.default_factory is MISSING else f.default_factory()
    shown = (f.name for f in fields(record) if f.name not in left_out and getattr(record, f.name) != default(f))
    return f"{type(record).__name__}({', '.join(f'{name}={getattr(record, name)!r}' for name in shown)})"


@dataclass
class Ref:
    name: str
    kind: str
    axes: tuple[str, ...]
    dtype: str
    init: float | None = None
    window: dict[str, str] = field(default_factory=dict)
    """The source of each axis's function."""
    wide: tuple[str, ...] = ()
    """The axes along which a scratch gathers blocks of several lengths."""
    entries: tuple[str, int, int] | None = None
    """A table's entries are "any", "distinct" or "sorted", and lie in this range."""
    mapped: int | None = None
    """The dimension that `vmap` maps."""
    tolerance: float = 0

    @property
    def is_blocked(self):
        return "mem" not in self.kind

    def drawn(self, rng, shape):
        order, low, high = self.entries or ("any", *_RANGES.get(self.dtype, (-7, 4)))
        x = rng.choice(np.arange(low, high), shape, order != "distinct")
        return np.asarray(np.sort(x) if order == "sorted" else x).astype(jnp.dtype(self.dtype))


@dataclass
class Draft:
    seed: int
    typed: bool
    sizes: dict[str, int]
    block: dict[str, int | None]
    sequential: list[str] = field(default_factory=list)
    steps: dict[str, str] = field(default_factory=dict)
    """The source of each axis's function, or "reversed"."""
    batch: tuple[int, ...] = ()
    """The dimensions that the axis named "batch" stands for."""
    copies: int = 0
    """The length of the axis that `vmap` adds, if it is used."""
    refs: list[Ref] = field(default_factory=list)
    source: str = ""

    @property
    def inputs(self):
        return [ref for ref in self.refs if "In" in ref.kind]

    @property
    def outputs(self):
        return [ref for ref in self.refs if "Out" in ref.kind]

    @property
    def grid(self):
        """The number of blocks along each tiled axis, outermost first."""
        order = sorted(self.block, key=self.sequential.__contains__)
        return {axis: -(-self.sizes[axis] // (self.block[axis] or 1)) for axis in order}

    @property
    def programs(self):
        return math.prod(self.grid.values())

    def shape(self, ref):
        return tuple(self.sizes[axis] for axis in ref.axes)

    def widths(self, axes):
        """The block's size along each of the axes that it keeps."""
        return {axis: width for axis in axes if (width := self.block.get(axis, self.sizes[axis]))}

    def arguments(self, copy=0):
        """The arrays for one element of the `vmap`, with a `*batch` flat."""
        rngs = [np.random.default_rng([self.seed, number] if number else self.seed) for number in (0, copy)]
        drawn = [[ref.drawn(rng, self.shape(ref)) for ref in self.inputs] for rng in rngs]
        return [own[ref.mapped is not None] for ref, *own in zip(self.inputs, *drawn)]

    def __str__(self):
        return "\n".join([_brief(self, "refs", "source"), *map(_brief, self.refs), self.source])

    @staticmethod
    def parse(text):
        head, start, body = text.partition("def body")
        draft, *refs = (eval(line, {"Draft": Draft, "Ref": Ref, "inf": math.inf}) for line in head.splitlines())
        draft.refs, draft.source = refs, start + body
        return draft
