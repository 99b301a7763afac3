"""Every private JAX import, and every difference between the supported versions of JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import config as _config
from jax._src import effects as _effects
from jax._src import mesh as _mesh
from jax._src.pallas import core as _pallas_core
from jax.extend import source_info_util

VERSION: tuple[int, ...] = jax.__version_info__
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


def tracing_grid(grid: tuple[int, ...]) -> contextlib.AbstractContextManager[Any]:
    """Lets `pl.program_id` be traced outside a `pallas_call`."""
    return _pallas_core.tracing_grid_env(grid, ())


@contextlib.contextmanager
def detached(device: Any = None) -> Iterator[None]:
    """Traces as if outside any mesh or `shard_map`, and on `device`, an `AbstractDevice`, if one is given."""
    setting = _config.abstract_mesh_context_manager
    mesh = _mesh.empty_abstract_mesh if device is None else jax.sharding.AbstractMesh((), (), abstract_device=device)
    outer = setting.swap_local(mesh)  # `use_abstract_mesh` refuses to change the size of the mesh
    try:
        with _config._check_vma(False), jax.disable_jit(False):
            yield
    finally:
        setting.set_local(outer)


def tpu_device(chip: str) -> Any:
    return jax.sharding.AbstractDevice(device_kind=chip, num_cores=1, platform="tpu")


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:  # before 0.11
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)
