"""Derives the masks: rewrites a Program so that no result depends on a lane that is absent.

`docs/padding.md` states the rules. The padding check then tracks padding through the result on its own, so a lane that
these rules miss is refused rather than read.
"""

from dataclasses import replace

from safepallas.analysis.questions import Answers, answer
from safepallas.ir.program import Program
from safepallas.masking.contents import Summaries
from safepallas.masking.scanning import Masker
from safepallas.masking.updates import sink_stores


def _settle(program: Program, answers: Answers | None, with_edges: bool) -> tuple[Program, Masker]:
    """Runs the pass until what it assumed of each buffer is what it stored there."""
    summaries: Summaries = {}
    runs = 0
    while runs := runs + 1:
        masker = Masker(program, answers, summaries, with_edges)
        masked = masker.rewrite()
        if summaries == (summaries := masker.memory.learned(cumulative=runs > 4)):
            break
    return masked, masker


def derive_masks(program: Program, with_edges: bool = True) -> tuple[Program, Masker]:
    """The masked program, and the pass with what it found. Without `with_edges`, a block's overhang counts as real."""
    program = replace(program, body=sink_stores(program.body), masked=True)
    masked, masker = _settle(program, None, with_edges)
    return _settle(program, answer(masked), with_edges) if masker.asked else (masked, masker)
