"""Automatic blocks: tiles a program that was traced on whole axes, wherever its body is pointwise.

The body is traced once, and the Program is then resized. So `ref.shape`, `sp.index` and every literal keep the meaning
that they have on whole arrays, whichever blocks a target gets.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from safepallas.analysis.scalars import Scalars
from safepallas.analysis.threads import Thread, spread
from safepallas.errors import SafetyError
from safepallas.ir.program import INT, Atom, Axis, Buffer, Op, Operand, Program, Space, Var, View, is_const, walk
from safepallas.plan import plan
from safepallas.resizing import Resize
lazy from safepallas.backends import gpu, tpu

_TPU_GOAL, _GPU_GOAL = 8 * 2**20, 96 * 2**10
"""The bytes to aim for: half of the VMEM that needs no asking, and few enough for two programs to share an SM."""
_LIVE_VALUES = 2
"""How many values as large as the largest are taken to be alive at once."""
_ORDERED = frozenset({"print", "effect", "prng_seed", "prng_bits", "signal", "wait"})
"""Ops that would show how many programs there are."""


def _whole_dims(operand: Operand) -> dict[int, str | None]:
    """The buffer's dimensions that span the array and may be tiled, each with its axis."""
    blocks = ((operand.block[kept], operand.shape[kept]) for kept in operand.kept_dims)
    return {
        dim: block.axis
        for dim, (block, size) in enumerate(blocks)
        if operand.buffer.space is Space.BLOCK and block.size == size and is_const(block.index, 0) and not block.offset
    }


def _thread(program: Program, dim: int) -> Thread | None:
    """The thread of a dimension of the first output, if each lane along it can be computed alone."""
    first = program.outputs[0]
    if dim not in _whole_dims(first):
        return None
    name, size = _whole_dims(first)[dim] or str(dim), first.buffer.shape[dim]
    thread = Thread(Axis(name, 1, Var((), INT), True), size, size, Scalars(program.definitions, program.axes))
    for output in program.outputs:
        named = [d for d, axis in _whole_dims(output).items() if axis == name and output.buffer.shape[d] == size]
        own = [dim] if output is first else named
        if output.buffer not in thread.dims and not (own and spread(program, thread, [(output.buffer, own[0])])):
            return None
    reached = (o for o in program.operands if o.buffer in thread.dims)
    spans = (v.spans[thread.dims[v.buffer]] for op in walk(program.body) for v in op.views if v.buffer in thread.dims)
    if thread.combining or any(thread.dims[o.buffer] not in _whole_dims(o) for o in reached):
        return None
    unclipped = all((s.low is None or is_const(s.low, 0)) and (s.high is None or is_const(s.high, size)) for s in spans)
    return thread if unclipped else None


