"""Builds, for each way in, a Program that calls the body in Python rather than holding its trace."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from safepallas import _jax
from safepallas.eager.recorder import Recorder, unsupported
from safepallas.eager.stepper import Stepper
from safepallas.errors import SafetyError
from safepallas.ir.program import Op, Program, Space
from safepallas.ir.source import calling_line
from safepallas.typed.building import Building


def require_values(name: str, arrays: Sequence[Any]) -> None:
    if not _jax.is_eager() or any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
        raise SafetyError(
            f"an eager run of `{name}` needs arrays with values, and no transformation around it.",
            calling_line(),
            "Call it outside `jit` and `vmap`, or under `jax.disable_jit()`.",
        )


def _calling(body: Callable[..., None], inputs: Any) -> Op:
    def call(stepper: Stepper) -> None:
        with _jax.tracing_grid(tuple(axis.size for axis in stepper.program.axes)):
            Recorder(stepper).run(body, inputs)

    return Op("python", params={"call": call})


class Deferred(Building):
    """A typed kernel, whose steps, windows and `init` are traced as ever."""

    def _traced(self, function: Callable[..., Any], *inputs: Any) -> Any:
        if function != self._call_body:
            return super()._traced(function, *inputs)
        return self.b.append(_calling(function, inputs))

    def run(self, arrays: Sequence[Any]) -> Any:
        return self.after(Stepper(self.build()).launch(self.before(*map(jax.numpy.asarray, arrays))))


def run_raw(empty: Program, body: Callable[..., None], names: Any, arrays: Sequence[Any]) -> list[Any]:
    """`empty` is a `pallas_call` with no body. `names` is the body's positional and keyword refs, each as its name."""
    if any(buffer.space is Space.SEMAPHORE for buffer in empty.scratch):
        raise unsupported("copies and semaphores")
    if any(_jax.tpu_key_kind(x.dtype) for x in arrays):
        raise unsupported("Pallas keys")
    # An input in global memory that is aliased has no operand of its own: it shares the output's.
    starts = {o.argument: o.buffer for o in empty.outputs}
    first = sum(axis.size is None for axis in empty.axes)
    buffers = {name: starts.get(first + number) for number, name in enumerate(jax.tree.leaves(names))}
    buffers |= {buffer.name: buffer for buffer in (*empty.operand_of, *empty.scratch)}
    call = _calling(lambda refs, named: body(*refs, **named), jax.tree.map(buffers.get, names))
    return Stepper(replace(empty.with_parallel(0), body=(*empty.body, call))).launch(arrays)
