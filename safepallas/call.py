"""`pallas_call`: existing Pallas kernels, through the same masks and checks as typed ones."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Literal

from safepallas import _jax, dispatch
from safepallas.checks.faults import check_names
from safepallas.eager.calls import require_values, run_raw
from safepallas.errors import ShapeError, TargetError, user_facing
from safepallas.ir.program import Program
from safepallas.ir.source import Source, calling_line
from safepallas.report import Report, explain
from safepallas.targets import Target
from safepallas.trace.failures import translated
from safepallas.trace.memory import Unsupported
from safepallas.trace.tangents import import_with_tangents


def _ref_names(kernel: Callable[..., None], refs: Sequence[Any], named: Mapping[str, Any]) -> list[str]:
    """A name for each ref that the body gets, from its parameters."""
    try:
        bound = inspect.signature(kernel).bind(*refs, **named).arguments
    except TypeError, ValueError:
        bound = {"refs": refs, **named}
    leaves = (
        pair
        for name, tree in bound.items()
        for pair in ((id(x), name + jax.tree_util.keystr(path)) for path, x in jax.tree.leaves_with_path(tree))
    )
    names = dict(leaves)
    return [names[id(ref)] for ref in jax.tree.leaves((refs, named))]


def _key_words(*arrays: Any) -> list[Any]:
    return [jax.random.key_data(x) if _jax.is_key(x.dtype) else x for x in arrays]


class PallasCall:
    """What `pallas_call` returns: call it with the operands."""

    def __init__(
        self,
        kernel: Callable[..., None],
        out_shape: Any,
        options: dict[str, Any],
        interpret: Any,
        unchecked: Iterable[str],
    ):
        self.kernel, self.out_shape, self.options, self.interpret = kernel, out_shape, options, interpret
        self.source = Source(calling_line())
        self.unchecked = check_names(unchecked, self.source.line)
        self.__name__ = options["name"] or getattr(kernel, "__name__", "pallas_call")
        self.target: Target | None = None
        self._launch = functools.lru_cache(maxsize=256)(self._prepare)
        grid = options["grid"] if options["grid_spec"] is None else options["grid_spec"].grid
        self._grid = list(grid) if isinstance(grid, tuple | list) else [grid]
        if any(isinstance(size, int) and size < 0 for size in self._grid):
            raise ShapeError(f"the grid is {tuple(self._grid)}.", self.source.line, "Give sizes that are not negative.")
        self._traced_sizes = [size for size in self._grid if isinstance(size, jax.Array)]

    def _raw(self, kernel: Callable[..., None], sizes: Sequence[Any], interpret: Any = False) -> Callable[..., Any]:
        """JAX's own call, with `sizes` for the traced sizes of the grid."""
        options, remaining = dict(self.options), iter(sizes)
        grid = tuple(next(remaining) if isinstance(size, jax.Array) else size for size in self._grid)
        if options["grid_spec"] is None:
            options["grid"] = grid
        else:
            options["grid_spec"] = copy.copy(options["grid_spec"])
            options["grid_spec"].grid = grid
        out_shape = (
            jax.tree.map(_jax.without_sharding, self.out_shape)
            if not interpret and kernel is not self.kernel
            else self.out_shape
        )
        return pl.pallas_call(kernel, out_shape, interpret=interpret, **options)

    def _import(
        self, kernel: Callable[..., None], tree: Any, types: tuple[tuple[Any, Any], ...]
    ) -> tuple[Program, Callable[..., Any]] | None:
        """The program with this body, and what packs its outputs. None if only JAX itself can run it."""
        names: list[str] = []

        @functools.wraps(self.kernel)
        def body(*refs: Any, **named: Any) -> None:
            names[:] = _ref_names(self.kernel, refs, named)
            return kernel(*refs, **named)

        def call(*leaves: Any) -> Any:
            sizes, operands = jax.tree.unflatten(tree, leaves)
            return self._raw(body, sizes)(*operands)

        try:
            with _jax.detached(_jax.tpu_device(Target("tpu").tpu_chip)), translated(self.source.line):
                jaxpr, result = jax.make_jaxpr(call, return_shape=True)(
                    *(jax.ShapeDtypeStruct(*type_) for type_ in types)
                )
                calls = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "pallas_call"]
                if (
                    len(jaxpr.eqns) != 1
                    or not calls
                    or not calls[0].outvars
                    or any(isinstance(x, Literal) for x in calls[0].invars)
                ):
                    return None
                program = import_with_tangents(calls[0], names, self.source, self.unchecked)
        except Unsupported:
            return None
        return program, functools.partial(jax.tree.unflatten, jax.tree.structure(result))

    def _prepare(self, tree: Any, types: tuple[tuple[Any, Any], ...], context: Any) -> dispatch.Launch | None:
        imported = self._import(self.kernel, tree, types)
        return dispatch.Launch(imported[0], _key_words, imported[1]) if imported else None

    def prepared(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dispatch.Launch | None, list[Any]]:
        """The checked launch for a call, and the call's arrays."""
        leaves, tree = jax.tree.flatten((self._traced_sizes, args))
        arrays = [
            x if isinstance(x, jax.Array | jax.ShapeDtypeStruct | jax.Ref) else np.asarray(x, jax.typeof(x).dtype)
            for x in leaves
        ]
        if any(isinstance(x, jax.Ref) for x in arrays):
            return None, arrays
        dispatch.require_static_shapes(self.__name__, arrays)
        context = dispatch.tracing_options(), _jax.debug_checks_enabled(), Target("tpu").tpu_chip
        return self._launch(tree, tuple((x.shape, x.dtype) for x in arrays), context), arrays

    def _chosen_target(self) -> Target | None:
        interpret = _jax.forced_tpu_interpreter() or self.interpret
        if self.target or not interpret:
            return self.target
        if isinstance(interpret, pltpu.InterpretParams) and "GPU" not in type(interpret).__name__:
            return Target("tpu-interpret", interpreter=interpret)
        return Target("gpu-interpret" if "GPU" in type(interpret).__name__ else "cpu")

    @user_facing
    def __call__(self, *args: Any) -> Any:
        (launch, arrays), target = self.prepared(args, {}), self._chosen_target()
        if launch:
            return launch(arrays, target)
        on_host = target.name not in ("tpu", "gpu") if target else jax.default_backend() == "cpu"
        interpreter = (target and target.interpreter) or pltpu.InterpretParams()
        return self._raw(self.kernel, self._traced_sizes, on_host and interpreter)(*args)

    @user_facing
    def on(self, target: str, *, chip: str | None = None) -> PallasCall:
        """The call fixed to a target, as `Kernel.on` fixes a typed kernel."""
        fixed = copy.copy(self)
        fixed.target = Target(target, chip)
        return fixed

    def _understood[T](self, found: T | None) -> T:
        if found is None:
            summary = f"`{self.__name__}` uses a feature that only JAX can run, so safepallas does not look inside it."
            raise TargetError(summary, self.source.line, "Call it as usual: it is handed to `pl.pallas_call`.")
        return found

    @user_facing
    def eagerly(self, *args: Any) -> Any:
        """The call, with the body run as Python for each program, for `print` and debuggers. It skips some checks."""
        leaves, tree = jax.tree.flatten((self._traced_sizes, args))
        require_values(self.__name__, leaves)
        arrays, names = list(map(jax.numpy.asarray, leaves)), []

        def no_body(*refs: Any, **named: Any) -> None:
            names.extend(jax.tree.unflatten(jax.tree.structure((refs, named)), _ref_names(self.kernel, refs, named)))

        empty, pack = self._understood(self._import(no_body, tree, tuple((x.shape, x.dtype) for x in arrays)))
        return pack(run_raw(empty, self.kernel, names, arrays))

    @user_facing
    def explain(self, *args: Any, target: str | None = None, chip: str | None = None) -> Report:
        """The grid, edges, derived masks, run-time checks and memory of a call. It takes what `lower` takes."""
        own = self._chosen_target() or Target.of(jax.default_backend())
        return explain(
            self._understood(self.prepared(args, {})[0]).program, Target(target or own.name, chip or own.chip)
        )

    @user_facing
    def lower(self, *args: Any, target: str | None = None, chip: str | None = None) -> jax.stages.Lowered:
        """Checks and lowers a call, with no device. The arguments may be `jax.ShapeDtypeStruct`s."""
        own = self._chosen_target() or Target.of(jax.default_backend())
        fixed = self.on(target or own.name, chip=chip or own.chip)
        assert fixed.target
        return dispatch.lower(fixed, args, fixed.target)


@user_facing
def pallas_call(
    kernel: Callable[..., None],
    out_shape: Any,
    *,
    grid_spec: Any = None,
    grid: Any = (),
    in_specs: Any = pl.no_block_spec,
    out_specs: Any = pl.no_block_spec,
    scratch_shapes: Any = (),
    input_output_aliases: Mapping[int, int] | None = None,
    debug: bool = False,
    interpret: Any = False,
    name: str | None = None,
    compiler_params: Any = None,
    cost_estimate: Any = None,
    metadata: dict[str, str] | None = None,
    unchecked: Iterable[str] = (),
) -> PallasCall:
    """Pallas's `pallas_call`, with derived masks and every check. `unchecked` turns off the checks that it names."""
    options = dict(
        grid_spec=grid_spec, grid=grid, in_specs=in_specs, out_specs=out_specs, scratch_shapes=scratch_shapes
    )
    options |= dict(input_output_aliases=dict(input_output_aliases or {}), debug=debug, name=name)
    options |= dict(compiler_params=compiler_params, cost_estimate=cost_estimate, metadata=metadata)
    return PallasCall(kernel, out_shape, options, interpret, unchecked)
