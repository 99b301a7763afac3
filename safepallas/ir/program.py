"""The Program: a kernel's body, grid and operands, free of tracers, meshes and targets.

Values are immutable and lexically scoped. All state lives in buffers: a `cond` has no results and a loop no carries,
since both go through `REGISTER` buffers. So a pass that understands loads and stores understands control flow too.
`docs/architecture.md` lists the operations.
"""

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safepallas.ir.source import NOWHERE, Source

Shape = tuple[int, ...]
BOOL, INT = np.dtype(bool), np.dtype(np.int32)


@dataclass(frozen=True, eq=False, slots=True)
class Var:
    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True, eq=False, slots=True)
class Const:
    """An array that holds `value`, a NumPy scalar, in every lane."""

    value: Any
    shape: Shape = ()

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    def _key(self) -> tuple[Any, ...]:
        return self.value.tobytes(), self.dtype, self.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


Atom = Var | Const


def const(value: Any, dtype: Any = INT, shape: Shape = ()) -> Const:
    return Const(np.asarray(value).astype(dtype)[()], shape)


def is_const(atom: Atom, value: Any) -> bool:
    return isinstance(atom, Const) and bool(atom.value == value)


ZERO, TRUE, FALSE = const(0), const(True, BOOL), const(False, BOOL)


class Space(enum.Enum):
    BLOCK = "on-chip memory"
    SCALAR = "scalar memory"
    GLOBAL = "global memory"
    REGISTER = "registers"
    SEMAPHORE = "semaphores"


@dataclass(frozen=True, eq=False)
class Buffer:
    """What a ref points at: an operand's block, a scratch, or a local that an `alloc` introduces."""

    name: str
    shape: Shape
    dtype: np.dtype
    space: Space
    source: Source = NOWHERE
    allocation: Any = None
    """For a semaphore, its `pltpu.SemaphoreType`."""


class Span(NamedTuple):
    """The index along one dimension of a buffer.

    With a `size` it is a window. Without, `start` picks one position and drops the dimension, or, if it is an array,
    gathers.
    """

    start: Atom
    size: int | None
    stride: int = 1
    low: Atom | None = None
    high: Atom | None = None
    """The part of the dimension that enclosing `.at[]` views allow. The bounds pass removes both."""
    length: Atom | None = None
    """How many of the `size` positions a copy of traced size moves."""
    spills: bool = False
    """Set by the bounds pass on a window that may hang over either end. Any other index is then in bounds."""

    def atoms(self) -> Iterator[Atom]:
        return (atom for atom in (self.start, self.low, self.high, self.length) if atom is not None)

    def map(self, rename: Callable[[Atom], Atom]) -> Span:
        low, high, length = (atom and rename(atom) for atom in (self.low, self.high, self.length))
        return Span(rename(self.start), self.size, self.stride, low, high, length, self.spills)


