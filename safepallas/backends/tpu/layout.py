"""Reshapes arrays so that their blocks obey Mosaic's rule for the last two dimensions."""

from dataclasses import replace

from safepallas.backends.supplied.moves import round_up
from safepallas.backends.tpu.chips import LANES, Chip, packing
from safepallas.backends.tpu.rewriting import Pass, is_whole
from safepallas.ir.blocks import place_blocks
from safepallas.ir.builder import Builder
from safepallas.ir.program import ZERO, BlockDim, Buffer, Operand, Program, Space

ROWS = 8
_UNIT = BlockDim(1, squeezed=True)
_FEW_ROWS = (1, 2, 4)


def illegal_dims(operand: Operand, chip: Chip) -> dict[int, int]:
    """The dimensions along which Mosaic would refuse the block, each with what its size should be a multiple of."""
    rank, sizes = len(operand.shape), [dim.size for dim in operand.block]
    if rank == 1:
        doubled = sizes[0] >= LANES * packing(operand.buffer.dtype) and sizes[0].bit_count() == 1
        if doubled or sizes[0] % chip.tiles(1, operand.buffer.dtype)[0] == 0 or sizes[0] == operand.shape[0]:
            return {}
        return {0: ROWS}
    rules = {rank - 2: ROWS, rank - 1: LANES}
    return {dim: step for dim, step in rules.items() if sizes[dim] != operand.shape[dim] and sizes[dim] % step}


def _with_unit(operand: Operand, dim: int) -> Operand:
    shape, block = operand.shape, operand.block
    return replace(operand, shape=(*shape[:dim], 1, *shape[dim:]), block=(*block[:dim], _UNIT, *block[dim:]))


def _merged(b: Builder, operand: Operand) -> Operand:
    """Folds a squeezed second-last dimension into the last: one head of `(S, H, D)` is a block of `(S, H * D)`."""
    (*shape, count, width), (*block, row, columns) = operand.shape, operand.block
    index = b.add(b.mul(row.index, width // columns.size), columns.index)
    return replace(
        operand, shape=(*shape, count * width), block=(*block, replace(columns, index=index, unit=columns.size))
    )


def _reshaped(b: Builder, operand: Operand, chip: Chip) -> Operand:
    rank, illegal = len(operand.shape), illegal_dims(operand, chip)
    if not illegal:
        return operand
    if operand.block[-1].size == 1 and rank - 1 in illegal:  # a single element, so its dimensions can all lead
        return _with_unit(_with_unit(operand, rank), rank)
    if rank == 1:
        size = operand.block[0].size
        if size % LANES == 0:
            return _with_unit(operand, 0)
        return _reshaped(b, _with_unit(operand, 1), chip) if size % ROWS == 0 or size in _FEW_ROWS else operand
    rows, columns = operand.block[-2:]
    if operand.kept_dims == [rank - 1] and rank - 1 in illegal:  # a 1-D block, as `vmap` makes: stand it on end
        return (
            _reshaped(b, _with_unit(operand, rank), chip)
            if columns.size % ROWS == 0 or columns.size in _FEW_ROWS
            else operand
        )
    if rank > 2 and rows.squeezed and columns.size % LANES == operand.shape[-1] % columns.size == 0:
        merged = _merged(b, operand)
        if merged.block[-2].size > 1 and not illegal_dims(merged, chip):
            return merged
    return _with_unit(operand, rank - 1) if rank - 2 in illegal and rows.size in _FEW_ROWS else operand


def _grown(operand: Operand, chip: Chip) -> Operand:
    """Rounds up each illegal size that is already more than the array's. The lanes that it adds are never used."""
    block = list(operand.block)
    for dim, step in illegal_dims(operand, chip).items():
        if block[dim].size > operand.shape[dim]:
            size = round_up(block[dim].size, step)
            block[dim] = replace(block[dim], size=size, unit=size)
    if tuple(block) == operand.block:
        return operand
    buffer = replace(operand.buffer, shape=tuple(dim.size for dim in block if not dim.squeezed))
    return replace(operand, block=tuple(block), buffer=buffer)


def reshape_arrays(program: Program, chip: Chip) -> Program:
    rewriter = Pass(program)
    placed, rest = place_blocks(rewriter)
    operands = []
    for operand in placed.operands:
        block = (replace(dim, index=ZERO) if dim.size >= n else dim for dim, n in zip(operand.block, operand.shape))
        operand = replace(operand, block=tuple(block))
        legal = operand if is_whole(operand) else _reshaped(rewriter.b, operand, chip)
        if illegal_dims(legal, chip) and not is_whole(operand):
            legal = _reshaped(rewriter.b, _grown(operand, chip), chip)
            rewriter.renamed[operand.buffer] = legal.buffer
        operands.append(legal)
    rewriter.run(rest)
    return rewriter.result(operands=operands)


def tiles_of(program: Program, buffer: Buffer, chip: Chip) -> tuple[int, ...]:
    """What a traced start along each dimension of the buffer must be a multiple of."""
    if buffer.space is Space.SCALAR:
        return (1,) * len(buffer.shape)
    if (operand := program.operand_of.get(buffer)) is None:
        return chip.tiles(len(buffer.shape), buffer.dtype)
    tiles = chip.tiles(len(operand.shape), buffer.dtype)
    return tuple(tiles[dim] for dim in operand.kept_dims)
