"""Builds a drafted kernel with safepallas, through either way in."""

import inspect
import linecache

import jax
import jax.numpy as jnp
import jaxtyping
from jax.experimental.pallas import tpu as pltpu

import safepallas as sp
from fuzz import twins


def _store(ref, value):
    ref[...] = jnp.broadcast_to(value, ref.shape).astype(ref.dtype)


def _body(draft, step, is_first, is_last):
    scope = twins.JAX | {
        "sp": sp,
        "step": step,
        "is_first": is_first,
        "is_last": is_last,
        "cast": jnp.astype,
        "everything": lambda ref: ref[...],
        "padded": lambda ref: ref[...],
        "reset": _store,
        "store": _store,
    }
    name = f"seed_{draft.seed}.py"
    linecache.cache[name] = len(draft.source), None, draft.source.splitlines(True), name
    exec(compile(draft.source, name, "exec"), scope)
    return scope["body"]


def _spelled(axis):
    return "*batch" if axis == "batch" else axis


def _functions(sources):
    return {_spelled(axis): eval(source, {"sp": sp}) for axis, source in sources.items()}


def _typed(draft):
    body = _body(draft, sp.program_id, sp.is_first, sp.is_last)
    body.__annotations__ = {
        ref.name: jaxtyping.Shaped[getattr(sp, ref.kind), " ".join(map(_spelled, ref.axes))] for ref in draft.refs
    }
    return sp.safe_kernel(
        body,
        block={_spelled(axis): width for axis, width in draft.block.items()},
        sequential=[_spelled(axis) for axis in draft.sequential],
        init={ref.name: ref.init for ref in draft.refs if ref.init is not None},
        dtype={ref.name: jnp.dtype(ref.dtype) for ref in draft.refs if "In" not in ref.kind},
        window={ref.name: _functions(ref.window) for ref in draft.refs if ref.window},
        steps=_functions(draft.steps),
    )


def raw_order(draft):
    """The inputs as a `pallas_call` takes them: the tables come first."""
    return sorted(draft.inputs, key=lambda ref: ref.is_blocked)


def _raw(draft):
    order, inputs, outputs = list(draft.grid), raw_order(draft), draft.outputs
    tables = [ref.name for ref in inputs if not ref.is_blocked]
    scratch = [ref for ref in draft.refs if ref.kind == "Scratch"]
    step = lambda axis: sp.program_id(order.index(axis))
    body = _body(draft, step, lambda axis: step(axis) == 0, lambda axis: step(axis) == draft.grid[axis] - 1)
    aliases = {inputs.index(ref): outputs.index(ref) for ref in outputs if ref in inputs and draft.seed % 2}

    def kernel(*refs):
        names = [ref.name for ref in (*inputs, *outputs, *scratch)]
        named = dict(zip(names, refs))  # an `InOut` is its output
        for ref in (*outputs, *scratch):
            if ref.init is not None or (ref.kind == "InOut" and not aliases):

                @sp.when(sum(step(axis) for axis in draft.sequential if ref in scratch or axis not in ref.axes) == 0)
                def _(ref=ref):
                    _store(named[ref.name], refs[names.index(ref.name)][...] if ref.init is None else ref.init)

        body(*(named[ref.name] for ref in draft.refs))

    def spec(ref):
        windows = _functions(ref.window)

        def index_map(*given):
            known = dict(zip([*order, *tables], given))
            placed = {a: f(*map(known.get, inspect.signature(f).parameters)) for a, f in windows.items()}
            return tuple((known | placed).get(axis, 0) for axis in ref.axes)

        shape = [None if axis in windows else draft.block.get(axis, draft.sizes[axis]) for axis in ref.axes]
        return sp.BlockSpec(shape, index_map)

    layout = {
        "grid": tuple(draft.grid.values()),
        "in_specs": [spec(ref) for ref in inputs if ref.is_blocked],
        "out_specs": [spec(ref) for ref in outputs],
        "scratch_shapes": [pltpu.VMEM(tuple(draft.widths(ref.axes).values()), jnp.dtype(ref.dtype)) for ref in scratch],
    }
    return sp.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(draft.shape(ref), ref.dtype) for ref in outputs],
        input_output_aliases=aliases,
        **({"grid_spec": pltpu.PrefetchScalarGridSpec(len(tables), **layout)} if tables else layout),
    )


def build(draft):
    return (_typed if draft.typed else _raw)(draft)
