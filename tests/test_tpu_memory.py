"""The TPU back end's accesses and blocks against a NumPy model. Programs built by hand reach every path."""

import os
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Bool, Int32, Shaped

import safepallas as sp
from safepallas import _jax
from safepallas.backends import tpu
from safepallas.backends.tpu import staging
from safepallas.ir.builder import Builder
from safepallas.ir.program import INT, Axis, BlockDim, Buffer, Operand, Program, Space, Span, Var, View, const

CHIP = "TPU v5e"
DTYPES = [np.dtype(dtype) for dtype in (np.float32, np.int32, jnp.bfloat16, np.int8, np.uint16, bool)]
SCALE = int(os.environ.get("SAFEPALLAS_FUZZ", "1"))
"""Multiplies the number of examples."""


def examples(count):
    phases = [Phase.generate]
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=count * SCALE, derandomize=True, phases=phases, **quiet)


def run(program, arguments):
    """Lowers the program, then returns what it gives in the interpreter, on two cores."""

    def call(interpret):
        return jax.jit(lambda *arrays: tpu.run(program, arrays, chip=CHIP, interpret=interpret)[0])

    with _jax.detached(_jax.tpu_device(CHIP)):
        call(False).trace(*arguments).lower(lowering_platforms=("tpu",))
        return list(map(np.asarray, call(pltpu.InterpretParams(num_cores_or_threads=2))(*arguments)))


def filled(rng, shape, dtype):
    """Small whole numbers, which every dtype adds exactly."""
    return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 12, shape)).astype(dtype)


class Kernel:
    """A Program being built, and its arguments."""

    def __init__(self):
        self.b, self.operands, self.arguments, self.results = Builder(), [], [], 0

    def operand(self, array, space=Space.BLOCK, *, given=True, returned=False, **options):
        buffer = Buffer(f"ref{len(self.operands)}", array.shape, array.dtype, space)
        argument, result = len(self.arguments) if given else None, self.results if returned else None
        self.operands.append(Operand.whole(buffer, argument, result, **options))
        self.arguments += [array] * given
        self.results += returned
        return View.of(buffer)

    def value(self, array):
        return self.b.load(self.operand(array))

    def scalar(self, number):
        return self.b.load(self.operand(np.asarray(number, INT), Space.SCALAR, table=True))

    def program(self, axes=()):
        return Program("kernel", tuple(axes), tuple(self.operands), (), tuple(self.b.ops))


