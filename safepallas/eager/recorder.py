"""Imports each primitive that a running body binds, and answers with the arrays that the Program computes for it."""

from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util

from safepallas import _jax
from safepallas.eager.stepper import Stepper
from safepallas.errors import TargetError
from safepallas.ir.program import Atom, Buffer, View
from safepallas.ir.source import Source, calling_line
from safepallas.masking.facts import shortening
from safepallas.trace.importer import Importer
from safepallas.trace.memory import Unsupported


def unsupported(what: object) -> TargetError:
    return TargetError(f"an eager run cannot do {what}.", calling_line(), "Use `debug_print` in an ordinary call.")


class _Carry(NamedTuple):
    view: View
    array: jax.Array
    value: Atom
    """What the array stood for before it became the carry."""


class Recorder:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.im = stepper, Importer(stepper.program.axes, stepper.program.source)
        self.known: dict[int, tuple[Any, Any]] = {}
        """The value or buffer behind each array or ref that the body holds, by its id. The entry keeps it alive."""
        self.loops: dict[FrameType, dict[int, _Carry]] = {}
        """The carries of each running loop, outermost first."""

    def run(self, body: Callable[..., None], inputs: Any) -> None:
        """`inputs` is a pytree of the Program's values and buffers."""
        _jax.intercepting(self._bind, body, jax.tree.map(self._handed, inputs))

    def _handed(self, x: Atom | Buffer, weak: bool = False) -> Any:
        if isinstance(x, Buffer):
            handed = _jax.ref_handle(x.shape, x.dtype)
        else:
            handed = _jax.weakly_typed(self.stepper.show(x)) if weak else self.stepper.show(x)
        self.known[id(handed)] = handed, x
        return handed

    def _require_support(self, name: str, args: Sequence[Any], params: Mapping[str, Any]) -> None:
        if name == "run_scoped":  # JAX has traced its body
            raise unsupported("`run_scoped`")
        if name == "slice" and self.im.b.source.inside("associative_scan"):  # its rule needs the whole scan at once
            halved = [dim for dim, stride in enumerate(params["strides"] or ()) if stride == 2]
            if shortening(self.stepper.masking.of(self._value(args[0])).extents, halved):
                raise unsupported("`associative_scan` along an axis with an edge")

    def _bind(self, primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        self.im.b.source = Source(here := source_info_util.current().traceback)
        self._require_support(primitive.name, args, params)
        self._follow_loops()
        ours: dict[int, Any] = {}
        _jax.map_operands(lambda x: ours.setdefault(id(x), x) if id(x) in self.known else x, args, params)

        def piece(*tracers: Any) -> Any:
            traced = dict(zip(ours, tracers))
            operands, own = _jax.map_operands(lambda x: traced.get(id(x), x), args, params)
            if primitive.name == "sort" and _jax.sorting_downwards():  # the importer looks for the flip that follows
                lax.rev(lax.iota("int32", 2), [0])
            with _jax.attributed_to(here):  # the importer knows a mean by its traceback, which `make_jaxpr` would cut
                return primitive.bind(*operands, **own)

        with jax.disable_jit(False), _jax.returning_refs():
            jaxpr = jax.make_jaxpr(piece)(*ours.values())
            if any(_jax.tpu_key_kind(aval.dtype) for aval in jaxpr.out_avals):
                raise unsupported("Pallas keys")
            try:
                results = self.im.inline(jaxpr, [self.known[key][1] for key in ours])
            except Unsupported as part:
                raise unsupported(part) from None
            self.stepper.held |= {buffer: jax.device_put(array) for buffer, array, _ in self.im.constants.values()}
            ops, self.im.b.ops = self.im.b.ops, []
            self.stepper.extend(ops)
            handed = [self._handed(x, aval.weak_type) for x, aval in zip(results, jaxpr.out_avals)]
        return handed if primitive.multiple_results else handed[0]

    def _follow_loops(self) -> None:
        running = _jax.python_loops()
        for frame in [frame for frame in reversed(self.loops) if frame not in running]:
            self._carry(frame, self.loops.pop(frame), ended=True)
        for frame in running:
            self._carry(frame, self.loops.setdefault(frame, {}), ended=False)

    def _carry(self, frame: FrameType, carries: dict[int, _Carry], ended: bool) -> None:
        """Sends a loop's new carries through registers, as the importer does, so that the rule for updates holds."""
        b, arrays = self.im.b, {n: x for n, x in enumerate(_jax.carries_of(frame)) if isinstance(x, jax.Array)}
        if not ended and all(place in carries and carries[place].array is x for place, x in arrays.items()):
            return
        values = {place: self._value(x) for place, x in arrays.items()}
        self.known |= {id(old.array): (old.array, old.value) for old in carries.values()}
        loaded: dict[int, tuple[Any, Atom]] = {}
        for place, x in arrays.items():
            view = carries[place].view if place in carries else b.register("a loop carry", x)
            carries[place] = _Carry(view, x, values[place])
            b.store(view, values[place])
            new = b.load(view, updated=not ended)
            # An array that starts two carries is the old value of both.
            loaded[id(x)] = x, b.apply("max", loaded[id(x)][1], new) if id(x) in loaded else new
        self.known |= loaded

    def _value(self, x: Any) -> Atom:
        return self.known[id(x)][1] if id(x) in self.known else self.im.call(lambda: x)
