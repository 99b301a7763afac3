"""Every private JAX import, and every difference between the supported versions of JAX."""

import contextlib
import dataclasses
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from types import FrameType
from typing import Any

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import debugging
from jax._src import effects as _effects
from jax._src import mesh as _mesh
from jax._src.callback import emit_python_callback
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.pallas import core as _pallas_core
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import RefIndexer, TransformedRef
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr
lazy from jax._src.pallas.mosaic import core as _tpu_core
lazy from jax._src.pallas.mosaic import lowering as _tpu_lowering

from safepallas.errors import Line

DEFAULT_CHIP = "TPU v5e"


def bind(primitive: Any, inputs: Sequence[Any], params: Mapping[str, Any]) -> Any:
    result = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
    return list(result) if primitive.multiple_results else result


def attributed_to(traceback: Any) -> contextlib.AbstractContextManager[Any]:
    """Operations traced inside carry this traceback, so that a compiler's message names the user's line."""
    return source_info_util.user_context(traceback if hasattr(traceback, "raw_frames") else None)


def allow_in_control_flow(effect: type) -> None:
    for allowed in (_effects.control_flow_allowed_effects, _effects.custom_derivatives_allowed_effects):
        allowed.add_type(effect)
    _effects.remat_allowed_effects.add_type(effect)


def tracing_grid(grid: tuple[int | None, ...]) -> contextlib.AbstractContextManager[Any]:
    """Lets `pl.program_id` be traced outside a `pallas_call`."""
    return _pallas_core.tracing_grid_env(tuple(_pallas_core.dynamic_grid_dim if n is None else n for n in grid), ())


@contextlib.contextmanager
def detached(device: Any = None) -> Iterator[None]:
    """Traces as if outside any mesh or `shard_map`, and on `device`, an `AbstractDevice`, if one is given."""
    setting = _mesh.abstract_mesh_context_manager
    mesh = _mesh.empty_abstract_mesh if device is None else jax.sharding.AbstractMesh((), (), abstract_device=device)
    outer = setting.swap_local(mesh)  # `use_abstract_mesh` refuses to change the size of the mesh
    try:
        with _config._check_vma(False), jax.disable_jit(False):
            yield
    finally:
        setting.set_local(outer)


def jvp_of_body(jaxpr: Any, varying: list[bool]) -> Any:
    """A kernel's jaxpr that takes, after its refs, a tangent for each that varies."""
    return _ad.jvp_jaxpr(ClosedJaxpr(jaxpr, ()), varying, [])[0].jaxpr


def tpu_device(chip: str) -> Any:
    return jax.sharding.AbstractDevice(device_kind=chip, num_cores=1, platform="tpu")


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def fixes_order(eqn: Any) -> bool:
    """Whether a reduction or contraction says in which order it rounds, as it may from 0.12."""
    return eqn.params.get("reduction_order") is not None


def may_revisit(pipeline_mode: Any) -> bool:
    """Whether a block spec asks for its output block to be fetched again when the grid comes back to it."""
    return getattr(getattr(pipeline_mode, "revisit", None), "value", None) == "any"


def semaphore_type(dtype: Any) -> Any:
    """The `pltpu.SemaphoreType` with this dtype, if there is one."""
    return next((kind for kind in pltpu.SemaphoreType if type(kind.dtype) is type(dtype)), None)


def bitcast_to(dtype: Any) -> Callable[[Any], Any]:
    """What `ref.bitcast` does to the contents of a ref."""
    return lambda x: pltpu.bitcast(x, dtype) if x.ndim > 1 else pltpu.bitcast(x[None], dtype)[0]


def argument_names(jaxpr: Any) -> list[str]:
    return [name or "a ref" for name in jaxpr.debug_info.arg_names or ()]


def checked_conditions(eqn: Any, inputs: Sequence[Any]) -> list[tuple[Any, str]]:
    """Whether each check of a `pl.debug_check` has failed, and its message."""
    error = jax.tree.unflatten(eqn.params["err_tree"], inputs)
    messages = [tree.node_data()[1][1] for tree in error._metadata.values()]
    return list(zip(error._pred.values(), messages))


debug_checks_enabled = _pallas_core.debug_checks_enabled
GridSpec = _pallas_core.GridSpec  # no longer public in 0.12


