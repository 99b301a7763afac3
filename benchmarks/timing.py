"""Times calls, and prints the results as a Markdown table."""

import math
import random
import time

import jax


def seconds(function, *arguments):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def best_of(functions, arguments, rounds):
    """The least time of each function. They take turns, so that a busy machine slows all alike.

    A call pays for what the one before did to the caches and the allocator, so a turn is two calls, in shuffled order.
    """
    shuffle, best = random.Random(0).sample, dict.fromkeys(functions, math.inf)
    for _ in range(rounds):
        for function in shuffle(list(best), len(best)):
            best[function] = min(best[function], *(seconds(function, *arguments) for _ in range(2)))
    return list(best.values())


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))
