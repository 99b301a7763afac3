"""Proves that the steps of a sequential axis only reduce into accumulators, so that one wide step does as they do."""

from typing import NamedTuple

from safepallas.analysis.threads import Thread, input_key
from safepallas.backends.cpu.overhang import RESHAPING, Overhang
from safepallas.backends.cpu.phases import required_steps
from safepallas.ir import numerics
from safepallas.ir.program import ACCESSES, Atom, Op, Program, View, is_const, walk


class Role(NamedTuple):
    """What a value is to the steps. One without a role is the same in all of them."""

    name: str
    """This step's "lanes"; a "part" reduced from them; an accumulator's "old" or "new"; or "late", right at the end."""
    combiner: str | None = None
    view: View | None = None


_LANES, _LATE = Role("lanes"), Role("late")


def _part(program: Program, thread: Thread, op: Op) -> Role | None:
    """The role of a reduction along the axis, if it can do without its lanes past the end."""
    kind = "sum" if op.name == "dot" else op.params["kind"]
    if op.name == "arg_reduce" or (
        numerics.is_float(op.output.dtype) and op.output.dtype.itemsize < 4 and kind in ("sum", "prod")
    ):
        return None  # narrow floats round at every step
    return Role("part", numerics.COMBINERS[kind]) if Overhang(program, thread).share(op) is not None else None


def _role(program: Program, thread: Thread, op: Op, given: list[Role | None]) -> Role | None:
    """The role of an op's output, given that some input has one. None if the op is not allowed."""
    roles = sorted((role for role in given if role), key=lambda role: role.name)
    names = [role.name for role in roles]
    if set(names) == {"lanes"}:
        return _part(program, thread, op) if op in thread.combining else _LANES
    if set(names) == {"late"}:
        return _LATE
    first, last = roles[0], roles[-1]
    if names == ["part"]:
        again = op.name == "reduce" and numerics.COMBINERS[op.params["kind"]] == first.combiner
        scales = first.combiner == "add" and (
            op.name in ("mul", "neg") or (op.name == "div" and given[0] and numerics.is_float(op.output.dtype))
        )
        return first if op.name in RESHAPING or again or scales else None
    if len(roles) == 2 and last.name == "part" and op.name == last.combiner and first.combiner in (None, op.name):
        return {"part": first, "old": Role("new", op.name, first.view), "new": first}.get(first.name)
    return None


def only_accumulates(program: Program, thread: Thread) -> bool:
    """Beside that, a step may compute on its own blocks of outputs, and on local buffers."""
    if thread.axis.size == 1:
        return all(_part(program, thread, op) for op in thread.combining) and not thread.phases
    if any(buffer in thread.dims for buffer in program.scratch):
        return False
    roles: dict[Atom, Role] = {}
    accumulated: set[object] = set()
    """The buffers that the step has stored to so far."""
    loaded: set[object] = set()
    phased: set[Atom] = {op.output for op in thread.phases}
    ended = False
    stored = {op.view.buffer for op in program.body if op.name in ("store", "atomic")}
    for op in program.body:
        given = [roles.get(x) for x in op.inputs]
        if op.regions:
            steps = required_steps(program, thread.axis, op.inputs[0]) if op.name == "cond" else set()
            phase, inner = {not is_const(step, 0) for step in steps}, list(walk(op.regions[-1]))
            used = {x for other in inner for x in other.uses()}
            allowed = {"late", "new"} if phase == {True} else set()
            if (
                len(phase) != 1
                or op.regions[0]
                or used & phased
                or any(roles[x].name not in allowed for x in used & roles.keys())
            ):
                return False
            things = (thing for other in inner for thing in (*other.outputs, *(view.buffer for view in other.views)))
            if any(thing in thread.dims for thing in things) or (phase == {False} and (loaded or accumulated or ended)):
                return False
            ended |= phase == {True}
        elif not phased.isdisjoint(op.uses()):
            if op.name != "and" or any(given):
                return False
            phased.add(op.output)
        elif op.views and op.view.buffer in thread.dims:
            if {roles.get(x) for x in op.uses()} - {None, _LANES}:
                return False
            roles |= dict.fromkeys(op.outputs, _LANES)
        elif op.name in ACCESSES and op.view.buffer in program.mutable:
            buffer, role = op.view.buffer, given[-1] if op.name != "load" else None
            if (
                ended
                or op.name == "atomic"
                or not is_const(op.inputs[0], True)
                or any(span.start in roles for span in op.view.spans)
            ):
                return False
            if op.name == "load":
                roles |= (
                    {op.output: _LATE if buffer in accumulated else Role("old", None, op.view)}
                    if buffer in stored
                    else {}
                )
                loaded.add(buffer)
            elif buffer in accumulated or not (
                role.view == op.view if role and role.name == "new" else buffer not in loaded and role in (None, _LATE)
            ):
                return False
            else:
                accumulated.add(buffer)
        elif any(given) or any(span.start in roles for view in op.views for span in view.spans):
            if op.views or (role := _role(program, thread, op, given)) is None:
                return False
            roles |= dict.fromkeys(op.outputs, role)
        elif any(value in thread.dims for value in (*op.outputs, *(input_key(op, n) for n in range(len(op.inputs))))):
            if (role := _role(program, thread, op, [_LANES])) is None:
                return False
            roles |= dict.fromkeys(op.outputs, role)
    return True
