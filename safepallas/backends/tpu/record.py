"""Turns `check` ops into stores to the fault record, an output in scalar memory."""

import math
from dataclasses import replace

from safepallas.backends import NO_FAULT, record_length
from safepallas.backends.supplied.indexing import at
from safepallas.backends.tpu.rewriting import Pass
from safepallas.ir.blocks import at_end, sequential
from safepallas.ir.program import INT, ZERO, Atom, BlockDim, Buffer, Op, Operand, Program, Space, View, const

_MOST_RECORDS = 1024


class _Record(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.record = Buffer("the fault record", (record_length(program),), INT, Space.SCALAR, program.source)

    def on_check(self, op: Op, failed: Atom, *numbers: Atom) -> None:
        def write() -> None:
            for position, number in enumerate(numbers):
                self.b.store(at(self.record, [const(position)]), number)

        self.b.when(failed, lambda: self.b.when(self.b.less(numbers[0], self.b.load(at(self.record, [ZERO]))), write))

    def rewrite(self) -> Program:
        b, program, row, rows = self.b, self.program, ZERO, 1
        for axis in program.axes:
            if axis.parallel and axis.size is not None:
                row, rows = b.add(b.mul(row, axis.size), axis.id), rows * axis.size  # type: ignore[assignment]
        b.when(at_end(b, sequential(program), -1), lambda: b.store(View.of(self.record), NO_FAULT))
        self.run(program.body)
        (length,) = self.record.shape
        block = BlockDim(1, row, squeezed=True), BlockDim(length, unit=length)
        record = Operand(self.record, (rows, length), block, None, len(program.outputs), source=program.source)
        return self.result(operands=(*program.operands, record))


def keep_record(program: Program) -> Program:
    """Adds a last output with a record for each point of the parallel axes, since cores share no scalar memory.

    The innermost parallel axes become sequential if there would be too many. Two cores still have the outer ones.
    """
    if not record_length(program):
        return program
    sizes = [_MOST_RECORDS + 1 if axis.size is None else axis.size for axis in program.axes if axis.parallel]
    count = sum(math.prod(sizes[: number + 1]) <= _MOST_RECORDS for number in range(len(sizes)))
    return _Record(replace(program.with_parallel(count), epilogue=())).rewrite()
