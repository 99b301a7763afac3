"""Decides where each array lives.

By default it lives nowhere: each statement that needs it (a store, an atomic, a reduction) computes the lanes that it
needs, when it needs them. A value is put in shared memory if it would otherwise be read after its buffer has changed,
or computed too often. Results of the tensor cores, and the buffers that accumulate them, stay in registers if they fit.
"""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from safepallas.backends.gpu.layouts import core, matrix_registers
from safepallas.ir.dims import ELEMENTWISE, MOVES
from safepallas.ir.program import WRITES, Atom, Buffer, Op, Program, Space, Var, walk

LAZY = ELEMENTWISE | MOVES | {"iota", "load", "take", "matmul"}
MOST_IN_ONE, MOST_IN_ALL = 128, 160
"""Registers that a thread gives to one matrix, and to all. It has 255, and needs the rest for addresses and masks."""
_MOST_PATHS = 4
"""A value that one statement would compute at more positions than this is computed once, into shared memory."""
_CACHED_BYTES = range(4 * 1024, 100 * 1024)
"""Less stays in the L1 cache anyway, and more leaves no room for a second program on the SM."""


class Home(enum.Enum):
    SHARED = enum.auto()
    REGISTERS = enum.auto()


class Use(NamedTuple):
    statement: Op
    path: tuple[tuple[Op, int], ...] = ()
    """The ops that move lanes between the statement and the value, and which input each is entered by."""

    @property
    def in_step(self) -> bool:
        """Whether the lanes are wanted in the matrix layout, as they are: by the statement, or as a left operand."""
        op, side = self.path[-1] if self.path else (None, 0)
        return not op or (op.name == "matmul" and side == 0 and len(op.output.shape) == 2)


def keeps_lanes(op: Op, side: int = 0) -> bool:
    """Whether each lane of the output reads the same lane of this input, leaving aside dimensions of size 1."""
    if op.name in ("reshape", "broadcast", "transpose"):
        order = [dim for dim in op.params.get("permutation", ()) if op.inputs[0].shape[dim] > 1]
        return core(op.inputs[0].shape) == core(op.output.shape) and order == sorted(order)
    return op.name in ELEMENTWISE or op.name in WRITES or op.name == "reduce" or (op.name == "matmul" and side == 2)


def origin(program: Program, x: Atom, through: Callable[[Op], bool] = lambda op: False) -> tuple[Op | None, bool]:
    """The load that a matrix comes straight from, if any, and whether it is transposed on the way.

    `through` picks further ops to look past, to their first input or to what a select keeps.
    """
    transposed = False
    while isinstance(x, Var) and (op := program.definitions.get(x)):
        if op.name == "load":
            return op, transposed
        if op.name == "transpose" and len(core(x.shape)) == 2 and not keeps_lanes(op):
            transposed = not transposed
        elif not ((op.name in MOVES and keeps_lanes(op)) or through(op)):
            break
        x = op.inputs[op.name == "select"]
    return None, transposed


def swizzle_for(matmul: Op) -> int:
    """The bytes in a row of a strip: the most that divide the contraction, or else enough to hold it."""
    size = matmul.inputs[0].shape[-1] * matmul.inputs[0].dtype.itemsize
    return next((s for s in (128, 64, 32) if size % s == 0), next((s for s in (32, 64) if size < s), 128))


def registers_for(shape: Sequence[int]) -> int:
    sizes = core(shape)
    return math.prod(matrix_registers(*sizes)) if len(sizes) == 2 else MOST_IN_ALL + 1


def _grouped(ops: Sequence[Op]) -> Iterator[Op]:
    """Delays stores so that those of one shape form a `stores` op, which reads all that it needs before it writes."""
    waiting: list[Op] = []

    def flush() -> Iterator[Op]:
        if waiting:
            yield Op("stores", regions=(tuple(waiting),), source=waiting[0].source)
        waiting.clear()

    for op in ops:
        joins = op.name in WRITES and op.view.shape and (not waiting or op.view.shape == waiting[0].view.shape)
        touches = any(view.buffer is store.view.buffer for view in op.views for store in waiting)
        if touches or not (joins or op.name in LAZY or op.name in ("reduce", "alloc")):
            yield from flush()
        if op.name in WRITES:
            waiting.append(op)
            if not op.view.shape:
                yield from flush()
        else:
            yield replace(op, regions=tuple(tuple(_grouped(region)) for region in op.regions)) if op.regions else op
    yield from flush()