class _Narrow(Resize):
    def __init__(self, program: Program, thread: Thread, block: int) -> None:
        self.axis = replace(thread.axis, size=-(-thread.size // block))
        outer = [axis for axis in program.axes if axis.parallel]
        super().__init__(program, thread, block, self.axis.id, [*outer, self.axis, *program.axes[len(outer) :]])

    def _positions(self, like: Atom, dim: int) -> Atom:
        return self.b.add(self.b.iota(like.shape, dim), self.b.mul(self.axis.id, self.block))

    def _real_only(self, index: Atom, was: Atom) -> Atom:
        """The overhang of an index may hold positions or fills, which the whole axis never had."""
        if was not in self.thread.dims or self.thread.size % self.block == 0:
            return index
        inside = self.b.less(self._positions(index, self.thread.dims[was]), self.thread.size)
        return self.b.apply("absent_unless", index, inside)

    def view(self, view: View) -> View:
        resized, dim = super().view(view), self.thread.dims.get(view.buffer)
        spans = (
            span._replace(low=None, high=None)
            if d == dim
            else span._replace(start=self._real_only(span.start, old.start))
            for d, (span, old) in enumerate(zip(resized.spans, view.spans))
        )
        return View(resized.buffer, tuple(spans))

    def on_iota(self, op: Op) -> Atom:
        [lanes] = self.resized(op, ())
        if self.thread.dims.get(op.output) != op.params["axis"]:
            return lanes
        return self.b.convert(self._positions(lanes, op.params["axis"]), lanes.dtype)


def _narrowed(program: Program, blocks: Mapping[int, int]) -> Program:
    for dim, block in blocks.items():
        if (thread := _thread(program, dim)) and block < thread.size:
            program = _Narrow(program, thread, block).rewrite()
    return program


def _least_block(program: Program, thread: Thread, on_tpu: bool) -> int:
    """The smallest block that keeps registers and matrix units full. Every larger power of two is legal too."""
    least = 1
    for thing, dim in thread.dims.items():
        if isinstance(thing, Buffer) and thing.space is Space.BLOCK:
            after = len(thing.shape) - 1 - dim
            rows = 8 * max(1, 4 // thing.dtype.itemsize)
            least = max(least, ({0: 128, 1: rows} if on_tpu else {0: 64}).get(after, 1))
    multiplied = any(op.name == "dot" and op.output in thread.dims for op in walk(program.body))
    return max(least, 64) if multiplied and not on_tpu else least


def _estimate(program: Program, threads: Mapping[int, Thread], blocks: Mapping[int, int]) -> int:
    """Roughly the bytes that a program takes with these blocks, values included, which no budget counts."""

    def size(thing: Var | Buffer) -> int:
        cut = {thread.dims[thing]: blocks[key] for key, thread in threads.items() if thing in thread.dims}
        return math.prod(cut.get(dim, n) for dim, n in enumerate(thing.shape)) * thing.dtype.itemsize

    operands = sum(size(o.buffer) for o in program.operands if o.buffer.space is Space.BLOCK)
    values = max(map(size, program.definitions), default=0)
    return 2 * operands + sum(map(size, program.scratch)) + _LIVE_VALUES * values


def _candidates(program: Program, on_tpu: bool) -> Iterator[dict[int, int]]:
    """Ever smaller blocks, from the first that meets the goal or gains little by shrinking. Keyed by dimension."""
    threads = {dim: t for dim in range(len(program.outputs[0].buffer.shape)) if (t := _thread(program, dim))}
    least = {dim: _least_block(program, thread, on_tpu) for dim, thread in threads.items()}
    blocks = {dim: thread.size for dim, thread in threads.items()}
    while halved := [blocks | {dim: 1 << (n - 1).bit_length() - 1} for dim, n in blocks.items() if n > least[dim]]:
        smaller = min(halved, key=lambda trial: _estimate(program, threads, trial))
        now = _estimate(program, threads, blocks)
        fewest = _estimate(program, threads, {dim: min(n, least[dim]) for dim, n in blocks.items()})
        if now <= max(_TPU_GOAL if on_tpu else _GPU_GOAL, fewest * 9 // 8):
            yield blocks
        blocks = smaller
    yield blocks


def _fits(program: Program, chip: str | None) -> bool:
    checked = plan(program, on_device=True).program
    if chip:
        vmem = tpu.budget(checked, chip).vmem
        return vmem.bytes <= vmem.capacity
    shared = gpu.budget(checked)
    return shared.total <= shared.limit and not shared.workspace


@lru_cache(maxsize=256)
def choose_blocks(program: Program, chip: str | None) -> Program:
    """The program tiled for a TPU `chip`, or for the GPU. If no blocks fit, the smallest, for the back end to judge."""
    if any(op.name in _ORDERED for op in walk(program.body)):
        return program
    chosen = program
    for blocks in _candidates(program, on_tpu=chip is not None):
        try:
            plan(narrowed := _narrowed(program, blocks), on_device=True)
        except SafetyError:  # the whole program has passed its checks, so it is the new edges that are refused
            continue
        if _fits(chosen := narrowed, chip):
            break
    return chosen
