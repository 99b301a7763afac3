"""Draws a whole kernel from a seed."""

from fuzz.carries import Carries as C
from fuzz.outputs import under

ANY_GRID = [C.stored] * 3 + [C.updated] * 3 + [C.histogram, C.atomic, C.atomic]
SEQUENTIAL = [C.updated, C.staged, C.staged, C.staged, C.attention, C.attention, C.attention, C.argmax]
SEQUENTIAL += [C.running, C.running]


def _map_some(draft, rng):
    draft.copies = rng.randint(1, 3)
    for ref in (rng.choice(draft.inputs), *(ref for ref in draft.inputs if rng.random() < 0.5)):
        ref.mapped = 0 if "batch" in ref.axes else rng.randint(0, len(ref.axes))


def draw(seed):
    c = C(seed)
    draft, rng = c.draft, c.rng
    c.draw_steps()
    c.guard = c.on_ids() if draft.block and c.chance(0.15) else None
    c.draw_inputs()
    for _ in range(rng.randint(0, rng.choice([3, 12]))):
        c.body.grow()
    wanted = rng.choice([1, 1, 1, 1, 2, 2, 3])
    while len(draft.outputs) < wanted:
        rule = rng.choice(ANY_GRID + SEQUENTIAL * bool(draft.sequential))
        if rule in (C.attention, C.running, C.atomic) and c.chance(0.4):
            c.body.unused = []  # the kernel as a user would write it, which the fast strategies look for
        rule(c)
    if c.chance(0.08):
        _map_some(draft, rng)
    head = f"def body({', '.join(ref.name for ref in draft.refs)}):"
    draft.source = "\n    ".join([head, *c.before, *under(c.guard, *c.body.lines), *c.after]) + "\n"
    return draft
