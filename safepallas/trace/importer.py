"""Walks a jaxpr, inlining its calls and applying a rule to each equation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from safepallas import _jax
from safepallas.errors import RefTypeError
from safepallas.ir.builder import Builder
from safepallas.ir.program import Atom, Axis, Buffer, Const, Operand, Program, Space, Var, View, const
from safepallas.ir.source import Source, is_user_file
from safepallas.trace import control, copies, mapping, memory, random, scans, values

__all__ = ["Importer", "control", "copies", "mapping", "random"]  # the modules register their rules


class Importer:
    def __init__(self, axes: Sequence[Axis], source: Source) -> None:
        self.b = Builder(source)
        self.b.keeps_arrays = True
        self.axes = list(axes)
        self.constants: dict[tuple[int, Space], tuple[Buffer, np.ndarray, Any]] = {}
        """The arrays that the body captured, by the id of the object, which each entry keeps alive."""
        self.captures_to = Space.BLOCK
        """Where captured arrays live: scalar memory, for those that place blocks."""
        self.equations: Sequence[Any] = ()
        """Those of the jaxpr being imported."""
        self.shares: set[int] = set()
        """The broadcasts that spread the gradient of a mean over its lanes, by the id of the equation."""
        self._used: set[int] = set()
        self._folded: dict[int, Const] = {}
        """The constants that were computed from traced values, as `i - i` is, by the id of the object."""
        self._library_calls: list[str] = []

    def is_used(self, var: Any) -> bool:
        return id(var) in self._used

    def is_traced(self, x: Any) -> bool:
        return isinstance(x, Var) or id(x) in self._folded

    def within(self, eqn: Any, *functions: str) -> bool:
        """Whether one of these functions of JAX made the equation."""
        return any(name in functions for name in self._library_calls) or Source(eqn.source_info.traceback).inside(
            *functions
        )

    def _captured(self, value: Any, aval: Any) -> Atom:
        if isinstance(value, jax.core.Tracer) or isinstance(aval, jax.ref.AbstractRef):
            raise RefTypeError(
                f"the body uses a traced {aval.str_short()} from outside the kernel.",
                self.b.source.line,
                "Pass it as an argument: `In` for an array, `SmemIn` for a scalar or a small table.",
            )
        if _jax.is_key(aval.dtype):
            with jax.ensure_compile_time_eval():
                words = jax.random.key_data(value)
            wrap = partial(jax.random.wrap_key_data, impl=jax.random.key_impl(value))
            return self.call(wrap, self._captured(words, jax.typeof(words)))
        array = np.asarray(value).astype(aval.dtype)
        if array.size <= 1 or array.tobytes() == array.flat[0].tobytes() * array.size:
            return const(array.flat[0] if array.size else 0, aval.dtype, array.shape)
        buffer = Buffer("a captured array", array.shape, array.dtype, self.captures_to, self.b.source)
        return self.b.load(View.of(self.constants.setdefault((id(value), buffer.space), (buffer, array, value))[0]))

    def index(self, x: Atom | int) -> Atom:
        return memory.as_index(self.b, x)

    def call(self, function: Callable[..., Any], *inputs: Atom) -> Atom:
        """Imports a function of JAX arrays."""
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
        return self.inline(jaxpr, inputs)[0]

    def inline(self, closed: Any, inputs: Sequence[Any], name: str | None = None) -> list[Any]:
        """Imports a jaxpr. Its inputs and results are values, or buffers where it has refs."""
        jaxpr, source = getattr(closed, "jaxpr", closed), self.b.source
        binders = [*jaxpr.constvars, *jaxpr.invars]
        captured = binders[: len(binders) - len(inputs)]
        env = {var: self._captured(value, var.aval) for var, value in zip(captured, getattr(closed, "consts", ()))}
        env.update(zip(binders[len(captured) :], inputs))

        def read(x: Any) -> Any:
            return self._captured(x.val, x.aval) if isinstance(x, Literal) else env[x]

        outer = self.equations, self._used, self._library_calls
        self.equations = jaxpr.eqns
        self._used = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | set(map(id, jaxpr.outvars))
        # JAX caches the traces of its own functions, tracebacks and all, so theirs may name some earlier caller.
        if name and not is_user_file(jaxpr.debug_info.func_filename or ""):
            self._library_calls = [*self._library_calls, name]
        for eqn in scans.with_scans_marked(jaxpr.eqns):
            self.b.source = source if self._library_calls else Source(eqn.source_info.traceback, source)
            results = self._rule(eqn)(self, eqn, *(operands := list(map(read, eqn.invars))))
            for var, x in zip(eqn.outvars, results if isinstance(results, list) else [results]):
                env[var] = x
                if isinstance(x, Const) and any(map(self.is_traced, operands)):
                    env[var] = own = replace(x)
                    self._folded[id(own)] = own
        self.equations, self._used, self._library_calls = outer
        self.b.source = source
        return [read(x) for x in jaxpr.outvars]

    def finish(self, program: Program, arguments: int) -> Program:
        """The program with the body imported so far, and the captured arrays after its `arguments`."""
        buffers, arrays, _ = zip(*self.constants.values()) if self.constants else ((), (), ())
        captured = (
            Operand.whole(buffer, arguments + number, constant=True, table=buffer.space is Space.SCALAR)
            for number, buffer in enumerate(buffers)
        )
        return replace(program, body=tuple(self.b.ops), operands=(*program.operands, *captured), constants=arrays)

    def _rule(self, eqn: Any) -> values.Rule:
        name = eqn.primitive.name
        if _jax.fixes_order(eqn):  # masks and the back ends all reorder
            raise memory.Unsupported("`reduction_order`")
        if name in values.RULES:
            return values.RULES[name]
        if eqn.effects or any(isinstance(var.aval, jax.ref.AbstractRef) for var in (*eqn.invars, *eqn.outvars)):
            raise memory.Unsupported(f"`{name}`")
        if any(jaxpr.effects for jaxpr in jaxprs_in_params(eqn.params)):
            raise memory.Unsupported(f"`{name}`")
        return values.foreign


@values.rule("program_id")
def _program_id(im: Importer, eqn: Any) -> Atom:
    return im.axes[eqn.params["axis"]].id


@values.rule("num_programs")
def _num_programs(im: Importer, eqn: Any) -> Atom:
    axis = im.axes[eqn.params["axis"]]
    return const(axis.size) if axis.last is None else im.b.add(axis.last, 1)


@values.rule("axis_index")
def _axis_index(im: Importer, eqn: Any) -> Atom:
    for axis in im.axes:
        if axis.name == str(eqn.params["axis_name"]):
            return axis.id
    raise memory.Unsupported("the index of a device")
