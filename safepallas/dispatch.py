"""The one primitive behind every kernel, and its rules for eager calls, `jit`, `vmap` and `shard_map`."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import compress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from safepallas import _jax
from safepallas.backends import NO_FAULT
from safepallas.errors import SafetyError, ShapeError, TargetError, user_facing
from safepallas.ir.batching import batch
from safepallas.ir.numerics import is_float
from safepallas.ir.program import Program
from safepallas.ir.source import calling_line
from safepallas.plan import plan
from safepallas.targets import PLATFORMS, Target

kernel_p = core.Primitive("safepallas")
"""Its `target` is None to follow the platform. With a fixed accelerator, `emitted` shows the jaxpr for it."""
kernel_p.multiple_results = True


def _require_platform(program: Program, target: Target, platform: str) -> None:
    if target.name in ("tpu", "gpu") and Target.of(platform).name != target.name:
        raise TargetError(
            f"`{program.name}` is fixed to {target.name!r}, and this call is for {platform!r}.",
            program.source.line,
            f'Without the device, use `.on("{target.name}-interpret")` to run it, '
            f'or `.lower(..., target="{target.name}")`.',
        )


def require_static_shapes(name: str, arguments: Sequence[Any]) -> None:
    for x in arguments:
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise ShapeError(
                f"`{name}` is given an array with the symbolic shape {x.shape}.",
                calling_line(),
                "A kernel is checked for one shape at a time. Fix the sizes, or `vmap` over the symbolic one.",
            )


def tracing_options() -> tuple[Any, ...]:
    """The settings of JAX that change what a body traces to."""
    return jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision


def _gathered(x: Any) -> Any:
    """A kernel sees whole arrays, so one that is sharded along an explicit mesh axis is replicated first."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


class Launch:
    """A checked program, with the reshaping that goes before and after it."""

    def __init__(
        self, program: Program, before: Callable[..., Sequence[Any]] | None = None, after: Callable[..., Any] = list
    ):
        plan(program, on_device=False)  # faults are raised here, where the user calls, and not while lowering
        self.program, self.before, self.after = program, before or (lambda *arguments: arguments), after
        self._compiled = cache(lambda target: jax.jit(partial(self._traced, target)))

    def _traced(self, target: Target, *arguments: Any) -> tuple[Any, Any]:
        outputs, record = target.run(self.program, self.before(*map(_gathered, arguments)))
        return self.after(outputs), record

    def eagerly(self, arguments: Sequence[Any], target: Target | None) -> Any:
        platform = _jax.platform_of(arguments)
        _require_platform(self.program, target := target or Target.of(platform), platform)
        with jax.disable_jit(False):
            outputs, record = self._compiled(target)(*arguments)
        if record is not None and (record := np.asarray(record))[0] != NO_FAULT:
            raise target.plan(self.program).error(record)
        return outputs

    def __call__(self, arguments: Sequence[Any], target: Target | None) -> Any:
        if _jax.is_eager():
            return self.eagerly(arguments, target)
        return self.after(_bind(self.program, target, self.before(*map(_gathered, arguments))))


def _types(arguments: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in arguments)


def _bind(program: Program, target: Target | None, arguments: Sequence[Any]) -> list[Any]:
    emitted = None
    if target and target.name != "cpu":
        target = Target(target.name, target.tpu_chip, target.interpreter) if target.name.startswith("tpu") else target
        emitted = _emit(program, target, _types(arguments))
    return kernel_p.bind(*arguments, program=program, target=target, emitted=emitted)


