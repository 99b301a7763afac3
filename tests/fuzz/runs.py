"""Runs many random kernels. Prints each that is wrong, crashes or is refused, and then the counts."""

import argparse
import signal
import time
import traceback
from collections import Counter

import jax

import safepallas as sp
from fuzz.drafts import draw
from fuzz.trials import WAYS, Trial

PATIENCE = 10
"""The seconds of processor time that one run may take."""


def give_up(*_):
    raise TimeoutError


def attempt(trial, way):
    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE * (6 if way.endswith("interpret") else 1))
    try:
        trial.run(way)
        return "right"
    except sp.TargetError as error:
        print(f"beyond {way}: seed {trial.draft.seed}: {error.summary}", flush=True)
        return "beyond the target"
    except Exception as error:
        wrong = isinstance(error, AssertionError) and "Not equal" in str(error)
        outcome = "refused" if isinstance(error, sp.SafetyError) else "wrong" if wrong else "crashed"
        print(
            f"\n{outcome} on {way}:",
            error if wrong else f"{trial.draft}{traceback.format_exc(-12 * (outcome == 'crashed'))}",
            flush=True,
        )
        return outcome
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many kernels to run")
    parser.add_argument("--seed", type=int, default=0, help="the first kernel's seed; the others count up from it")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--ways", nargs="+", choices=["checks", *WAYS], default=list(WAYS))
    parser.add_argument("--every", type=int, default=10, help="use JAX's slow interpreters on one kernel in this many")
    options = parser.parse_args()
    counts, start, kernels = Counter(), time.monotonic(), 0
    while kernels < options.count and time.monotonic() - start < options.seconds:
        seed, kernels = options.seed + kernels, kernels + 1
        trial = Trial(draw(seed))
        for way in options.ways:
            if not way.endswith("interpret") or seed % options.every == 0:
                counts[way, outcome := attempt(trial, way)] += 1
                if outcome not in ("right", "beyond the target"):
                    break
        if kernels % 50 == 0:
            jax.clear_caches()  # each compiled kernel holds memory maps, of which a process may have only so many
    print(f"\n{kernels} kernels in {time.monotonic() - start:.0f} s, jax {jax.__version__}")
    for (way, outcome), count in sorted(counts.items()):
        print(f"{way:>14} {count:>6} {outcome}")
    return any(outcome in ("wrong", "crashed", "refused") for _, outcome in counts)