class View(NamedTuple):
    """Part of a buffer. Its lanes have the shape that all its index arrays share, followed by its windows' sizes."""

    buffer: Buffer
    spans: tuple[Span, ...]

    @staticmethod
    def of(buffer: Buffer) -> View:
        return View(buffer, tuple(Span(ZERO, size) for size in buffer.shape))

    @property
    def gather_shape(self) -> Shape:
        return next((span.start.shape for span in self.spans if span.start.shape), ())

    @property
    def shape(self) -> Shape:
        return self.gather_shape + tuple(span.size for span in self.spans if span.size is not None)

    @property
    def lane_dims(self) -> tuple[int | None, ...]:
        """For each dimension of the buffer, the dimension of the lanes that its window becomes."""
        dims = iter(range(len(self.gather_shape), len(self.shape)))
        return tuple(None if span.size is None else next(dims) for span in self.spans)

    def spans_all(self, dim: int) -> bool:
        span = self.spans[dim]
        whole = span.size == self.buffer.shape[dim] and is_const(span.start, 0)
        return whole and span.length is None and (span.stride == 1 or span.size == 1)

    @property
    def is_whole(self) -> bool:
        return all(self.spans_all(dim) for dim in range(len(self.spans)))


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    inputs: tuple[Atom, ...] = ()
    outputs: tuple[Var, ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    views: tuple[View, ...] = ()
    regions: tuple[tuple[Op, ...], ...] = ()
    source: Source = NOWHERE

    @property
    def output(self) -> Var:
        return self.outputs[0]

    @property
    def view(self) -> View:
        return self.views[0]

    def uses(self) -> Iterator[Atom]:
        """The values that the op itself reads, leaving aside its regions."""
        yield from self.inputs
        for view in self.views:
            for span in view.spans:
                yield from span.atoms()


WRITES = frozenset({"store", "atomic"})
ACCESSES = WRITES | {"load"}


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Every op, those in regions included, in the order of the text."""
    for op in ops:
        yield op
        for region in op.regions:
            yield from walk(region)


def written(ops: Iterable[Op]) -> list[Buffer]:
    """The buffers that the ops change and that outlive them."""
    everything = list(walk(ops))
    local = {op.view.buffer for op in everything if op.name == "alloc"}
    return list(dict.fromkeys(op.view.buffer for op in everything if op.name in WRITES and op.view.buffer not in local))


@dataclass(frozen=True)
class Axis:
    name: str
    size: int | None
    """None if it is traced: argument `size_argument` then holds it."""
    id: Var
    parallel: bool
    size_argument: int | None = None
    last: Atom | None = None
    """The last id of a traced axis, computed in the body."""


@dataclass(frozen=True)
class BlockDim:
    """Where a block lies along one dimension of its array: at element `index * unit + offset`."""

    size: int
    index: Atom = ZERO
    unit: int = 1
    offset: int = 0
    squeezed: bool = False
    """The buffer lacks this dimension."""
    axis: str | None = None
    """The name that a typed kernel gives the dimension."""

    @property
    def aligned(self) -> bool:
        return self.offset == 0 and (self.unit == self.size or is_const(self.index, 0))


@dataclass(frozen=True)
class Operand:
    """An array, and the block of it that `buffer` shows to each program.

    Tables and `GLOBAL` operands are always whole. The indices are computed at the top level of the body, from program
    ids and tables alone.
    """

    buffer: Buffer
    shape: Shape
    block: tuple[BlockDim, ...]
    argument: int | None
    """The argument that it starts as. An output without one starts unwritten."""
    result: int | None = None
    """Its place among the results, for an output."""
    table: bool = False
    """In scalar memory before the grid starts, so that block indices may read it."""
    constant: bool = False
    """An array that the body captured, rather than the caller's data."""
    pipeline_mode: Any = None
    source: Source = NOWHERE
    """The line that places its blocks."""

    @staticmethod
    def whole(buffer: Buffer, argument: int | None, result: int | None = None, **options: Any) -> Operand:
        block = tuple(BlockDim(size, unit=size) for size in buffer.shape)
        return Operand(buffer, buffer.shape, block, argument, result, **options)

    @property
    def is_ragged(self) -> bool:
        """Whether a block may hang over the array."""
        return any(not b.aligned or (b.size and (n % b.size or not n)) for b, n in zip(self.block, self.shape))

    @property
    def kept_dims(self) -> list[int]:
        """The array's dimension behind each of the buffer's."""
        return [dim for dim, block in enumerate(self.block) if not block.squeezed]


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    axes: tuple[Axis, ...]
    """Outermost first. In a checked program the parallel ones lead."""
    operands: tuple[Operand, ...]
    scratch: tuple[Buffer, ...]
    """Unwritten when the id of a parallel axis changes, and kept across the sequential axes."""
    body: tuple[Op, ...]
    source: Source = NOWHERE
    constants: tuple[np.ndarray, ...] = ()
    """Captured arrays. They follow the caller's arguments."""
    typed: bool = True
    """Whether the padding rules for typed kernels apply, rather than those for existing Pallas code."""
    automatic: bool = False
    """Whether a target may tile the dimensions that are whole, since the kernel names no blocks."""
    masked: bool = False
    """Whether masks have been derived. Until then `x == x` is no constant, since it lacks the lanes that `x` does."""
    unchecked: frozenset[str] = frozenset()
    ledgers: tuple[Buffer, ...] = ()
    """Records that checks keep on the CPU runtime: zero at first, and alive across the whole grid."""
    epilogue: tuple[Op, ...] = ()
    """Checks of the ledgers, which the CPU runtime makes after the last program."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the emitted `pallas_call`: `compiler_params`, `cost_estimate`, `metadata`, `debug`."""
    tangents: Callable[[tuple[bool, ...]], Program | None] | None = None
    """Given which arguments vary, the program that takes their tangents too, and adds one for each float output."""

    @cached_property
    def outputs(self) -> list[Operand]:
        return sorted((operand for operand in self.operands if operand.result is not None), key=lambda o: o.result or 0)

    @cached_property
    def operand_of(self) -> dict[Buffer, Operand]:
        return {operand.buffer: operand for operand in self.operands}

    @cached_property
    def definitions(self) -> dict[Var, Op]:
        return {var: op for op in walk((*self.body, *self.epilogue)) for var in op.outputs}

    @cached_property
    def mutable(self) -> frozenset[Buffer]:
        """The buffers whose contents can change while a program runs."""
        return frozenset(op.view.buffer for op in walk(self.body) if op.name in WRITES or op.name == "alloc")

    @property
    def size(self) -> int:
        """The number of programs, counting one for a traced axis."""
        return math.prod(1 if axis.size is None else axis.size for axis in self.axes)

    def with_parallel(self, count: int) -> Program:
        """The same program with just the first `count` axes parallel."""
        return replace(self, axes=tuple(replace(axis, parallel=i < count) for i, axis in enumerate(self.axes)))
