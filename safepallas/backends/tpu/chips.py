"""What each TPU has: memory, tiles and matrix units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from safepallas.backends.supplied.bits import bits
from safepallas.errors import TargetError, listing

LANES = 128
_VERSIONS = {
    "TPU v2": "v2",
    "TPU v3": "v3",
    "TPU v4": "v4",
    "TPU v4 lite": "v4i",
    "TPU v5e": "v5e",
    "TPU v5 lite": "v5e",
    "TPU v5p": "v5p",
    "TPU v5": "v5p",
    "TPU v6e": "v6e",
    "TPU v6 lite": "v6e",
    "TPU7": "7",
    "TPU7x": "7x",
    "TPU8i": "8i",
    "TPU8t": "8t",
}


def packing(dtype: np.dtype) -> int:
    """How many rows share a 32-bit word."""
    return max(1, 32 // bits(dtype))


@dataclass(frozen=True)
class Chip:
    name: str
    info: Any
    """Its `pltpu.TpuInfo`, for one core."""

    @staticmethod
    def named(name: str) -> Chip:
        present = {version.value: version for version in pltpu.ChipVersion}
        known = {kind: present[version] for kind, version in _VERSIONS.items() if version in present}
        if name not in known:
            raise TargetError(
                f"there is no chip called {name!r}.", None, f"This version of JAX knows {listing(known)}."
            )
        return Chip(name, pltpu.get_tpu_info_for_chip(known[name], 1))

    def row_tile(self, dtype: np.dtype) -> int:
        unpacked = self.info.generation < 7 and bits(dtype) == 16
        return self.info.num_sublanes * (1 if unpacked else packing(dtype))

    def tiles(self, rank: int, dtype: np.dtype) -> tuple[int, ...]:
        """For each dimension of an array in memory, what a traced start must be a multiple of."""
        if rank == 1:
            return (self.info.num_sublanes * LANES,)
        return (*[1] * (rank - 2), self.row_tile(dtype), LANES)[:rank]

    def multiplies(self, left: np.dtype, right: np.dtype) -> bool:
        return self.info.is_matmul_supported(left, right)
