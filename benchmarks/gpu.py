"""Times safepallas on an H100, beside a device copy, pad-call-slice, Triton and cuBLAS.

    python benchmarks/gpu.py              needs an H100, and says so if there is none
    python benchmarks/gpu.py --compile    needs only the `gpu` extra: registers, spills and shared memory

The Triton kernels go through Pallas, which has that back end only before jax 0.12.
"""

import argparse
import importlib
import importlib.util
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32

import safepallas as sp
from safepallas import In, Out, Scratch

TRITON = "jax.experimental.pallas.triton"
GOALS = {"copy": 0.9, "padded": 2.0, "cuBLAS": 0.85, "Triton": 1.0}
"""The least ratio of our speed to each rival's."""


@sp.safe_kernel(block={"M": 4, "N": 512})
def add(x: Float[In, "M N"], y: Float[In, "M N"], z: Float[Out, "M N"]):
    z[...] = x[...] + y[...]


@sp.safe_kernel(block={"M": 1})
def softmax(x: Float[In, "M N"], y: Float[Out, "M N"]):
    y[...] = jax.nn.softmax(x[...], -1)


@sp.safe_kernel(block={"M": 4, "N": 1024}, init={"total": 0})
def row_sum(x: Float[In, "M N"], total: Float[Out, "M"]):
    total[...] += x[...].sum(1)


@sp.safe_kernel(block={"M": 128, "N": 128, "K": 64}, init={"total": 0})
def matmul(a: Float[In, "M K"], b: Float[In, "K N"], c: Float[Out, "M N"], total: Float32[Scratch, "M N"]):
    total[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)

    @sp.when(sp.is_last("K"))
    def _():
        c[...] = total[...]


# The same kernels for Triton, with masks written by hand


def _window(ref, starts, sizes):
    """A window of a matrix, and its mask if it can hang over."""
    rows, columns = (start + jnp.arange(size) < length for start, size, length in zip(starts, sizes, ref.shape))
    ragged = any(length % size for size, length in zip(sizes, ref.shape))
    return ref.at[tuple(map(pl.ds, starts, sizes))], rows[:, None] & columns if ragged else None


def _load(ref, starts, sizes, other=0):
    window, mask = _window(ref, starts, sizes)
    return importlib.import_module(TRITON).load(window, mask=mask, other=None if mask is None else other)


def _store(ref, starts, value):
    window, mask = _window(ref, starts, value.shape)
    importlib.import_module(TRITON).store(window, value.astype(ref.dtype), mask=mask)


def _triton(body, shape, dtype, grid, interpret, **params):
    params = importlib.import_module(TRITON).CompilerParams(**params)
    return pl.pallas_call(
        body, jax.ShapeDtypeStruct(shape, dtype), grid=grid, compiler_params=params, interpret=interpret
    )


def triton_add(x, y, interpret=False):
    def body(x, y, z):
        at = pl.program_id(1) * 4, pl.program_id(0) * 512
        _store(z, at, _load(x, at, (4, 512)) + _load(y, at, (4, 512)))

    return _triton(body, x.shape, x.dtype, (pl.cdiv(x.shape[1], 512), pl.cdiv(len(x), 4)), interpret)(x, y)


def triton_softmax(x, interpret=False):
    def body(x, y):
        row = _load(x, (pl.program_id(0), 0), (1, pl.next_power_of_2(x.shape[1])), -np.inf)
        weights = jnp.exp(row - row.max())
        _store(y, (pl.program_id(0), 0), weights / weights.sum())

    return _triton(body, x.shape, x.dtype, (len(x),), interpret, num_warps=8)(x)


def triton_row_sum(x, interpret=False):
    def body(x, total):
        row = pl.program_id(0) * 4
        step = lambda j, sums: sums + _load(x, (row, j * 1024), (4, 1024))
        sums = jax.lax.fori_loop(0, pl.cdiv(x.shape[1], 1024), step, jnp.zeros((4, 1024), x.dtype))
        _store(total, (row, 0), sums.sum(1, keepdims=True))

    return _triton(body, (len(x), 1), x.dtype, (pl.cdiv(len(x), 4),), interpret)(x)[:, 0]


def triton_matmul(a, b, interpret=False):
    def body(a, b, c):
        i, j = pl.program_id(1) * 128, pl.program_id(0) * 128

        def step(k, total):
            x, y = _load(a, (i, k * 64), (128, 64)), _load(b, (k * 64, j), (64, 128))
            return total + jnp.dot(x, y, preferred_element_type=jnp.float32)

        _store(c, (i, j), jax.lax.fori_loop(0, pl.cdiv(a.shape[1], 64), step, jnp.zeros((128, 128), jnp.float32)))

    grid = pl.cdiv(b.shape[1], 128), pl.cdiv(len(a), 128)
    return _triton(body, (len(a), b.shape[1]), a.dtype, grid, interpret, num_warps=4, num_stages=3)(a, b)