@lru_cache(maxsize=256)
def _emit(program: Program, target: Target, types: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
    """The jaxpr that computes the outputs, and then the fault record if there is one."""
    with _jax.detached():
        return jax.make_jaxpr(lambda *arguments: target.run(program, arguments))(*types)


@kernel_p.def_effectful_abstract_eval
def _output_types(*inputs: Any, program: Program, target: Target | None, emitted: Any) -> tuple[list[Any], Any]:
    outputs = [_jax.array_type_like(inputs, operand.shape, operand.buffer.dtype) for operand in program.outputs]
    return outputs, emitted.effects if emitted else core.no_effects


_launch_of = lru_cache(maxsize=256)(Launch)


@kernel_p.def_impl
def _run_eagerly(*arguments: Any, program: Program, target: Target | None, emitted: Any) -> list[Any]:
    return _launch_of(program).eagerly(arguments, target)


_raise_p = core.Primitive("safepallas_raise")
"""Hands a fault record to the host. It stands in for the outputs, so that nothing can use them first."""
_raise_p.multiple_results = True
_raise_p.def_abstract_eval(lambda record, *, fail, types: [jax.core.ShapedArray(t.shape, t.dtype) for t in types])
mlir.register_lowering(
    _raise_p,
    mlir.lower_fun(lambda record, *, fail, types: jax.pure_callback(fail, list(types), record)),
    cacheable=False,
)
mlir.register_lowering(
    _raise_p, lambda ctx, record, *, fail, types: _jax.call_host_on_every_device(ctx, fail, [record]), platform="cpu"
)


def _lower(platform: str, ctx: Any, *values: Any, program: Program, target: Target | None, emitted: Any) -> Any:
    chosen = target or Target.of(platform)
    _require_platform(program, chosen, platform)
    chosen = Target(chosen.name, chosen.tpu_chip) if chosen.name == "tpu" else chosen
    can_report = _jax.can_call_host(ctx, platform)
    # If one CPU device fails alone, XLA leaves the others waiting at their next collective, and then aborts.
    peers = _jax.axes_in_lockstep(ctx) if platform == "cpu" else ()
    alone, checked = not peers and _jax.is_in_shard_map(ctx), chosen.plan(program)

    def fail(record: Any) -> None:
        error = checked.error(record)
        if alone:  # an abort would lose the exception
            logging.getLogger("safepallas").error("%s: %s", type(error).__name__, error)
        raise error

    def run(*arguments: Any) -> list[Any]:
        results = core.jaxpr_as_fun(emitted or _emit(program, chosen, _types(arguments)))(*arguments)
        outputs, record = results[: len(program.outputs)], results[-1]
        if len(results) == len(outputs) or not can_report:
            return outputs
        if peers:
            records = lax.all_gather(record, peers)
            record = records[jnp.argmin(records[:, 0])]
        raised = partial(_raise_p.bind, record, fail=fail, types=_types(outputs))
        return lax.cond(record[0] == NO_FAULT, lambda: outputs, raised)

    with _jax.detached():
        results = mlir.lower_fun(run)(inner := _jax.without_mesh(ctx), *values)
    if inner.tokens_out is not None:  # the TPU interpreter's callbacks are ordered
        ctx.set_tokens_out(inner.tokens_out)
    return results


@user_facing
def _lower_anywhere(ctx: Any, *values: Any, **params: Any) -> Any:
    rules = {platform: partial(_lower, platform) for platform in PLATFORMS.values()}
    effects = params["emitted"].effects if params["emitted"] else core.no_effects
    return _jax.lower_per_platform(ctx, rules, rules["cpu"], effects, values, params)


# It is not cached: it depends on where the call stands, and on a TPU each callback needs a channel of its own.
mlir.register_lowering(kernel_p, _lower_anywhere, cacheable=False)

_batched = lru_cache(maxsize=256)(batch)


def _map(
    arguments: Sequence[Any], dims: Sequence[int | None], *, program: Program, target: Target | None, emitted: Any
) -> Any:
    [size] = {x.shape[dim] for x, dim in zip(arguments, dims) if dim is not None}
    starts = {o.argument for o in program.operands if o.result is not None or o.buffer in program.mutable}
    mapped = tuple(dim is not None or number in starts for number, dim in enumerate(dims))
    moved = [
        batching.bdim_at_front(x, dim, size) if is_mapped else x for x, dim, is_mapped in zip(arguments, dims, mapped)
    ]
    own_grids = any(axis.size_argument is not None and mapped[axis.size_argument] for axis in program.axes)
    if own_grids or jax.export.is_symbolic_dim(size):
        row = partial(lax.dynamic_index_in_dim, keepdims=False)
        one = lambda i: _bind(program, target, [row(x, i) if is_mapped else x for x, is_mapped in zip(moved, mapped)])
        outputs = lax.map(one, jnp.arange(size))
    else:
        plan(program := _batched(program, size, mapped), on_device=False)
        outputs = _bind(program, target, moved)
    return outputs, [0] * len(outputs)


batching.primitive_batchers[kernel_p] = _map


def _no_derivative(*_: Any, program: Program, **params: Any) -> NoReturn:
    raise SafetyError(
        f"`{program.name}` is a kernel, and has no derivative of its own.",
        program.source.line,
        "Wrap the call in `jax.custom_vjp`, and give it a backward kernel with `.defvjp(forward, backward)`.",
    )


def _differentiate(
    primals: Sequence[Any], tangents: Sequence[Any], *, program: Program, target: Target | None, emitted: Any
) -> tuple[list[Any], list[Any]]:
    """The outputs come from a call of their own, so that `jacfwd` and `linearize` see that no tangent reaches them."""
    varying = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    both = (program.tangents and program.tangents(varying)) or _no_derivative(program=program)
    plan(both, on_device=False)
    outputs = _bind(program, target, primals)
    found = iter(_bind(both, target, [*primals, *compress(tangents, varying)])[len(outputs) :])
    return outputs, [next(found) if is_float(x.dtype) else ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]


ad.primitive_jvps[kernel_p] = _differentiate
ad.primitive_transposes[kernel_p] = _no_derivative


def lower(call: Callable[..., Any], arguments: Sequence[Any], target: Target) -> jax.stages.Lowered:
    """Lowers a function of kernels for a target, with no device."""
    return jax.jit(call).trace(*arguments).lower(lowering_platforms=(PLATFORMS.get(target.name, "cpu"),))