def origin_of(value: Any) -> Any:
    """The equation being traced that made a tracer, with its inputs as `in_tracers`; None if there is none."""
    return getattr(value, "parent", None) if isinstance(value, jax.core.Tracer) else None


def mosaic_tpu_lowers(primitive: Any) -> bool:
    """Whether Pallas has a TensorCore lowering rule for the primitive."""
    return primitive in _tpu_lowering.lowering_rules[_tpu_core.CoreType.TC]


def printed_arguments(eqn: Any, values: Sequence[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The positional and keyword arguments of a `debug_print`, given its traced ones."""
    return debugging.merge_callback_args(eqn.params["in_tree"], values, eqn.params["static_args"])


def is_eager() -> bool:
    """Whether no transformation is tracing."""
    return _core.trace_state_clean()


def platform_of(arguments: Sequence[Any]) -> str:
    """The platform that an eager call on these arrays runs on."""
    for x in arguments:
        if isinstance(x, jax.Array) and x.committed:
            return next(iter(x.devices())).platform
    device = _config.default_device.value
    return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def array_type_like(inputs: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """The type of an array computed from `inputs`: under `shard_map`, it varies wherever any of them does."""
    varying = frozenset().union(*(x.manual_axis_type.varying for x in inputs))
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P(*[None] * len(shape)))
    return jax.core.ShapedArray(
        shape, dtype, sharding=sharding, manual_axis_type=jax.sharding.ManualAxisType(varying=varying)
    )


def without_mesh(ctx: Any) -> Any:
    """A lowering context whose types know nothing of `shard_map`. Call it under `detached`."""
    plain = lambda avals: [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
    return ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))


def can_call_host(ctx: Any, platform: str) -> bool:
    """Host callbacks need the platform's device to lower, and cannot be exported."""
    module = ctx.module_context
    present = {device.platform for device in jax.devices()} | {"cpu"}
    exporting = module.lowering_parameters.for_export or len(module.platforms) > 1
    return not exporting and {"cuda": "gpu"}.get(platform, platform) in present


def call_host_on_every_device(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Sequence[Any]:
    """Lowers a callback with no sharding. `pure_callback` runs on one device, and refuses a partly manual mesh."""
    options = {"has_side_effect": False, "returns_token": False}
    return emit_python_callback(ctx, function, None, operands, ctx.avals_in, ctx.avals_out, **options)[0]  # type: ignore[arg-type]


def lower_per_platform(
    ctx: Any, rules: dict[str, Any], default: Any, effects: Any, values: Sequence[Any], params: Mapping[str, Any]
) -> Any:
    """JAX does this itself, but for a primitive that is not cached it fails on several platforms (0.11.2 to 0.12.2)."""
    ctx.avals_out = list(ctx.avals_out)
    return mlir.lower_per_platform(ctx, "safepallas", rules, default, effects, *values, **params)


def is_in_shard_map(ctx: Any) -> bool:
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def axes_in_lockstep(ctx: Any) -> tuple[Any, ...]:
    """The mesh axes whose devices are sure to reach this point: it is directly in a `shard_map` over them all."""
    owner, context = ir.InsertionPoint.current.block.owner.operation, ctx.module_context.axis_context
    if owner.name != "sdy.manual_computation":
        return ()
    names, own = context.mesh.axis_names, str(owner.attributes["manual_axes"])
    return tuple(names) if all(f'"{name}"' in own for name in names) else ()


class _Handle(_core.Ref):
    """Outside a trace, JAX's own ref lacks the methods that a kernel's refs have."""

    def get(self, idx: Any = ()) -> Any:
        return jax.ref.get(self, idx)

    def swap(self, value: Any, idx: Any = ()) -> Any:
        return jax.ref.swap(self, idx, value)

    set = swap

    @property
    def at(self) -> Any:
        return RefIndexer(self)

    def __getattr__(self, name: str) -> Any:
        if name not in ("T", "bitcast", "reshape", "transpose"):
            raise AttributeError(f"a ref has no attribute {name!r}")
        return getattr(TransformedRef(self, ()), name)


_core.pytype_aval_mappings[_Handle] = _core.pytype_aval_mappings[_core.Ref]


def ref_handle(shape: tuple[int, ...], dtype: Any) -> Any:
    """A ref to hand to an eager body."""
    ref = jax.new_ref(jax.numpy.zeros(shape, dtype))
    return _Handle(ref._aval, ref._refs)


def map_operands(f: Callable[[Any], Any], args: Sequence[Any], params: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """Applies `f` to a primitive's operands, and to each window's start: JAX takes a concrete one for a static."""

    def one(x: Any) -> Any:
        if isinstance(x, NDIndexer):
            return dataclasses.replace(x, indices=tuple(map(one, x.indices)))
        return pl.Slice(f(x.start), x.size, x.stride) if isinstance(x, pl.Slice) else f(x)

    if (key := "tree" if "tree" in params else "args_tree") not in params:
        return list(map(f, args)), params
    first = len(args) - params[key].num_leaves
    indexed = jax.tree.map(
        one, params[key].unflatten(args[first:]), is_leaf=lambda x: isinstance(x, pl.Slice | NDIndexer)
    )
    leaves, tree = jax.tree.flatten(indexed)
    return [*map(f, args[:first]), *leaves], {**params, key: tree}


def returning_refs() -> contextlib.AbstractContextManager[Any]:
    """Lets a traced function return a ref that it has made."""
    return _config.mutable_array_checks(False)


def weakly_typed(x: Any) -> Any:
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def intercepting(rule: Callable[..., Any], function: Callable[..., None], arguments: Sequence[Any]) -> None:
    """Calls the function, sending each op to `rule(primitive, arrays, params)`, under which ops are ordinary."""

    class Intercepting(_core.EvalTrace):
        def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
            with _core.set_current_trace(_core.eval_trace):
                return rule(primitive, args, params)

        def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
            with _core.set_current_trace(self):
                return fun.call_wrapped(*args)

    with jax.disable_jit(), _core.set_current_trace(Intercepting()):
        function(*arguments)


_CARRY_NAMES = {"scan": "carry", "while_loop": "val"}


def _frames_in(file: str, *functions: str) -> list[FrameType]:
    """The running calls of these functions of JAX inside the innermost `intercepting`, outermost first."""
    frames = takewhile(
        lambda frame: frame.f_code is not intercepting.__code__, (f for f, _ in traceback.walk_stack(None))
    )
    return [f for f in frames if f.f_code.co_name in functions and f.f_code.co_filename.endswith(file)][::-1]


def python_loops() -> list[FrameType]:
    """The frames of the loops that `disable_jit` is running in Python."""
    return _frames_in("loops.py", *_CARRY_NAMES)


def carries_of(loop: FrameType) -> list[Any]:
    """The carries of such a loop, or its results once it has ended."""
    return jax.tree.leaves(loop.f_locals.get(_CARRY_NAMES[loop.f_code.co_name]))


def sorting_downwards() -> bool:
    """Whether the running `jnp.sort` or `argsort` is descending, and so will flip its result."""
    return any(frame.f_locals["descending"] for frame in _frames_in("sorting.py", "sort", "argsort"))


def unfiltered_tracebacks() -> contextlib.AbstractContextManager[Any]:
    """Keeps JAX's own frames in tracebacks: their locals say which ref or value an error is about."""
    return _config.traceback_filtering("off")


def tpu_key_kind(dtype: Any) -> str | None:
    """For a key of the TPU's generator: "seeded", or "stateful" for the placeholder of `pltpu.stateful_bits`."""
    return {"key<pl>": "seeded", "key<_pl_stateful>": "stateful"}.get(str(dtype))


def wrapped_key(words: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(words, impl=dtype._impl)


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def defined_at(jaxpr: Any) -> Line | None:
    """The line of the function that a jaxpr was traced from, unless it is JAX's own."""
    info = getattr(jaxpr, "jaxpr", jaxpr).debug_info
    own = info.func_filename and not info.func_filename.startswith(os.path.dirname(_core.__file__))
    return Line(info.func_filename, info.func_lineno) if own else None


def without_sharding(shape: Any) -> Any:
    """An entry of `out_shape`, with nothing left of a mesh."""
    plain = isinstance(shape, jax.ShapeDtypeStruct | jax.Array | jax.core.ShapedArray)
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype) if plain else shape


def forced_tpu_interpreter() -> Any:
    """The parameters that `pltpu.force_tpu_interpret_mode` has set, if any."""
    return _config.pallas_tpu_interpret_mode_context_manager.value