def random_view(rng, kernel, buffer):
    """A view, and the position of each of its lanes along each dimension."""
    lanes = [(), (), (), (3,), (2, 2)][rng.integers(5)]
    spans, windows, picks = [], {}, {}
    for dim, length in enumerate(buffer.shape):
        kind = rng.choice(["whole", "pick", "window", "window", "spill", *["array"] * 3 * bool(lanes)])
        stride = int(rng.choice([1, 1, 2, 3]))
        size = int(rng.integers(1, min((length - 1) // stride + 1, 140) + 1))
        reach = (size - 1) * stride + 1
        low, high = {"pick": (0, length - 1), "spill": (1 - reach, length - 1)}.get(kind, (0, length - reach))
        unit = int(rng.choice([1, 8, 128]))
        start = int(rng.integers(-(-low // unit), high // unit + 1)) * unit
        atom = const(start) if rng.random() < 0.3 else kernel.b.mul(kernel.scalar(start // unit), unit)
        if kind == "array":
            picks[dim] = rng.integers(0, min(length, 3), lanes).astype(INT) * (length // 3)
            spans.append(Span(kernel.value(picks[dim]), None))
        elif kind == "pick":
            picks[dim] = np.asarray(start)
            spans.append(Span(atom, None))
        elif kind == "whole":
            windows[dim] = np.arange(length)
            spans.append(Span(const(0), length))
        else:
            windows[dim] = start + stride * np.arange(size)
            spans.append(Span(atom, size, stride, spills=kind == "spill"))
    view = View(buffer, tuple(spans))
    positions = dict(zip(windows, np.ix_(*windows.values())))
    positions |= {dim: pick.reshape(pick.shape + (1,) * len(windows)) for dim, pick in picks.items()}
    return view, [np.broadcast_to(positions[dim], view.shape) for dim in range(len(spans))]


SHAPES = [(), (40,), (2500,), (3072,), (20, 128), (64, 128), (13, 300), (72, 384), (5, 9, 20), (4, 16, 256)]
COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor}


@pytest.mark.parametrize("place", ["block", "register", "scalar", "global"])
@examples(5)
@given(seed=st.integers(0, 2**32))
def test_loads_stores_and_atomics_match_numpy(place, seed):
    rng, kernel = np.random.default_rng([seed, len(place)]), Kernel()
    shapes = [(), (9,), (3, 5)] if place == "scalar" else SHAPES
    dtype, b = DTYPES[rng.integers(len(DTYPES))], kernel.b
    model = filled(rng, shapes[rng.integers(len(shapes))], dtype)
    space = {"scalar": Space.SCALAR, "global": Space.GLOBAL}.get(place, Space.BLOCK)
    whole = target = kernel.operand(model.copy(), space, returned=True)
    if place == "register":
        target = b.alloc(Buffer("register", model.shape, dtype, Space.REGISTER))
        b.store(target, b.load(whole))
    loads = []
    for action in rng.permutation(["load", "store", "atomic"]):
        view, positions = random_view(rng, kernel, target.buffer)
        inside = np.ones(view.shape, bool)
        for position, length in zip(positions, model.shape):
            inside &= (position >= 0) & (position < length)
        mask = inside & (rng.random(view.shape) < rng.choice([0.6, 1.0]))
        atom = const(True, bool) if mask.all() else kernel.value(np.asarray(mask))
        index, flat = np.ravel_multi_index([p[mask] for p in positions], model.shape), model.reshape(-1)
        index, value = np.broadcast_to(index, mask.sum()), filled(rng, view.shape, dtype)
        if action == "load":
            b.store(kernel.operand(value, given=False, returned=True), b.load(view, atom))
            loads.append((mask, flat[index]))
        elif action == "store":
            b.store(view, kernel.value(value), atom)
            flat[index] = value[mask]
        else:
            kind = str(rng.choice(list(COMBINE)[: 3 if jnp.issubdtype(dtype, jnp.floating) else 4]))
            b.store(view, kernel.value(value), atom, "atomic", kind=kind)
            COMBINE[kind].at(flat, index, value[mask])
    if place == "register":
        b.store(whole, b.load(target))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "RESIDENT_BYTES", 0)
        final, *loaded = run(kernel.program(), kernel.arguments)
    np.testing.assert_array_equal(final.astype(float), model.astype(float))
    for actual, (mask, expected) in zip(loaded, loads, strict=True):
        np.testing.assert_array_equal(actual[mask].astype(float), expected.astype(float))


@pytest.mark.parametrize("kind", [sp.InOut, sp.GmemInOut])
@examples(5)
@given(seed=st.integers(0, 2**32))
def test_a_masked_strided_swap_in_a_typed_kernel(kind, seed):
    rng = np.random.default_rng([seed, len(kind.__name__)])
    dtype, shape = DTYPES[rng.integers(len(DTYPES))], [(24, 128), (21, 300), (64, 256)][rng.integers(3)]
    strides = [int(stride) for stride in rng.integers(1, 4, 2)]
    sizes = [int(rng.integers(1, length // stride)) for length, stride in zip(shape, strides)]
    starts = [rng.integers(length - (size - 1) * stride) for length, size, stride in zip(shape, sizes, strides)]

    @sp.safe_kernel(block={})
    def swap(
        at: Int32[sp.SmemIn, "2"],
        new: Shaped[sp.In, "R C"],
        mask: Bool[sp.In, "R #C"],
        x: Shaped[kind, "M N"],
        old: Shaped[sp.InOut, "R C"],
    ):
        window = x.at[tuple(sp.ds(at[dim], sizes[dim], strides[dim]) for dim in range(2))]
        old[...] = window[...]
        window.store(new[...], mask=mask[...])

    x, new = filled(rng, shape, dtype), filled(rng, sizes, dtype)
    mask = rng.random((sizes[0], rng.choice([1, sizes[1]]))) < 0.6
    arguments = np.array(starts, INT), new, mask, x, new
    swap.lower(*arguments, target="tpu")
    result, old = swap.on("tpu-interpret")(*arguments)
    expected = x.copy()
    window = expected[starts[0] :: strides[0], starts[1] :: strides[1]][: sizes[0], : sizes[1]]
    np.testing.assert_array_equal(old, window)
    np.copyto(window, new, where=mask)
    np.testing.assert_array_equal(result, expected)


def random_block(rng, kernel, axis, length, overlaps):
    """A block along one dimension, and where it starts at each of the axis's steps."""
    size = int(rng.choice([1, 8, 10, 128, 130]))
    if not overlaps:
        size = min(size, length // 2)
    kind = rng.choice(["halo", "table", "squeezed"])
    size = 1 if kind == "squeezed" else size
    if kind == "halo" and size > 1:
        unit = max(1, min(size - 2, length // 2)) if overlaps else size
        return BlockDim(size, axis.id, unit, -1), [-1, unit - 1]
    first = int(rng.integers(0, length - (0 if overlaps else size)))
    starts = [int(rng.integers(0 if overlaps else first + size, length)), first]
    table = kernel.operand(np.array(starts, INT), Space.SCALAR, table=True).buffer
    return BlockDim(size, kernel.b.load(View(table, (Span(axis.id, None),))), squeezed=kind == "squeezed"), starts


@pytest.mark.parametrize("writes", [False, True])
@examples(5)
@given(seed=st.integers(0, 2**32))
def test_unaligned_blocks_match_numpy(writes, seed):
    rng, kernel = np.random.default_rng([seed, writes]), Kernel()
    shape = [(700,), (40, 300), (300, 513), (7, 20, 260)][rng.integers(4)]
    dtype, b = DTYPES[rng.integers(4)], kernel.b
    array = filled(rng, shape, dtype)
    axes = [Axis(f"axis{dim}", 2, Var((), INT), parallel=True) for dim in range(len(shape))]
    block, starts = zip(*(random_block(rng, kernel, axis, n, not writes) for axis, n in zip(axes, shape)))
    buffer = Buffer("x", tuple(dim.size for dim in block if not dim.squeezed), dtype, Space.BLOCK)
    kernel.operands.append(Operand(buffer, shape, block, len(kernel.arguments), 0 if writes else None))
    if writes:
        b.store(View.of(buffer), b.add(b.load(View.of(buffer)), 1))
    else:
        seen = Buffer("seen", buffer.shape, dtype, Space.BLOCK)
        place = (*(BlockDim(1, axis.id, squeezed=True) for axis in axes), *(BlockDim(n, unit=n) for n in buffer.shape))
        kernel.operands.append(Operand(seen, (2,) * len(axes) + buffer.shape, place, None, 0))
        b.store(View.of(seen), b.load(View.of(buffer)))
    [result] = run(kernel.program(axes), [*kernel.arguments, array])
    expected = array.copy()
    for ids in product(range(2), repeat=len(axes)):
        corner = [each[step] for each, step in zip(starts, ids)]
        real = tuple(slice(max(start, 0), min(start + dim.size, n)) for start, dim, n in zip(corner, block, shape))
        expected[real] += dtype.type(1)
        if not writes:
            lanes = tuple(slice(part.start - start, part.stop - start) for part, start in zip(real, corner))
            np.testing.assert_array_equal(result[ids].reshape([dim.size for dim in block])[lanes], array[real])
    if writes:
        np.testing.assert_array_equal(result, expected)
