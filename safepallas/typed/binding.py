"""Matches a call's arguments to the annotations: finds the size of every axis, and the shape and dtype of every ref."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from beartype import BeartypeConf
from beartype.door import is_bearable

from safepallas.errors import RefTypeError, SafetyError, ShapeError, listing
from safepallas.grid import names_in
from safepallas.ir.program import Shape
from safepallas.ir.source import calling_line
from safepallas.typed.signature import ANONYMOUS, Dim, Parameter, Signature

_NUMBERS = BeartypeConf(is_pep484_tower=True)
_DEFAULT_DTYPES = (np.float32, np.int32, np.uint32, np.bool_, np.complex64)


@dataclass(frozen=True)
class Binding:
    sizes: dict[str, int]
    """Of every axis. That of a `*batch` is the product of its dimensions."""
    batches: dict[str, Shape]
    dims: dict[str, list[tuple[Dim, Shape]]]
    """For each ref that is present, the dimensions behind each entry of its annotation."""
    dtypes: dict[str, np.dtype]
    statics: Mapping[str, Any]

    def shape(self, name: str) -> Shape:
        return tuple(size for _, sizes in self.dims[name] for size in sizes)


def allows(ref: Parameter, dtype: Any) -> bool:
    return is_bearable(jax.ShapeDtypeStruct((), dtype), ref.annotation.dtype[Any, "..."])


def default_dtype(ref: Parameter) -> np.dtype | None:
    """The annotation's dtype, if it allows only one."""
    names = ref.annotation.dtypes
    return (
        np.dtype(getattr(jax.numpy, names[0]))
        if isinstance(names, tuple) and len({name.rstrip("_") for name in names}) == 1
        else None
    )


def _split(ref: Parameter, shape: Shape) -> list[tuple[Dim, Shape]]:
    variadic = any(dim.is_variadic for dim in ref.dims)
    spare = len(shape) - len(ref.dims) + variadic
    if spare < 0 or (spare and not variadic):
        wanted = f"{'at least ' * variadic}{len(ref.dims) - variadic}"
        raise ShapeError(
            f"`{ref.name}` has {len(shape)} dimensions, and {ref} wants {wanted}.",
            calling_line(),
            f"Its shape is {shape}. Reshape it, or change the annotation at {ref.line}",
        )
    remaining = iter(shape)
    return [(dim, tuple(next(remaining) for _ in range(spare if dim.is_variadic else 1))) for dim in ref.dims]


class _Sizes:
    def __init__(self, statics: Mapping[str, Any]) -> None:
        self.statics = statics
        self.found: dict[str, tuple[Shape, str]] = {}
        """The dimensions of each axis, and what says so."""

    def learn(self, ref: Parameter, dim: Dim, sizes: Shape, shape: Shape) -> None:
        known, reason = self.found.setdefault(dim.axis, (sizes, f"`{ref.name}`"))
        try:
            agrees = sizes == known or (dim.broadcast and np.broadcast_shapes(sizes, known) == known)
        except ValueError:
            agrees = False
        if not agrees:
            show = lambda sizes: sizes if dim.is_variadic else sizes[0]
            raise ShapeError(
                f"axis `{dim.axis}` is {show(sizes)} in `{ref.name}`, and {show(known)} in {reason}.",
                calling_line(),
                f"`{ref.name}` has shape {shape}, and is annotated {ref} at {ref.line and ref.line.place}.",
                "Make the sizes agree, or give the axes different names.",
            )

    def compute(self, ref: Parameter, axis: str) -> Shape:
        if axis not in self.found:
            known = {name: sizes[0] for name, (sizes, _) in self.found.items() if name.isidentifier()}
            try:
                expression = eval(f"f{axis!r}", dict(self.statics))  # as jaxtyping reads `{parameter}`
                size = eval(expression, {**self.statics, **known})
            except NameError, SyntaxError:
                missing = listing(sorted(names_in(axis) - known.keys() - self.statics.keys()) or [axis])
                raise ShapeError(
                    f"nothing gives the size of {missing}, in {ref}.",
                    ref.line,
                    "Use an axis of an input, or add a keyword-only parameter of that name.",
                ) from None
            except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
                summary = f"axis `{axis}` of `{ref.name}` cannot be computed: {error}."
                raise ShapeError(summary, calling_line(), f"Change the arguments, or {ref}.") from None
            if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 0:
                raise ShapeError(
                    f"axis `{axis}` of `{ref.name}` comes to {size!r}.",
                    calling_line(),
                    "A size is an int that is not negative.",
                )
            self.found[axis] = (int(size),), "the annotation"
        return self.found[axis][0]


