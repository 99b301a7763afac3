"""The options of `safe_kernel`, checked against the kernel's signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from safepallas.checks.faults import check_names
from safepallas.errors import Line, RefTypeError, ShapeError, listing
from safepallas.grid import checked_block
from safepallas.ir.program import Space
from safepallas.refs import Scratch, SmemIn
from safepallas.typed.signature import Parameter, Signature


@dataclass(frozen=True)
class Options:
    block: dict[str, int | None] | None
    """None asks for automatic blocks."""
    sequential: tuple[str, ...]
    init: dict[str, Any]
    window: dict[str, dict[str, Callable[..., Any]]]
    steps: dict[str, Callable[..., Any]]
    dtype: dict[str, Any]
    unchecked: frozenset[str]
    line: Line | None


def wanted_names(signature: Signature, function: Callable[..., Any]) -> list[str]:
    """The names that a `window` or `steps` function is given: those with no default, tables and static parameters."""
    tables = (name for name, ref in signature.refs.items() if ref.kind is SmemIn)
    own = {*tables, *signature.statics} - {*getattr(function, "keywords", ()), *signature.axes}
    return [p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty or p.name in own]


def _refs(
    signature: Signature, option: str, given: Any, fits: Callable[[Parameter], bool], wanted: str, line: Line | None
) -> dict[str, Any]:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise ShapeError(f"`{option}` is {given!r}.", line, "It is a dict keyed by the names of refs.")
    suitable = [name for name, ref in signature.refs.items() if fits(ref)]
    for name in given:
        if name not in suitable:
            error, problem = (
                (RefTypeError, f"is not {wanted}")
                if name in signature.refs
                else (ShapeError, "is not a ref of this kernel")
            )
            raise error(f"`{option}` names `{name}`, which {problem}.", line, f"It can name {listing(suitable)}.")
    return dict(given)


def _check_function(signature: Signature, what: str, function: Any, tiled: Iterable[str], line: Line | None) -> None:
    if not callable(function):
        raise ShapeError(
            f"{what} is {function!r}.", line, "Give a function of program ids, tables and static parameters, by name."
        )
    tables = [name for name, ref in signature.refs.items() if ref.kind is SmemIn]
    known = [*tiled, *tables, *signature.statics, "block"]
    unnamed = [axis for axis in tiled if not axis.lstrip("*").isidentifier()]
    for name in wanted_names(signature, function):
        if name not in known and signature.spelled(name) not in known:
            raise ShapeError(
                f"{what} takes `{name}`, which is no tiled axis, table or static parameter.",
                line,
                f"It can take {listing(x for x in known if x not in unnamed)}.",
                *(f'A window gets the id of `{axis}` from `sp.program_id("{axis}")`.' for axis in unnamed),
            )


def read_options(signature: Signature, given: Mapping[str, Any], line: Line | None) -> Options:
    spell, block = signature.spelled, given.get("block")
    if block is not None:
        block = checked_block(
            {spell(axis): size for axis, size in block.items()} if isinstance(block, Mapping) else block,
            signature.axes,
            line,
        )
    batches = [
        axis
        for ref in signature.refs.values()
        if ref.kind.space is Space.BLOCK
        for axis in ref.axes
        if axis.startswith("*")
    ]
    tiled = list(dict.fromkeys((*batches, *(block or ()))))

    def axes(option: str, names: Iterable[str]) -> list[str]:
        for axis in (spelled := [spell(name) for name in names]):
            if axis not in tiled:
                raise ShapeError(
                    f"`{option}` names `{axis}`, which `block` does not tile.", line, f"It tiles {listing(tiled)}."
                )
        return spelled

    sequential, steps = given.get("sequential") or (), given.get("steps") or {}
    if not isinstance(sequential, Iterable):
        raise ShapeError(f"`sequential` is {sequential!r}.", line, 'It lists axes, as in `sequential=("N",)`.')
    if not isinstance(steps, Mapping):
        raise ShapeError(f"`steps` is {steps!r}.", line, 'It is a dict keyed by axes, as in `steps={"T": reversed}`.')
    steps = dict(zip(axes("steps", steps), steps.values()))
    for axis, function in steps.items():
        if function is not reversed:
            _check_function(
                signature, f"the `steps` of `{axis}`", function, [other for other in tiled if other != axis], line
            )
    is_blocked = lambda ref: ref.kind.space is Space.BLOCK and ref.kind is not Scratch
    window = _refs(signature, "window", given.get("window"), is_blocked, "an `In`, `Out` or `InOut`", line)
    for name, placed in window.items():
        if not isinstance(placed, Mapping):
            raise ShapeError(f"the `window` of `{name}` is {placed!r}.", line, "It maps axis names to functions.")
        window[name] = {spell(axis): function for axis, function in placed.items()}
        for axis, function in window[name].items():
            if axis not in signature.refs[name].axes:
                raise ShapeError(
                    f"`window` places `{name}` along `{axis}`, which it does not have.",
                    line,
                    f"Its axes are {listing(signature.refs[name].axes)}.",
                )
            _check_function(signature, f"the `window` of `{name}` along `{axis}`", function, tiled, line)
    fresh = lambda ref: not ref.kind.passed
    dtype = _refs(signature, "dtype", given.get("dtype"), fresh, "an output or a scratch that starts empty", line)
    for name, value in dtype.items():
        try:
            dtype[name] = np.dtype("" if value is None else value)  # NumPy reads None as float64
        except TypeError:
            raise RefTypeError(
                f"the `dtype` of `{name}` is {value!r}.", line, "Give a dtype, such as `jnp.float32`."
            ) from None
    return Options(
        block=block,
        sequential=tuple(axes("sequential", [sequential] if isinstance(sequential, str) else sequential)),
        init=_refs(signature, "init", given.get("init"), fresh, "an output or a scratch that starts empty", line),
        window=window,
        steps=steps,
        dtype=dtype,
        unchecked=check_names(given.get("unchecked") or (), line),
        line=line,
    )
