"""Checks a kernel against a reference function, on shapes drawn to fall on and around the edges of its blocks.

It needs hypothesis: `pip install "safepallas[test]"`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from safepallas.errors import SafetyError, ShapeError, listing, user_facing
from safepallas.grid import names_in
from safepallas.ir.source import calling_line
from safepallas.kernel import Kernel
from safepallas.targets import Target
from safepallas.typed.binding import allows, default_dtype
from safepallas.typed.signature import Dim

__all__ = ["check_kernel"]

Choices = dict[str, Any]
"""One example: the size of each axis, and whether each broadcast or optional input is cut down."""
_UNTILED = (1, 2, 3, 7, 8, 9, 127, 128, 129)
_BATCHES = ((), (1,), (2,), (3,), (2, 3))
_DTYPES = (np.float32, np.int32, np.uint32, np.bool_, np.complex64)


@dataclass(frozen=True)
class _Input:
    name: str
    dims: tuple[Dim, ...]
    dtype: Any
    optional: bool = False


def _edge_sizes(block: int) -> tuple[int, ...]:
    return tuple(sorted({1, 2, 3, *(count * block + off for count in (1, 2) for off in (-1, 0, 1)), 3 * block} - {0}))


def _random(rng: np.random.Generator, shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Mostly negative, so that padding read as zero would change a maximum."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return rng.integers(max(limits.min, -20), min(limits.max, 5), shape, endpoint=True)
    values = rng.uniform(-2, 0.5, shape)
    return values > -0.5 if dtype == np.bool_ else values


def _difference(got: Any, wanted: Any, tolerance: float | None) -> str | None:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, and the reference gives {wanted.shape}"
    if jnp.issubdtype(got.dtype, jnp.inexact):
        roundings = 1000 if got.dtype.itemsize >= 4 else 4  # narrow floats are as a rule accumulated in 32 bits
        tolerance = roundings * float(jnp.finfo(got.dtype).eps) if tolerance is None else tolerance
        wide = got.astype(np.complex128), wanted.astype(np.complex128)
        scale = np.abs(wide[1][np.isfinite(wide[1])]).max(initial=0)  # a sum may cancel to far less than its terms
        wrong = np.asarray(~np.isclose(*wide, rtol=0, atol=tolerance * (scale or 1), equal_nan=True))
    else:
        wrong = np.asarray(got != wanted)
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return f"differs in {wrong.sum()} of {wrong.size} lanes. At {list(first)} it is {got[first]}, not {wanted[first]}"


@dataclass
class _Search:
    make: Callable[..., Any]
    """Takes the arrays, and returns what to call with them."""
    reference: Callable[..., Any]
    refs: list[_Input]
    others: list[Dim]
    """The axes of outputs and scratch, which must not come out empty either."""
    static: Mapping[str, Any]
    inputs: Mapping[str, Callable[..., Any]]
    targets: Sequence[str]
    lower_for: Sequence[str]
    tolerance: float | None

    def domains(self, block: Mapping[str, int | None], fixed: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
        """What each choice is drawn from, simplest first."""
        found: dict[str, Sequence[Any]] = {}
        for ref in self.refs:
            for dim in ref.dims:
                for name in [dim.axis] if dim.is_variadic else sorted(names_in(dim.axis) - self.static.keys()):
                    tile = next((size or 1 for axis, size in block.items() if name in names_in(axis)), None)
                    found[name] = _BATCHES if dim.is_variadic else _edge_sizes(tile) if tile else _UNTILED
                found |= {f"{ref.name} broadcasts {dim.axis}": (False, True)} if dim.broadcast else {}
            found |= {f"{ref.name} is None": (False, True)} if ref.optional else {}
        for name, sizes in fixed.items():
            if (axis := name if name in found else f"*{name}") not in found:
                raise ShapeError(f"`sizes` names `{name}`.", calling_line(), f"It can name {listing(found)}.")
            found[axis] = [sizes] if isinstance(sizes, int) else sizes
        return found

    def _sizes(self, dim: Dim, choices: Choices) -> tuple[int, ...]:
        if dim.is_variadic:
            return tuple(choices.get(dim.axis, ()))
        expression = eval(f"f{dim.axis!r}", dict(self.static))  # as jaxtyping reads `{parameter}`
        return (eval(expression, {**self.static, **choices}),)

    def is_possible(self, choices: Choices) -> bool:
        dims = (*(dim for ref in self.refs for dim in ref.dims), *self.others)
        return all(size > 0 or choices.get(dim.axis) == 0 for dim in dims for size in self._sizes(dim, choices))

    def _array(self, ref: _Input, choices: Choices, rng: np.random.Generator) -> np.ndarray | None:
        if choices.get(f"{ref.name} is None"):
            return None
        cut = lambda dim: choices.get(f"{ref.name} broadcasts {dim.axis}")
        shape = tuple(1 if cut(dim) else size for dim in ref.dims for size in self._sizes(dim, choices))
        made = self.inputs[ref.name](rng, shape, choices) if ref.name in self.inputs else _random(rng, shape, ref.dtype)
        return np.asarray(made).astype(ref.dtype)

    def failure(self, choices: Choices) -> str | None:
        rng = np.random.default_rng(0)
        arrays = [self._array(ref, choices, rng) for ref in self.refs]
        wanted = jax.tree.leaves(self.reference(*arrays, **self.static))
        shapes = ", ".join(
            f"{r.name}: {x if x is None else f'{x.dtype}{list(x.shape)}'}" for r, x in zip(self.refs, arrays)
        )
        for target in (*self.targets, *self.lower_for):
            try:
                kernel = self.make(*arrays).on(target)
                if target not in self.targets:
                    kernel.lower(*arrays, **self.static)
                    continue
                got = jax.tree.leaves(kernel(*arrays, **self.static))
            except SafetyError as error:
                return f"With {shapes}, on {target!r}:\n{type(error).__name__}: {error}"
            if len(got) != len(wanted):
                return f"The kernel has {len(got)} outputs, and the reference has {len(wanted)}."
            for number, pair in enumerate(zip(got, wanted)):
                if text := _difference(*pair, self.tolerance):
                    return f"With {shapes}, on {target!r}:\noutput {number} {text}."
        return None

    def find(self, domains: Mapping[str, Sequence[Any]], examples: int) -> Choices | None:
        """An example that fails. The first tried is ragged, with three blocks along each tiled axis."""
        failed: list[Choices] = []
        tried = 0

        @hypothesis.settings(
            max_examples=examples,
            phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
            derandomize=True,
            deadline=None,
            database=None,
        )
        @hypothesis.given(st.fixed_dictionaries({key: st.sampled_from(own) for key, own in domains.items()}))
        @hypothesis.example({key: own[max(len(own) - 2, 0)] for key, own in domains.items()})
        def attempt(choices: Choices) -> None:
            nonlocal tried
            hypothesis.assume(self.is_possible(choices))
            tried += 1
            if not failed and self.failure(choices):
                failed.append(choices)

        try:
            attempt()
        except hypothesis.errors.Unsatisfiable:
            if not tried:
                raise ShapeError("every drawn shape has an empty axis.", calling_line(), "Pass `sizes`.") from None
        return failed[0] if failed else None

    def shrink(self, choices: Choices, domains: Mapping[str, Sequence[Any]], fixed: Iterable[str]) -> Choices:
        """Each try compiles a kernel, so this bisects one axis at a time where hypothesis would make hundreds."""
        results: dict[tuple[Any, ...], bool] = {}

        def fails(key: str, value: Any) -> bool:
            trial = choices | {key: value}
            if (seen := tuple(trial.values())) not in results:
                results[seen] = self.is_possible(trial) and self.failure(trial) is not None
            return results[seen]

        before = None
        while before != (before := dict(choices)):
            for key, own in domains.items():
                simpler = [x for x in own if x < choices[key]]
                choices[key] = next((x for x in simpler if fails(key, x)), choices[key])
                if key not in fixed and type(choices[key]) is int:
                    good = max((x for x in simpler if x < choices[key]), default=0)
                    while (middle := (good + choices[key]) // 2) > good:
                        good, choices[key] = (good, middle) if fails(key, middle) else (middle, choices[key])
        return choices


@user_facing
def check_kernel(
    kernel: Kernel | Callable[..., Any],
    reference: Callable[..., Any],
    *,
    targets: Sequence[str] = ("cpu",),
    lower_for: Sequence[str] = (),
    sizes: Mapping[str, int | Sequence[Any]] | None = None,
    static: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Callable[[np.random.Generator, tuple[int, ...], Mapping[str, Any]], Any]] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    examples: int = 15,
    shapes: Mapping[str, str] | None = None,
    block: Mapping[str, int | None] | None = None,
) -> None:
    """Raises `AssertionError`, with the smallest shape found to fail, unless the kernel agrees with `reference`.

    `kernel` is a typed kernel, or a function from the arrays to a `pallas_call`, whose `shapes` and `block` must then
    be given. `docs/debugging.md` describes the options.
    """
    __tracebackhide__ = True
    dtypes, inputs, sizes = dtypes or {}, inputs or {}, sizes or {}
    targets, lower_for = ([own] if isinstance(own, str) else list(own) for own in (targets, lower_for))
    for name in (*targets, *lower_for):
        Target(name)
    if isinstance(kernel, Kernel):
        signature, block = kernel.signature, block or kernel.options.block
        defaults = {name: p.default for name, p in signature.statics.items() if p.default is not p.empty}
        if missing := signature.statics.keys() - (static := {**defaults, **(static or {})}).keys():
            raise SafetyError(f"nothing gives {listing(sorted(missing))}.", calling_line(), "Pass it in `static`.")
        usual = lambda ref: default_dtype(ref) or next((own for own in _DTYPES if allows(ref, own)), np.float32)
        refs = [_Input(r.name, r.dims, dtypes.get(r.name, usual(r)), r.optional) for r in signature.inputs]
        others = [dim for ref in signature.refs.values() if not ref.kind.passed for dim in ref.dims]
    elif shapes is None:
        remedy = 'Name the axes of each argument, as in `shapes={"a": "M K", "b": "K N"}`.'
        raise ShapeError("this is not a typed kernel, so it has no annotations to draw from.", calling_line(), remedy)
    else:
        parsed = {name: tuple(map(Dim.parse, axes.split())) for name, axes in shapes.items()}
        refs, others = [_Input(name, dims, dtypes.get(name, np.float32)) for name, dims in parsed.items()], []
    if unknown := {*inputs, *dtypes} - {ref.name for ref in refs}:
        names = listing(ref.name for ref in refs)
        raise ShapeError(f"there is no input {listing(sorted(unknown))}.", calling_line(), f"The inputs are {names}.")
    make = (lambda *_: kernel) if isinstance(kernel, Kernel) else kernel
    search = _Search(make, reference, refs, others, static or {}, inputs, targets, lower_for, tolerance)
    domains = search.domains(block or {}, sizes)
    if (failing := search.find(domains, examples)) is not None:
        smallest = search.shrink(failing, domains, sizes)
        where = ", ".join(key if own is True else f"{key}={own}" for key, own in smallest.items() if own is not False)
        name = getattr(kernel, "__name__", "the kernel")
        raise AssertionError(f"`{name}` fails{f' at {where}' if where else ''}.\n{search.failure(smallest)}")
