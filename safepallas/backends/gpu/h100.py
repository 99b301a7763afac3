"""Compiles for an H100 without one, given the `gpu` extra and `ptxas`."""

import contextlib
import ctypes
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any, NamedTuple

import jax
from jax.experimental import topologies

from safepallas.backends.gpu.machine import SHARED_BYTES, WARP
from safepallas.errors import TargetError
from safepallas.ir.source import calling_line
lazy from safepallas import _jax_gpu

_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": WARP,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": SHARED_BYTES,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_350 * 10**9,
    "cuda_compute_capability": "{major: 9, feature_extension: ACCELERATED_FEATURES}",
}
"""An H100 SXM, in the fields of XLA's `GpuDeviceInfoProto`."""


class Compiled(NamedTuple):
    ptx: str
    report: str
    """What `ptxas -v` printed."""
    launcher: str
    """The LLVM IR of the host function that sets up the launch."""
    seconds: float
    """The processor time that tracing and lowering took."""

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.report)))

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))

    @property
    def shared_bytes(self) -> int:
        """The launch takes the grid, the cluster and the block, three numbers each, and then this."""
        return int(re.findall(r"call \w+ @mosaic_gpu_\w*kernel\w*\(ptr %0(?:, i32 (\d+)){10}", self.launcher)[0])


def missing_compiler() -> str | None:
    """What this machine lacks in order to compile, if anything."""
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return 'the CUDA plugin of JAX is not installed: `pip install "safepallas[gpu]"`'
    return None if shutil.which("ptxas") else "`ptxas` is not on PATH"


@cache
def device() -> Any:
    """A device that can be compiled for, but not run on."""
    fields = ", ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = f'platform_name: "CUDA", device_description_str: "NVIDIA H100", gpu_device_info: {{{fields}}}'
    try:
        return topologies.get_topology_desc("h100", "cuda", topology="1x1x1", target_config=target).devices[0]
    except NotImplementedError:  # unless it is told to use the CPU, the plugin gives up where a CUDA library is missing
        summary = f"nothing can compile for an H100: {missing_compiler() or 'the CUDA plugin of JAX did not load'}."
        raise TargetError(summary, calling_line(), "Without a GPU, set `JAX_PLATFORMS=cpu`.") from None


@contextlib.contextmanager
def _dumping(file: IO[str]) -> Iterator[None]:
    """Mosaic GPU gives out its PTX only by printing it from C++, when the environment asks."""
    names = [f"MOSAIC_GPU_DUMP_{what}" for what in ("PTX", "PTXAS", "HOST_LLVM")]
    before, stdout = {name: os.environ[name] for name in names if name in os.environ}, os.dup(1)
    sys.stdout.flush()
    os.environ.update(dict.fromkeys(names, "1"))
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
        for name in names:
            del os.environ[name]
        os.environ.update(before)


def compile_for_h100(function: Callable[..., Any], *args: Any) -> Compiled:
    """Takes a function with one kernel through `ptxas` for sm_90a. The arguments may be `ShapeDtypeStruct`s."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([device()], ("h100",)), jax.P())
    abstract = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    start = time.process_time()
    lowered = jax.jit(lambda *args: function(*args), out_shardings=sharding).lower(
        *jax.tree.map(abstract, jax.eval_shape(lambda *args: args, *args))
    )
    seconds = time.process_time() - start
    _jax_gpu.force_recompilation(lowered)
    with tempfile.TemporaryFile("w+") as file:
        with _dumping(file):
            lowered.compile()
        file.seek(0)
        found = re.fullmatch(r"(.*?\n)(ptxas .*?\n)(; ModuleID.*)", file.read(), re.DOTALL)
    assert found, "Mosaic GPU compiled no kernel"
    return Compiled(found[1], found[2], found[3], seconds)
