"""Runs many random kernels. Prints each that is wrong, crashes or is refused, and then the counts."""

import argparse
import gc
import itertools
import os
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import jax

import safepallas as sp
from fuzz.drafts import Draft
from fuzz.drawing import draw
from fuzz.trials import DEVICES, WAYS, Trial, WrongAnswer
from fuzz.workers import in_workers

EVERY = {
    "emulated": 1,
    "chunked": 5,
    "shuffled": 10,
    "cpu": 5,
    "plain": 100,
    "tpu-interpret": 100,
    "gpu-interpret": 100,
}
"""By default each way gets one kernel in this many."""
OUTCOMES = ["right", "refused", "wrong", "crashed", "hung", "beyond the target"]
FAILURES = OUTCOMES[1:-1]
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
"""Compiling takes far longer than running, with arrays as small as these."""


def _draft(name):
    return Draft.parse(name.read_text()) if isinstance(name, Path) else draw(name)


def _attempts(task):
    """Yields each way's outcome and the text to show for it, as far as the first failure."""
    name, ways = task
    gc.disable()  # a collection in mid-trace walks objects that are nearly all alive
    trial = None
    for way in ways:
        try:
            trial = trial or Trial(_draft(name))
            trial.run(way)
            outcome, text = "right", ""
        except sp.TargetError as error:
            outcome, text = "beyond the target" if way in DEVICES else "refused", error.summary
        except (sp.SafetyError, WrongAnswer) as error:
            outcome, text = "wrong" if isinstance(error, WrongAnswer) else "refused", str(error)
        except Exception:
            outcome, text = "crashed", traceback.format_exc(-12)
        yield outcome, text
        if outcome in FAILURES:
            break
    gc.collect()
    gc.freeze()


def _way(text):
    way, _, every = text.partition("/")
    if way not in ("checks", *WAYS):
        raise ValueError
    return way, int(every or 1)


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="kernels as this command prints them, to run in place of random ones")
    add("--count", type=int, default=100, help="how many kernels to run")
    add("--seed", type=int, default=0, help="the first kernel's seed; the others count up from it")
    add("--seconds", type=float, default=float("inf"), help="start no kernel after this long")
    add("--ways", nargs="+", type=_way, default=EVERY.items(), help=f"checks, {', '.join(WAYS)}; cpu/5 is one in five")
    add("--workers", type=int, default=os.cpu_count(), help="how many processes to use")
    add("--patience", type=float, default=120, help="the seconds after which a run counts as hung")
    return parser.parse_args()


def _tasks(options, start):
    names = options.files or range(options.seed, options.seed + options.count)
    for number, name in enumerate(itertools.takewhile(lambda _: time.monotonic() - start < options.seconds, names)):
        yield name, [way for way, every in options.ways if number % every == 0]


def main():
    options, counts, start, kernels = _options(), Counter(), time.monotonic(), 0
    os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
    for (name, ways), results, ending in in_workers(
        _attempts, _tasks(options, start), options.workers, options.patience
    ):
        for way, (outcome, text) in zip(ways, results if ending == "done" else [*results, (ending, "")]):
            counts[way, outcome] += 1
            if outcome != "right":
                print(f"\n{outcome} on {way}: {name}\n{_draft(name) if outcome in FAILURES else ''}{text}", flush=True)
        if (kernels := kernels + 1) % 500 == 0:
            print(f"{kernels} kernels in {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print(f"\n{kernels} kernels in {time.monotonic() - start:.0f} s, {options.workers} workers, jax {jax.__version__}")
    print(" " * 14, *(f"{outcome:>8}" for outcome in OUTCOMES))
    for way, _ in options.ways:
        print(f"{way:>14}", *(f"{counts[way, outcome]:>8}" for outcome in OUTCOMES))
    return any(outcome in FAILURES for _, outcome in counts)
