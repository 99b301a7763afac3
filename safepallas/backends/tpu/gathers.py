"""Removes int-array indices, but for the one gather that a TPU has: within a vector register."""

from collections.abc import Sequence

from safepallas.backends.supplied.indexing import ScalarIndexing
from safepallas.backends.tpu.chips import LANES, Chip
from safepallas.ir.program import Atom, Program


class _Gathers(ScalarIndexing):
    def __init__(self, program: Program, chip: Chip) -> None:
        super().__init__(program)
        self.chip = chip

    def sweep(self, x: Atom, dim: int, index: Atom, dims: Sequence[int]) -> Atom:
        in_place = len(x.shape) == 2 and index.shape == x.shape and list(dims) == [1 - dim]
        if in_place and self.chip.info.generation >= 5 and x.shape[dim] == (8, LANES)[dim]:
            return self.b.emit("take_along", [x, index], x.shape, x.dtype, axis=dim)
        return super().sweep(x, dim, index, dims)


def index_by_scalars(program: Program, chip: Chip) -> Program:
    return _Gathers(program, chip).rewrite()