class Placement:
    def __init__(self, program: Program, cache: bool) -> None:
        self.program = program = replace(program, body=tuple(_grouped(program.body)))
        self.homes: dict[Var, Home] = {}
        self.uses: dict[Var, set[Use]] = defaultdict(set)
        self._cache, self._ops = cache, list(walk(program.body))
        self.place = {op: number for number, op in enumerate(self._ops)}
        self._parent = {child: op for op in self._ops for region in op.regions for child in region}
        self._writes: dict[Buffer, list[Op]] = defaultdict(list)
        for op in (op for op in self._ops if op.name in WRITES):
            self._writes[op.view.buffer].append(op)
        self.accumulators = self._accumulators()
        """The buffers on chip that products are stored in."""
        self.resident = self._resident()
        """Those that are held in registers, in the matrix layout."""
        self.scalars = {op.view.buffer for op in self._ops if op.name == "alloc" and not op.view.buffer.shape}
        self.scalars -= {op.view.buffer for op in self._ops if op.name == "atomic"}
        """The buffers of which every thread holds a copy."""
        self._live: list[tuple[int, int, int]] = [(0, len(self._ops), registers_for(b.shape)) for b in self.resident]
        for op in reversed(self._ops):
            self._visit(op)

    def room(self, op: Op) -> int:
        """The registers that are not holding a matrix when the op runs."""
        return MOST_IN_ALL - sum(count for start, end, count in self._live if start < self.place[op] <= end)

    def _accumulators(self) -> list[Buffer]:
        products: set[Atom] = set()
        for op in self._ops:
            if op.name == "matmul" or (op.name in LAZY and keeps_lanes(op) and not products.isdisjoint(op.inputs)):
                products.update(op.outputs)
        stored = (buffer for buffer, writes in self._writes.items() if any(op.inputs[1] in products for op in writes))
        return [buffer for buffer in stored if buffer.space is not Space.GLOBAL]

    def _resident(self) -> list[Buffer]:
        found: list[Buffer] = []
        for buffer in self.accumulators:
            accesses = [op for op in self._ops if op.views and op.view.buffer is buffer]
            whole = all(op.view.is_whole and op.name != "atomic" for op in accesses)
            fits = sum(registers_for(other.shape) for other in (*found, buffer)) <= MOST_IN_ONE
            if whole and fits and buffer.dtype.itemsize <= 4:
                found.append(buffer)
        return found

    def _visit(self, op: Op) -> None:
        uses = {Use(self._parent[op] if op.name in WRITES else op)}
        if op.name in LAZY and op.output.shape:
            wanted = self.uses[op.output] = set().union(*(self.uses[var] for var in op.outputs))
            if home := self._home(op, wanted):
                self.homes.update(dict.fromkeys(op.outputs, home))
            else:
                uses = wanted
        for side, x in enumerate(op.uses()):
            if isinstance(x, Var) and x.shape:
                kept = side < len(op.inputs) and keeps_lanes(op, side)
                self.uses[x] |= uses if kept else {Use(use.statement, (*use.path, (op, side))) for use in uses}

    def _home(self, op: Op, uses: set[Use]) -> Home | None:
        in_step = all(use.in_step for use in uses)
        if op.name == "matmul":
            (statement, path), *others = uses
            if not (others or path) and self._parent.get(statement) is self._parent.get(op):
                return None  # the statement multiplies one tile at a time
            start, end, count = (
                self.place[op],
                max(self._end(use.statement, op) for use in uses),
                registers_for(op.output.shape),
            )
            if in_step and count <= min(MOST_IN_ONE, *(self.room(other) for other in self._ops[start : end + 1])):
                self._live.append((start, end, count))
                return Home.REGISTERS
            return Home.SHARED
        if op.name == "load":
            if op.view.buffer in self.resident:
                return Home.REGISTERS if in_step else Home.SHARED
            return Home.SHARED if any(self._stale(op, use) for use in uses) or self._worth_caching(op, uses) else None
        return Home.SHARED if self.paths(op.output) > _MOST_PATHS and op.name not in ("iota", "broadcast") else None

    def paths(self, var: Var) -> int:
        """At how many positions, at most, a statement wants the value for each of its own lanes."""
        return max(Counter(use.statement for use in self.uses[var]).values(), default=1)

    def _end(self, statement: Op, maker: Op) -> int:
        """The last op before the statement has run for the last time on what `maker` made."""
        end, outer = self.place[statement], self._parent.get(statement)
        while outer and self.place[outer] > self.place[maker]:
            if outer.name in ("loop", "while"):
                end = self.place[outer] + sum(1 for _ in walk([outer])) - 1
            outer = self._parent.get(outer)
        return end

    def _stale(self, load: Op, use: Use) -> bool:
        """Whether the buffer may have changed by the time that a thread reads it for this use."""
        end = self._end(use.statement, load)
        for write in self._writes[load.view.buffer]:
            if self.place[load] < self.place[write] <= end:
                return True
            own_lane = not use.path and write.name == "store" and write.view == load.view and not load.view.gather_shape
            if self._parent[write] is use.statement and not own_lane:
                return True
        return False

    def _worth_caching(self, load: Op, uses: set[Use]) -> bool:
        out = load.output
        if (
            not self._cache
            or load.view.buffer.space is not Space.GLOBAL
            or math.prod(out.shape) * out.dtype.itemsize not in _CACHED_BYTES
        ):
            return False
        if any(op.name in ("matmul", "take", "slice") for use in uses for op, _ in use.path):
            return False
        return len({use.statement for use in uses}) > 1 or self.read_across(out)

    def read_across(self, var: Var) -> bool:
        """Whether neighbouring threads may want lanes of different rows."""
        transposes = (op for use in self.uses[var] for op, _ in use.path if op.name == "transpose")
        return any(op.params["permutation"][-1] != len(op.output.shape) - 1 for op in transposes)
