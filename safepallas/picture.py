"""Draws a program's arrays under their blocks, as SVG."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safepallas.ir.program import BlockDim, Operand, Program, Space

_COLOURS = {"input": "#3b78c4", "output": "#2e9460", "in and out": "#8a5cc2"}
_PADDING = "#d9633b"
_LONGEST, _SHORTEST, _WIDTH, _MARGIN = 240, 22, 920, 20
_LINE, _LETTER = 17, 7.3
"""The pixels that a line and a letter of the 12-pixel monospace font take."""
_FINEST = 3
"""Block boundaries that would be closer than this many pixels are left out."""


def role(operand: Operand) -> str:
    starts_filled = operand.argument is not None and not operand.constant
    return "input" if operand.result is None else "in and out" if starts_filled else "output"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    printable = re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)  # XML has no escape for these
    return f'<text x="{x:.1f}" y="{y:.1f}" xml:space="preserve" {style}>{html.escape(printable)}</text>'


def _box(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}/>'


def _covered(block: BlockDim, size: int) -> int:
    """The array's size with its overhang."""
    return max(size + -size % block.size if block.aligned and block.size else size, block.size, 1)


class _Side(NamedTuple):
    """One dimension of a drawn array, in pixels."""

    whole: float
    real: float
    block: float
    cuts: list[float]
    label: str


def _side(block: BlockDim, size: int, longest: int) -> _Side:
    covered = _covered(block, size)
    whole = max(_SHORTEST, _LONGEST * math.sqrt(covered / longest))  # equal axes look equal, and short ones show
    scale, step = whole / covered, block.size if block.aligned else block.unit
    real = size * scale if size >= covered else min(max(size * scale, min(size, _FINEST)), whole - _FINEST)
    cuts = [start * scale for start in range(step, covered, step)] if step * scale >= _FINEST else []
    label = f"{block.axis} = {size}" if block.axis and not block.axis.isdigit() else str(size)
    return _Side(whole, real, max(block.size * scale, 1), cuts, label)


def _captions(operand: Operand) -> list[str]:
    buffer = operand.buffer
    lines = [f"{buffer.name} ({role(operand)})", f"{buffer.dtype}{list(operand.shape)}"]
    lines.append(f"block {list(buffer.shape)}" if buffer.space is Space.BLOCK else f"in {buffer.space.value}")
    for dim, (block, size) in enumerate(zip(operand.block, operand.shape)):
        name = block.axis or f"dimension {dim}"
        if not block.aligned:
            lines.append(f"{name}: windows of {block.size}")
        elif block.size and size % block.size:
            lines.append(f"{name}: edge has {size % block.size} of {block.size}")
    return lines


def _panel(operand: Operand, longest: int) -> tuple[list[str], float, float]:
    """The last two dimensions of an array, and the width and height that they take with their captions."""
    sides = [_side(block, size, longest) for block, size in zip(operand.block[-2:], operand.shape[-2:])]
    rows, columns = [_Side(_SHORTEST, _SHORTEST, _SHORTEST, [], "")] * (2 - len(sides)) + sides
    colour, captions, left, top = _COLOURS[role(operand)], _captions(operand), 18, 2 * _LINE + 6
    cuts = [f"M{left} {top + y:.1f}h{columns.whole:.1f}" for y in rows.cuts]
    cuts += [f"M{left + x:.1f} {top}v{rows.whole:.1f}" for x in columns.cuts]
    first = min(columns.block, columns.real), min(rows.block, rows.real)
    parts = [
        _text(0, 12, captions[0], f'font-weight="bold" fill="{colour}"'),
        _text(left, top - 5, columns.label),
        _text(-top, 12, rows.label, 'transform="rotate(-90)" text-anchor="end"'),
        _box(left, top, columns.whole, rows.whole, 'fill="url(#absent)"'),
        _box(left, top, columns.real, rows.real, 'fill="white"'),
        _box(left, top, columns.real, rows.real, f'fill="{colour}" fill-opacity="0.18"'),
        _box(left, top, *first, f'fill="{colour}" fill-opacity="0.55"'),
        f'<path d="{"".join(cuts) or "M0 0"}" stroke="#555" stroke-width="0.6"/>',
        _box(left, top, columns.whole, rows.whole, 'fill="none" stroke="#555"'),
    ]
    bottom = top + max(rows.whole, _LETTER * len(rows.label))
    parts += [_text(left, bottom + _LINE * number, line) for number, line in enumerate(captions[1:], 1)]
    width = left + max(columns.whole, *(_LETTER * len(line) for line in (*captions, columns.label)))
    return parts, width, bottom + _LINE * len(captions)


def _legend(y: float) -> Iterator[str]:
    x = float(_MARGIN)
    for label, style in (
        ("real lanes", 'fill="#555" fill-opacity="0.18"'),
        ("one block", 'fill="#555" fill-opacity="0.63"'),
        ("absent lanes", 'fill="url(#absent)"'),
    ):
        yield _box(x, y - 11, 14, 14, f'{style} stroke="#555"') + _text(x + 20, y, label)
        x += 44 + _LETTER * len(label)


def draw(program: Program, title: str, lines: Sequence[str]) -> str:
    """A white page with the title, a panel for each array, and the lines."""
    operands = list({(o.buffer.name, o.argument, o.result): o for o in program.operands}.values())
    longest = max((_covered(b, n) for o in operands for b, n in zip(o.block[-2:], o.shape[-2:])), default=1)
    parts = [_text(_MARGIN, 28, title, 'font-weight="bold"'), *_legend(52)]
    x, y, tallest = float(_MARGIN), 72.0, 0.0
    right = _MARGIN + max(420, *(_LETTER * len(line) for line in (title, *lines)))
    for operand in operands:
        panel, width, height = _panel(operand, longest)
        if x > _MARGIN and x + width > _WIDTH:
            x, y, tallest = _MARGIN, y + tallest, 0
        parts.append(f'<g transform="translate({x:.1f} {y:.1f})">{"".join(panel)}</g>')
        x, right, tallest = x + width + 2 * _MARGIN, max(right, x + width), max(tallest, height)
    y += tallest + _LINE
    for number, line in enumerate(lines):
        parts.append(_text(_MARGIN, y + _LINE * number, line, 'font-weight="bold"' * (not line.startswith(" "))))
    width, height = math.ceil(right + _MARGIN), math.ceil(y + _LINE * len(lines))
    hatch = f'<path d="M0 6L6 0" stroke="{_PADDING}"/>'
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"',
            ' font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12" fill="#222">',
            f'<pattern id="absent" width="6" height="6" patternUnits="userSpaceOnUse">{hatch}</pattern>',
            _box(0, 0, width, height, 'fill="white"'),
            *parts,
            "</svg>\n",
        )
    )
