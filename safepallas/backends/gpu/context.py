"""What the parts of the lowering share: the builder, and where everything that has been computed is."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from safepallas.analysis.scalars import Scalars
from safepallas.backends.gpu.machine import VECTOR_BYTES, stored_as
from safepallas.backends.gpu.placement import Placement, keeps_lanes
from safepallas.backends.gpu.storage import Storage, in_place
from safepallas.ir.builder import Builder
from safepallas.ir.program import Atom, Buffer, Op, Shape, Space, Var, View


class Survey(NamedTuple):
    """What computing some values will take."""

    ops: list[Op]
    """Those that are computed on the spot, but not those behind the operands of a product."""
    stored: list[Var]
    resident: bool
    """Whether any value comes from registers, which hold it in the matrix layout."""
    reads: int
    """How many elements are read from memory for each lane."""

    @property
    def products(self) -> list[Op]:
        return [op for op in self.ops if op.name == "matmul"]

    @property
    def loads(self) -> list[View]:
        return [op.view for op in self.ops if op.name == "load"]

    @property
    def budget(self) -> int:
        """How many lanes a thread takes at once: enough to keep memory busy, and few enough not to spill."""
        weight = max(self.reads, len(self.ops) // 8)
        return 32 if weight <= 2 else 16 if weight <= 5 else 8


class Context:
    def __init__(self, placement: Placement) -> None:
        self.placement, self.program = placement, placement.program
        self.b, self.facts = Builder(self.program.source), Scalars(self.program.definitions, self.program.axes)
        self.scalars: dict[Var, Atom] = {axis.id: axis.id for axis in self.program.axes}
        self.registers: dict[Var, Atom] = {}
        self.stored: dict[Var, Storage] = {}
        self.storage: dict[Buffer, Storage] = {o.buffer: in_place(o.buffer) for o in self.program.operands}
        self.held: dict[Buffer, View] = {}
        """The buffers that are in registers."""
        self._constant = {self.storage[o.buffer].memory for o in self.program.operands if o.result is None}
        self._accesses: set[tuple[Buffer, bool]] = set()

    def phase(self) -> None:
        """Starts a run of accesses in which no thread touches what another one writes."""
        self._accesses = set()
        self.b.effect("phase", accesses=self._accesses)

    def touch(self, storage: Storage, writes: bool) -> bool:
        """Notes an access in this phase. Returns whether the memory never changes."""
        self._accesses.add((storage.memory, writes))
        return storage.memory in self._constant

    def reserve(self, storage: Storage) -> Any:
        """Starts the life of some shared memory."""
        self.b.effect("reserve", (), [View(storage.memory, ())])
        return storage

    def hold(self, shape: Shape, dtype: Any) -> View:
        return self.b.alloc(Buffer("registers", shape, dtype, Space.REGISTER))

    def survey(self, values: Iterable[Atom], first: Op | None = None) -> Survey:
        """`first` is an op to count even though its output has a home."""
        ops, stored, resident = [first] if first else [], [], False
        todo, seen = [*values, *(_needs(first) if first else ())], set()
        while todo:
            x = todo.pop()
            if isinstance(x, Var) and x.shape and x not in seen:
                seen.add(x)
                resident |= x in self.registers
                if x in self.stored:
                    stored.append(x)
                elif x not in self.registers:
                    ops.append(self.program.definitions[x])
                    todo += _needs(ops[-1])
        ops = list(dict.fromkeys(ops))
        read = [*stored, *(op.output for op in ops if op.name == "load")]
        return Survey(ops, stored, resident, sum(map(self.placement.paths, read)))

    def vector(self, shape: Shape, survey: Survey, written: Iterable[View] = ()) -> int:
        """How many neighbouring lanes a thread should take.

        Where global memory cannot move that many at once, it is better that neighbouring threads take them.
        """
        large = lambda x: 4 * math.prod(x.shape) >= math.prod(shape)
        views = [view for view in (*survey.loads, *written) if large(view)]
        dtypes = [view.buffer.dtype for view in views] + [var.dtype for var in survey.stored if large(var)]
        width = VECTOR_BYTES // max((stored_as(dtype).itemsize for dtype in dtypes), default=4)
        for view in (view for view in views if view.buffer.space is Space.GLOBAL):
            long = [(span, size) for span, size in zip(view.spans, view.buffer.shape) if size > 1]
            for span, size in long[-1:]:
                runs = span.size is not None and span.stride == 1
                width = math.gcd(width, size, span.size or 1, self.facts.divisor(span.start)) if runs else 1
        return width


def _needs(op: Op) -> list[Atom]:
    return [x for side, x in enumerate(op.uses()) if op.name != "matmul" or keeps_lanes(op, side)]