def _dtype(ref: Parameter, given: Mapping[str, np.dtype], chosen: Any) -> np.dtype:
    if chosen is not None and not allows(ref, chosen):
        raise RefTypeError(
            f"`dtype` makes `{ref.name}` {np.dtype(chosen)}, which {ref} does not allow.",
            ref.line,
            "Widen the annotation, or drop it from `dtype`.",
        )
    dtype = chosen if chosen is not None else default_dtype(ref)
    dtype = next((own for own in given.values() if allows(ref, own)), None) if dtype is None else np.dtype(dtype)
    if dtype is None:
        raise RefTypeError(
            f"no input gives a dtype for {ref}.",
            ref.line,
            f'Name one, as in `Float32` or `Int32`, or pass `dtype={{"{ref.name}": ...}}`.',
        )
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise RefTypeError(
            f"`{ref.name}` is {dtype}, and JAX has 64-bit types turned off.",
            ref.line,
            "Set `jax_enable_x64`, or use 32 bits.",
        )
    return dtype


def number_dtype(ref: Parameter, number: Any) -> np.dtype:
    """The dtype that a Python number takes when it is passed for a ref."""
    own = jax.typeof(number if isinstance(number, bool | float | complex) else 0).dtype
    exact = default_dtype(ref)
    wider = (
        np.dtype(d)
        for d in (*([] if exact is None else [exact]), own, *_DEFAULT_DTYPES)
        if np.can_cast(own, d, "same_kind") or isinstance(number, int)
    )
    return next((dtype for dtype in wider if allows(ref, dtype)), own)


def bind(
    signature: Signature, types: Mapping[str, Any], statics: Mapping[str, Any], dtypes: Mapping[str, Any]
) -> Binding:
    """`types` has the shape and dtype of each input that is present."""
    for name, value in statics.items():
        hint = signature.statics[name].annotation
        if hint is not signature.public.empty and not is_bearable(
            value.item() if isinstance(value, np.generic) else value, hint, conf=_NUMBERS
        ):
            raise SafetyError(
                f"static parameter `{name}` is {value!r}, and is annotated `{getattr(hint, '__name__', hint)}`.",
                calling_line(),
                "Pass a value of that type.",
            )
    present = [ref for ref in signature.inputs if ref.name in types]
    dims = {ref.name: _split(ref, types[ref.name].shape) for ref in present}
    entries = [(ref, dim, sizes) for ref in present for dim, sizes in dims[ref.name] if dim.axis not in ANONYMOUS]
    sizes = _Sizes(statics)
    # Names go first, exact before broadcast and larger before smaller: the other entries are checked against them.
    for ref, dim, own in sorted(
        entries,
        key=lambda e: (
            not e[1].axis.lstrip("*").isidentifier(),
            e[1].broadcast,
            e[1].broadcast and math.prod(e[2]) == 1,
        ),
    ):
        if not dim.axis.lstrip("*").isidentifier():
            sizes.compute(ref, dim.axis)
        elif (
            dim.broadcast
            and dim.axis in sizes.found
            and all(d.broadcast for _, d, _ in entries if d.axis == dim.axis)
            and dim.is_variadic
        ):
            known, reason = sizes.found[dim.axis]
            with contextlib.suppress(ValueError):  # `learn` reports it
                sizes.found[dim.axis] = np.broadcast_shapes(own, known), reason
        sizes.learn(ref, dim, own, types[ref.name].shape)
    for ref in present:
        if not allows(ref, dtype := types[ref.name].dtype):
            raise RefTypeError(
                f"`{ref.name}` has dtype {dtype}, which {ref} does not allow.",
                calling_line(),
                f"Cast it with `.astype`, or change the annotation at {ref.line and ref.line.place}.",
            )
    given = {name: np.dtype(type_.dtype) for name, type_ in types.items()}
    data = {ref.name: given[ref.name] for ref in sorted(present, key=lambda ref: ref.kind.__name__ == "SmemIn")}
    absent = (
        {axis for ref in signature.inputs if ref.name not in types for axis in ref.axes}
        - sizes.found.keys()
        - statics.keys()
    )
    for ref in signature.refs.values():
        if not ref.kind.passed and not (ref.optional and absent & set(ref.axes)):
            dims[ref.name] = [(dim, sizes.compute(ref, dim.axis)) for dim in ref.dims]
            given[ref.name] = _dtype(ref, data, dtypes.get(ref.name))
    found = {axis: own for axis, (own, _) in sizes.found.items()}
    return Binding(
        {axis: math.prod(own) for axis, own in found.items()},
        {a: own for a, own in found.items() if a.startswith("*")},
        dims,
        given,
        statics,
    )
