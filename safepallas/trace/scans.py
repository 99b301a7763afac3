"""Finds each `lax.associative_scan`, which JAX traces as slices and pads, and marks where it starts and ends."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jax.extend.core import Primitive

from safepallas.ir.program import Atom, Op, Var
from safepallas.ir.source import Source
from safepallas.trace.values import rule

if TYPE_CHECKING:
    from safepallas.trace.importer import Importer

_START, _END = Primitive("scan_start"), Primitive("scan_end")


@rule(_START.name, _END.name)
def _bracket(im: Importer, eqn: Any, *inputs: Atom) -> list[Atom]:
    outputs = tuple(Var(x.shape, x.dtype) for x in inputs[: len(eqn.outvars)])
    return list(im.b.append(Op(eqn.primitive.name, inputs, outputs, eqn.params, source=im.b.source)))


def _is_outermost(eqn: Any) -> bool:
    """Whether the first level of the scan's recursion made the equation. A derivative's equations are out of order."""
    callers = Source(eqn.source_info.traceback).callers()
    own = "associative_scan" in callers and callers.count("_scan") == 1 and "combine" not in callers
    return own and "jvp" not in str(eqn.source_info.name_stack)


def _marked(eqns: Sequence[Any], own: Sequence[Any]) -> Sequence[Any]:
    """One scan's equations between its marks. `own` are those of the first level."""
    made = {id(var) for eqn in eqns for var in eqn.outvars}
    cuts = [eqn for eqn in own if eqn.primitive.name == "slice" and id(eqn.invars[0]) not in made]
    axes = {eqn.params["strides"].index(2) for eqn in cuts if 2 in (eqn.params["strides"] or ())}
    axes |= {dim for eqn in own for dim, (*_, gap) in enumerate(eqn.params.get("padding_config", ())) if gap}
    inputs = list({id(eqn.invars[0]): eqn.invars[0] for eqn in cuts}.values())
    outputs = [eqn.outvars[0] for eqn in own if eqn.primitive.name in ("add", "or")]
    if len(axes) != 1 or not inputs or len({x.aval.shape for x in (*inputs, *outputs)}) != 1:
        return eqns
    started, params = {id(x): object() for x in inputs}, {"axis": axes.pop()}
    cut = {id(eqn): eqn.replace(invars=[started[id(eqn.invars[0])]]) for eqn in cuts}
    return [
        eqns[0].replace(primitive=_START, invars=inputs, outvars=list(started.values()), params=params),
        *(cut.get(id(eqn), eqn) for eqn in eqns),
        eqns[0].replace(primitive=_END, invars=[*outputs, *inputs], outvars=outputs, params=params),
    ]


def _scans(eqns: Sequence[Any]) -> Iterator[list[int]]:
    """The places of each scan's first level. It starts by slicing, and ends by adding interleaved halves."""
    places: list[int] = []
    for place, eqn in enumerate(eqns):
        if eqn.primitive.name in ("slice", "pad", "add", "or") and _is_outermost(eqn):
            if places and eqn.primitive.name == "slice" and eqns[places[-1]].primitive.name != "slice":
                yield places
                places = []
            places.append(place)
    yield from [places] if places else ()


def with_scans_marked(eqns: Sequence[Any]) -> Sequence[Any]:
    if not any(eqn.primitive.name == "pad" for eqn in eqns):
        return eqns
    marked = list(eqns)
    for places in reversed(list(_scans(eqns))):
        span = slice(places[0], places[-1] + 1)
        marked[span] = _marked(eqns[span], [eqns[place] for place in places])
    return marked
