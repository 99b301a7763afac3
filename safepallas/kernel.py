"""`safe_kernel`: a kernel from an annotated function."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import jax
import numpy as np

from safepallas import _jax, dispatch
from safepallas.eager.calls import Deferred, require_values
from safepallas.errors import RefTypeError, SafetyError, listing, user_facing
from safepallas.ir.program import Program
from safepallas.ir.source import calling_line
from safepallas.report import Report, explain
from safepallas.targets import Target
from safepallas.typed.binding import Binding, bind, number_dtype
from safepallas.typed.building import Building
from safepallas.typed.options import Options, read_options
from safepallas.typed.signature import Parameter, Signature
from safepallas.typed.widths import mark_widths

_Types = tuple[tuple[str, Any, Any], ...]
_Statics = tuple[tuple[str, type, Any], ...]


class KernelOptions(TypedDict, total=False):
    """What `safe_kernel` and `Kernel.replace` take. `docs/api.md` describes each."""

    block: Mapping[str, int | None] | None
    sequential: Iterable[str]
    init: Mapping[str, Any]
    window: Mapping[str, Mapping[str, Callable[..., Any]]]
    steps: Mapping[str, Callable[..., Any]]
    dtype: Mapping[str, Any]
    unchecked: Iterable[str]


def _as_array(ref: Parameter, x: Any) -> Any:
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        if _jax.is_key(x.dtype):
            remedy = "Pass `jax.random.key_data(key)`, and call `jax.random.wrap_key_data` in the body."
            raise RefTypeError(f"`{ref.name}` is given a {x.dtype}.", calling_line(), remedy)
        if (
            isinstance(x, jax.core.Tracer) and jax.typeof(x).weak_type and not x.shape
        ):  # a Python number that `jit` traced
            return x.astype(number_dtype(ref, np.zeros((), x.dtype).item()))
        return x
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm":
        return np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
    if isinstance(x, int | float | complex):
        try:
            return np.array(x, number_dtype(ref, x))
        except OverflowError as error:
            raise RefTypeError(
                f"`{ref.name}` cannot hold its argument: {error}.", calling_line(), "Annotate a wider dtype."
            ) from None
    remedy = f"Annotate it as optional: `{ref.name}: ... | None`." if x is None else "Pass a JAX or NumPy array."
    raise RefTypeError(
        f"`{ref.name}` is given {'None' if x is None else f'a {type(x).__name__}'}.", calling_line(), remedy
    )


class Kernel:
    """Call it with its inputs and static parameters. It returns its one output, or a tuple of several."""

    def __init__(
        self, function: Callable[..., None], options: KernelOptions, signature: Signature | None = None
    ) -> None:
        if unknown := options.keys() - KernelOptions.__annotations__.keys():
            raise SafetyError(
                f"there is no option {listing(sorted(unknown))}.",
                calling_line(),
                f"The options are {listing(KernelOptions.__annotations__)}.",
            )
        functools.update_wrapper(self, function, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]
        self.function, self.signature = function, signature or Signature(function)
        self.__signature__ = self.signature.public
        self.given, self.options = options, read_options(self.signature, options, calling_line())
        self.target: Target | None = None
        self._launch = functools.lru_cache(maxsize=256)(self._prepare)

    def __repr__(self) -> str:
        return f"<safe_kernel {self.signature.name}{self.signature.public}>"

    def _building(self, binding: Binding, options: Options) -> tuple[Building, Program]:
        building = Building(self.function, self.signature, options, binding)
        program, grid = building.build(), building.grid

        def retrace() -> Program | None:
            wider = {axis: 3 * size if size and grid.is_ragged(axis) else size for axis, size in grid.block.items()}
            try:
                return Building(self.function, self.signature, replace(options, block=wider), binding).build()
            except Exception:  # the body holds the width as a literal, in a reshape or an assert
                return None

        return building, mark_widths(program, retrace)

    def _bind(self, types: _Types, statics: _Statics) -> Binding:
        inputs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in types}
        return bind(self.signature, inputs, {name: value for name, _, value in statics}, self.options.dtype)

    def _prepare(self, types: _Types, statics: _Statics, context: Any) -> dispatch.Launch:
        building, program = self._building(self._bind(types, statics), self.options)
        return dispatch.Launch(replace(program, automatic=self.options.block is None), building.before, building.after)

    def _read_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[_Types, _Statics, list[Any]]:
        signature = self.signature
        try:
            call = signature.public.bind(*args, **kwargs)
        except TypeError as error:
            raise SafetyError(
                f"this call does not fit `{signature.name}`: {error}.",
                calling_line(),
                f"It takes {listing(signature.public.parameters)}; outputs are returned.",
            ) from None
        call.apply_defaults()
        values = call.arguments
        arrays = {
            ref.name: _as_array(ref, values[ref.name])
            for ref in signature.inputs
            if values[ref.name] is not None or not ref.optional
        }
        statics = tuple((name, type(values[name]), values[name]) for name in signature.statics)
        for name, _, value in statics:
            if isinstance(value, jax.Array) or type(value).__hash__ is None:
                remedy = (
                    "Pass a hashable Python value (under `jit`, list it in `static_argnames`), or make it an `SmemIn`."
                )
                raise RefTypeError(
                    f"static parameter `{name}` is given a {type(value).__name__}.", calling_line(), remedy
                )
        dispatch.require_static_shapes(signature.name, list(arrays.values()))
        return tuple((name, x.shape, x.dtype) for name, x in arrays.items()), statics, list(arrays.values())

    def prepared(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dispatch.Launch, list[Any]]:
        """The checked launch for a call, and the call's arrays."""
        types, statics, arrays = self._read_call(args, kwargs)
        return self._launch(types, statics, dispatch.tracing_options()), arrays

    @user_facing
    def eagerly(self, *args: Any, **kwargs: Any) -> Any:
        """The call, with the body run as Python for each program, for `print` and debuggers. It skips most checks."""
        types, statics, arrays = self._read_call(args, kwargs)
        require_values(self.signature.name, arrays)
        return Deferred(self.function, self.signature, self.options, self._bind(types, statics)).run(arrays)

    @user_facing
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        launch, arrays = self.prepared(args, kwargs)
        return launch(arrays, self.target)

    @user_facing
    def on(self, target: str, *, chip: str | None = None) -> Kernel:
        """The kernel fixed to "cpu", "tpu", "gpu", "tpu-interpret" or "gpu-interpret". `chip` names a kind of TPU."""
        fixed = copy.copy(self)
        fixed.target = Target(target, chip)
        return fixed

    @user_facing
    def replace(self, **options: Unpack[KernelOptions]) -> Kernel:
        """The kernel with some options changed. `block` changes the axes that it names, and keeps the others."""
        if isinstance(block := options.get("block"), Mapping):
            options["block"] = {
                **(self.options.block or {}),
                **{self.signature.spelled(a): n for a, n in block.items()},
            }
        changed = Kernel(self.function, {**self.given, **options}, self.signature)
        changed.target = self.target
        return changed

    def _chosen(self, target: str | None, chip: str | None) -> Target:
        own = self.target or Target.of(jax.default_backend())
        return Target(target or own.name, chip or own.chip)

    @user_facing
    def explain(self, *args: Any, target: str | None = None, chip: str | None = None, **kwargs: Any) -> Report:
        """The grid, edges, derived masks, run-time checks and memory of a call. It takes what `lower` takes."""
        return explain(self.prepared(args, kwargs)[0].program, self._chosen(target, chip))

    @user_facing
    def lower(
        self, *args: Any, target: str | None = None, chip: str | None = None, **kwargs: Any
    ) -> jax.stages.Lowered:
        """Checks and lowers a call, with no device. The arguments may be `jax.ShapeDtypeStruct`s."""
        (launch, arrays), chosen = self.prepared(args, kwargs), self._chosen(target, chip)
        return dispatch.lower(lambda *arrays: launch(arrays, chosen), arrays, chosen)


@overload
def safe_kernel(function: Callable[..., None], /, **options: Unpack[KernelOptions]) -> Kernel: ...
@overload
def safe_kernel(**options: Unpack[KernelOptions]) -> Callable[[Callable[..., None]], Kernel]: ...
@user_facing
def safe_kernel(function: Callable[..., None] | None = None, /, **options: Unpack[KernelOptions]) -> Any:
    """Makes a kernel from a function whose parameters are annotated refs. A decorator, with or without options."""
    return Kernel(function, options) if function else user_facing(functools.partial(Kernel, options=options))
