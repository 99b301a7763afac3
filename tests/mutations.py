"""Breaks the library on purpose, one mask or check at a time, and confirms that a test fails each time.

`python tests/mutations.py [name ...]` patches a forked process for each mutation. No file changes.
"""

import contextlib
import io
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

VALUES, MEMORY, REFUSALS = (f"test_padding_{name}.py" for name in ("values", "memory", "refusals"))
FAULTS, STRATEGIES, CPU = "test_faults.py", "test_widening.py", "test_strategies.py"


def without_mask(reason):
    def change(masked):
        return lambda self, x, where, otherwise, why: x if reason in why else masked(self, x, where, otherwise, why)

    return "safepallas.masking.accesses.Accesses.masked", change


def returning(target, result):
    """Replaces a function with one that gives `result(*its arguments)`."""
    return f"safepallas.{target}", lambda original: lambda *arguments: result(*arguments)


def skipping(check):
    return returning(f"plan.{check}", lambda program, *_: program)


MUTATIONS = {
    "sum mask": (*without_mask("a sum"), VALUES, "exp_sum"),
    "prod mask": (*without_mask("a prod"), VALUES, "prod"),
    "max mask": (*without_mask("a max"), VALUES, "max"),
    "min mask": (*without_mask("a min"), VALUES, "min"),
    "and mask": (*without_mask("a and"), VALUES, "all"),
    "or mask": (*without_mask("a or"), VALUES, "any"),
    "xor mask": (*without_mask("a xor"), VALUES, "bitwise"),
    "logsumexp mask": (*without_mask("a logsumexp"), VALUES, "cumlogsumexp"),
    "sort mask": (*without_mask("a sort"), VALUES, "sort"),
    "scatter mask": (*without_mask("a scatter"), VALUES, "at_"),
    "update mask": (*without_mask("an update"), MEMORY, "update"),
    "access mask": (*returning("masking.accesses.Accesses._narrowed", lambda _, mask, __: mask), MEMORY, "skip"),
    "mean count": (*returning("masking.means.Means._real_count", lambda _, width, __: width), VALUES, "mean"),
    "mean weights": (*returning("masking.means.Means._real_weight", lambda _, total, *__: total), VALUES, "position"),
    "fills": (*returning("masking.lanewise.Lanewise._fills", lambda *_: False), MEMORY, "fill"),
    "lost lanes": (*returning("masking.lanewise.Lanewise.dropped", lambda *_: False), REFUSALS, "drop"),
    "masked absence": (*returning("masking.lanewise.Lanewise.mark_absent", lambda _, x, *__: x), REFUSALS, "reach"),
    "unknown ops": (*returning("masking.combining.Combining.refuse_unknown", lambda *_: None), REFUSALS, "no_rule"),
    "mean of means": (*returning("masking.contents.Contents.is_steady", lambda *_: True), REFUSALS, "accumulated"),
    "updates in branches": (*returning("masking.sink_stores", tuple), MEMORY, "branch"),
    "skipped lanes": (*returning("masking.accesses.updating_ops", lambda _: {}), VALUES, "in_reverse"),
    "shadow folding": (*skipping("fold_shadows"), MEMORY, "no_record"),
    "padding check": (*skipping("check_padding"), REFUSALS, ""),
    "count check": (*skipping("check_counts"), REFUSALS, "count"),
    "second trace": (*returning("kernel.mark_widths", lambda program, _: program), REFUSALS, "width"),
    "initialization check": (*skipping("check_initialization"), FAULTS, ""),
    "coverage check": (*skipping("check_coverage"), FAULTS, ""),
    "grid coverage check": (*returning("plan.check_grid_coverage", lambda *_: []), FAULTS, ""),
    "race guards": (*skipping("guard_races"), FAULTS, ""),
    "grid race check": (*returning("plan.check_grid_races", lambda *_: []), FAULTS, ""),
    "overwrite check": (*skipping("check_overwrites"), FAULTS, "overwrite"),
    "input store check": (*skipping("check_stores_to_inputs"), "test_pallas_call.py", "store_to_an_input"),
    "bounds check": (*returning("checks.bounds.Bounds._check", lambda *_: None), FAULTS, ""),
    "copy check": (*skipping("check_copies"), "test_copies.py", ""),
    "merging proof": (*returning("backends.cpu.widening.only_accumulates", lambda *_: True), STRATEGIES, ""),
    "overhang's share": (*returning("backends.cpu.overhang.Overhang.added_to", lambda _, x, __: x), CPU, "fill"),
    "branches in a batch": (
        *returning("backends.cpu.lockstep.Lockstep._run_where", lambda self, _, ops: self.run(ops)),
        "test_batches.py",
        "",
    ),
    "overhang proof": (*returning("checks.taint.implies", lambda *_: True), "test_unguarded.py", ""),
    "remaining extents": (*returning("masking.combining.Combining._remaining", lambda *_: {}), "test_fuzz.py", "once"),
    "tail check": (*returning("checks.coverage._check_tail", lambda *_: None), "test_shipped.py", "drop"),
    "position proof": (*returning("analysis.threads._uses_positions_soundly", lambda *_: True), STRATEGIES, ""),
}
"""By name: what to patch, a function from the original to its stand-in, and the tests to try (a file and a `-k`)."""


def _run_mutated(name):
    target, change, file, keyword = MUTATIONS[name]
    patch = mock.patch(target)
    stand_in = change(getattr(patch.getter(), patch.attribute))
    with mock.patch(target, stand_in), contextlib.redirect_stdout(io.StringIO()):
        status = pytest.main(["-x", "--tb=no", "--assert=plain", "-k", keyword, str(Path(__file__).with_name(file))])
    os._exit(100 + status)


def is_caught(name):
    process = multiprocessing.get_context("fork").Process(target=_run_mutated, args=[name])
    process.start()
    process.join()
    return process.exitcode == 100 + pytest.ExitCode.TESTS_FAILED


def main(names):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    __import__("safepallas")  # once, ahead of the forks; no back end starts until a test runs
    missed = 0
    for name in names:
        caught = is_caught(name)
        missed += not caught
        print(f"{'caught' if caught else 'MISSED'}  {name}", flush=True)
    print(f"{len(names) - missed} of {len(names)} caught")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MUTATIONS)))
