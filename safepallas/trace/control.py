"""Imports control flow. Results and carries go through registers, and a loop's counter becomes its index."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import Literal

from safepallas import _jax
from safepallas.ir.numerics import is_int
from safepallas.ir.program import BOOL, INT, Atom, Op, Span, View, const
from safepallas.trace import composites
from safepallas.trace.memory import Unsupported
from safepallas.trace.values import rule

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer


@rule("jit", "closed_call", "core_call", "remat2", "checkpoint", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")
@rule("composite", "xla_metadata_call")
def _call(im: Importer, eqn: Any, *inputs: Any) -> list[Any]:
    jaxpr = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
    return composites.call(im, jaxpr, inputs, eqn.params.get("name"))


@rule("call_hi_primitive")
def _expand(im: Importer, eqn: Any, *inputs: Atom) -> list[Any]:
    expansion = jax.make_jaxpr(partial(eqn.primitive.to_lojax, **eqn.params))(*(var.aval for var in eqn.invars))
    return im.inline(expansion, inputs, "an expansion")


@rule("platform_index")
def _platform_index(im: Importer, eqn: Any) -> Atom:
    """The branch that Mosaic takes. One Program serves every target, so no other could be right on all."""
    for number, platforms in enumerate(eqn.params["platforms"]):
        if platforms is None or "mosaic" in platforms:
            return const(number)
    raise Unsupported("`platform_dependent` with no default")


@rule("cond")
def _cond(im: Importer, eqn: Any, which: Atom, *inputs: Any) -> list[Atom]:
    b, branches = im.b, eqn.params["branches"]
    results = [im.b.register("a branch's result", var.aval) for var in eqn.outvars]

    def run(branch: Any) -> None:
        for view, value in zip(results, im.inline(branch, inputs)):
            b.store(view, value)

    origin = b.definitions.get(which)  # type: ignore[arg-type]
    if len(branches) == 2:
        from_bool = origin and origin.name == "convert" and origin.inputs[0].dtype == BOOL
        which = origin.inputs[0] if origin and from_bool else b.less(0, which)
    b.cond(which, [partial(run, branch) for branch in branches])
    return [b.load(view) for view in results]


def _step_of(jaxpr: Any, before: Any, after: Any) -> int | None:
    """The constant that each iteration adds to an integer carry, if that is all that happens to it."""
    if before.aval.shape or not is_int(before.aval.dtype):
        return None
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "add" and eqn.outvars[0] is after:
            x, y = eqn.invars
            return int(y.val) if x is before and isinstance(y, Literal) else None
    return None


class _Carries:
    def __init__(self, im: Importer, body: Any, first: int, values: Sequence[Atom], counted: bool) -> None:
        """`first` is the place of the first carry among the body's inputs."""
        jaxpr = getattr(body, "jaxpr", body)
        self.b, self.values = im.b, values
        ends = list(zip(jaxpr.invars[first:], jaxpr.outvars, values))
        self.steps = [0 if old is new else _step_of(jaxpr, old, new) if counted else None for old, new, _ in ends]
        self.registers = {i: im.b.register("a loop carry", x, x) for i, x in enumerate(values) if self.steps[i] is None}

    def load(self, iterations: Atom | None = None) -> list[Atom]:
        b, loaded = self.b, list(self.values)
        for i, (x, step) in enumerate(zip(self.values, self.steps)):
            if step is None:
                loaded[i] = b.load(self.registers[i])
            elif step and iterations is not None:
                loaded[i] = b.add(x, b.mul(b.convert(iterations, x.dtype), step))
        return loaded

    def store(self, values: Sequence[Atom]) -> None:
        for i, view in self.registers.items():
            self.b.store(view, values[i])


@rule("scan")
def _scan(im: Importer, eqn: Any, *inputs: Any) -> list[Atom]:
    b, length, (consts, carried) = im.b, eqn.params["length"], _jax.scan_counts(eqn)
    carries = _Carries(im, eqn.params["jaxpr"], consts, inputs[consts : consts + carried], counted=True)
    xs = [im.b.register("a scanned value", x, x) for x in inputs[consts + carried :]]
    ys = [im.b.register("a scan's result", var.aval) for var in eqn.outvars[carried:]]

    def body(index: Atom) -> None:
        position = b.sub(length - 1, index) if eqn.params["reverse"] else index
        rows = [View(view.buffer, (Span(position, None), *view.spans[1:])) for view in (*xs, *ys)]
        loaded = [*carries.load(index), *map(b.load, rows[: len(xs)])]
        results = im.inline(eqn.params["jaxpr"], [*inputs[:consts], *loaded])
        carries.store(results)
        for row, value in zip(rows[len(xs) :], results[carried:]):
            b.store(row, value)

    b.loop(const(length), body, unroll=int(eqn.params["unroll"]) or length)
    return [*carries.load(const(length)), *map(b.load, ys)]


def _counts_up(test: Any, body: Any, body_consts: int, test_inputs: Sequence[Any]) -> Any:
    """If the loop is `while carry[0] < limit: carry[0] += 1`, with a limit that stays the same, that limit."""
    test, body = (getattr(jaxpr, "jaxpr", jaxpr) for jaxpr in (test, body))
    carries = body.invars[body_consts:]
    if not carries or _step_of(body, carries[0], body.outvars[0]) != 1 or len(test.eqns) != 1:
        return None
    [eqn], first = test.eqns, len(test.invars) - len(carries)
    if eqn.primitive.name != "lt" or eqn.invars[0] is not test.invars[first] or eqn.outvars[0] is not test.outvars[0]:
        return None
    if isinstance(limit := eqn.invars[1], Literal):
        return const(limit.val, carries[0].aval.dtype)
    place = test.invars.index(limit)
    return test_inputs[place] if place < first or body.outvars[place - first] is carries[place - first] else None


@rule("while")
def _while(im: Importer, eqn: Any, *inputs: Any) -> list[Atom]:
    b, test, body = im.b, eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    tested, consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    test_consts, body_consts, values = inputs[:tested], inputs[tested : tested + consts], inputs[tested + consts :]
    lanes = getattr(test, "jaxpr", test).outvars[0].aval.ndim
    limit = _counts_up(test, body, consts, [*test_consts, *values])
    carries = _Carries(im, body, consts, values, counted=limit is not None)

    def holds(now: Sequence[Atom]) -> Atom:
        return im.inline(test, [*test_consts, *now])[0]

    def iterate(index: Atom | None = None) -> None:
        old = carries.load(index)
        new = im.inline(body, [*body_consts, *old])
        if lanes:  # under `vmap`, the lanes that have finished keep their carries
            active = holds(old)
            new = [b.select(b.broadcast(active, x.shape, range(lanes)), y, x) for x, y in zip(old, new)]
        carries.store(new)

    if limit is not None:
        count = b.convert(b.sub(b.apply("max", limit, values[0]), values[0]), INT)
        b.loop(count, iterate, unroll=1)
        return carries.load(count)

    going = im.b.register("a loop's condition", const(True, BOOL))

    def decide() -> None:
        condition = holds(carries.load())
        condition = b.reduce("or", condition, range(lanes)) if lanes else condition
        b.effect("decides", [condition])
        b.store(going, condition)

    decide()
    b.append(Op("while", views=(going,), regions=(b.region(lambda: (iterate(), decide())),), source=b.source))  # type: ignore[func-returns-value]
    return carries.load()


@rule("check")
def _debug_check(im: Importer, eqn: Any, *inputs: Atom) -> None:
    for failed, message in _jax.checked_conditions(eqn, inputs):
        im.b.effect("assert", [failed], message=message, on_device=_jax.debug_checks_enabled())
