"""Times calls, and prints the results as a Markdown table."""

import time

import jax


def seconds(function, *arguments):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def best_of(functions, arguments, rounds):
    """The least time of each function. They take turns, so that a busy machine slows all alike.

    A turn is two calls, since the first pays for what the function before it did to the caches.
    """
    turn = lambda function: min(seconds(function, *arguments) for _ in range(2))
    times = [list(map(turn, functions)) for _ in range(rounds)]
    return [min(column) for column in zip(*times)]


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))