class Case(NamedTuple):
    kernel: sp.Kernel
    reference: Callable
    triton: Callable
    axes: str
    """Of each input, then of the output."""
    multiples: dict[str, int]
    """What pad-call-slice rounds each axis up to."""
    dtype: type = jnp.float32
    fill: float = 0

    def shapes(self, sizes):
        return [tuple(sizes[axis] for axis in axes) for axes in self.axes.split()]

    def inputs(self, sizes):
        shapes = self.shapes(sizes)[:-1]
        return [jax.random.normal(jax.random.key(n), shape, self.dtype) for n, shape in enumerate(shapes)]

    def padded(self, kernel, sizes, *inputs):
        even = self.shapes({axis: pl.cdiv(sizes[axis], unit) * unit for axis, unit in self.multiples.items()})
        pad = lambda x, shape: jnp.pad(
            x, [(0, new - old) for old, new in zip(x.shape, shape)], constant_values=self.fill
        )
        return kernel(*map(pad, inputs, even))[tuple(map(slice, self.shapes(sizes)[-1]))]

    def is_ragged(self, sizes):
        return any(sizes[axis] % unit for axis, unit in self.multiples.items())


CASES = {
    "add": Case(add, jnp.add, triton_add, "MN MN MN", {"M": 4, "N": 512}),
    "softmax": Case(softmax, jax.nn.softmax, triton_softmax, "MN MN", {"M": 1, "N": 512}, fill=-np.inf),
    "row sum": Case(row_sum, partial(jnp.sum, axis=1), triton_row_sum, "MN M", {"M": 4, "N": 1024}),
    "matmul": Case(matmul, jnp.dot, triton_matmul, "MK KN MN", {"M": 128, "N": 128, "K": 64}, jnp.bfloat16),
}
SIZES = {
    "even": {"M": 16384, "N": 4096, "K": 4096},
    "ragged": {"M": 16383, "N": 4088, "K": 4072},  # rows still start on 16 bytes
    "odd": {"M": 16383, "N": 4091, "K": 4093},
}


def seconds(function, inputs, calls):
    """The median of five rounds. The calls of a round are queued together, which hides the cost of launching."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*inputs)
        result.block_until_ready()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def measure(case, sizes, target="gpu", calls=50):
    """Our time, and our speed as a multiple of each rival's. Every result is checked first."""
    inputs, kernel = case.inputs(sizes), case.kernel.on(target)
    rivals = {"safepallas": kernel}
    if case.is_ragged(sizes):
        rivals["padded"] = partial(case.padded, kernel, sizes)
    if importlib.util.find_spec(TRITON):
        rivals["Triton"] = partial(case.triton, interpret=target != "gpu")
    if "K" in case.axes:
        rivals["cuBLAS"] = case.reference
    want, times = np.asarray(case.reference(*inputs), np.float32), {}
    for name, function in rivals.items():
        # Left alone, XLA may multiply with a Triton kernel of its own.
        function = jax.jit(function, compiler_options={"xla_gpu_enable_triton_gemm": False})
        tolerance = 1e-2 if case.dtype == jnp.bfloat16 else 1e-4
        got = np.asarray(function(*inputs), np.float32)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * want.std(), err_msg=name)
        times[name] = seconds(function, inputs, calls)
    if "K" not in case.axes:  # a copy that moves as many bytes
        elements = sum(np.prod(shape) for shape in case.shapes(sizes))
        times["copy"] = seconds(jax.jit(jnp.copy), [jnp.zeros(elements // 2, case.dtype)], calls)
    ours = times.pop("safepallas")
    return ours, {name: theirs / ours for name, theirs in times.items()}


def timing(case, sizes):
    ours, ratios = measure(case, sizes)
    cell = lambda name: f"{ratios[name]:.2f}{' (missed)' * (ratios[name] < GOALS[name])}" if name in ratios else ""
    return {"µs": f"{ours * 1e6:.0f}"} | {f"x {name} (goal {goal})": cell(name) for name, goal in GOALS.items()}


def compiling(case, sizes):
    inputs = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes(sizes)[:-1]]
    compiled = sp.gpu.compile_for_h100(case.kernel.on("gpu"), *inputs)
    vectors = {
        int(count or 1) * int(bits) // 8
        for count, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", compiled.ptx)
    }
    loads = ["TMA"] * ("cp.async.bulk.tensor" in compiled.ptx) + [f"{size} bytes" for size in sorted(vectors)]
    figures = {"Registers": compiled.registers, "Spilled bytes": compiled.spilled_bytes}
    return figures | {"Shared bytes": f"{compiled.shared_bytes:,}", "Loads": ", ".join(loads)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile", action="store_true", help="report on the compiled code, and run nothing")
    compile_only, device = parser.parse_args(argv).compile, jax.devices()[0]
    if compile_only and (missing := sp.gpu.missing_compiler()):
        print(f"Skipped: {missing}.")
        return
    if not compile_only and getattr(device, "compute_capability", None) != "9.0":
        print(f"Skipped: the GPU benchmark needs an H100, and JAX's default device is {device.device_kind}.")
        return
    print(f"jax {jax.__version__}, {'compiled for an H100' if compile_only else device.device_kind}\n")
    report = compiling if compile_only else timing
    rows = [{"Kernel": k, "Shape": s} | report(case, sizes) for k, case in CASES.items() for s, sizes in SIZES.items()]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")
    if not compile_only and not importlib.util.find_spec(TRITON):
        print("\nThis version of Pallas has no Triton back end: run with jax 0.11.2 to compare.")


if __name__ == "__main__":
    main()
