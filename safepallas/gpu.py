"""For people who write `plgpu.kernel` by hand: copies that are safe on every edge, and compiling without a GPU.

Each copy stands in for its namesake in `jax.experimental.pallas.mosaic_gpu`. It uses TMA where the window is aligned
and lies wholly inside the array and every view around it. Anywhere else the warpgroup's threads copy the real lanes.
"""

from collections.abc import Sequence
from typing import Any

from safepallas.backends.gpu.h100 import compile_for_h100, missing_compiler
from safepallas.errors import user_facing
lazy from safepallas.backends.gpu.copies import Copy

__all__ = ["compile_for_h100", "copy_gmem_to_smem", "copy_smem_to_gmem", "missing_compiler"]


@user_facing
def copy_gmem_to_smem(
    src: Any, dst: Any, barrier: Any, *, transforms: Sequence[Any] = (), interpret: bool = False
) -> None:
    """Copies a window of global memory, with zeros for the lanes that hang over, and arrives at `barrier` once.

    `transforms` are those that `dst` was allocated with. `interpret` says that JAX's interpreter will run the kernel.
    """
    Copy(src, dst, tuple(transforms), interpret).load(barrier)


@user_facing
def copy_smem_to_gmem(src: Any, dst: Any, *, transforms: Sequence[Any] = (), interpret: bool = False) -> None:
    """Copies to a window of global memory, dropping the lanes that hang over.

    Call `plgpu.commit_smem` before it, and `plgpu.wait_smem_to_gmem` after: it counts as one copy.
    `transforms` are those that `src` was allocated with. `interpret` says that JAX's interpreter will run the kernel.
    """
    Copy(dst, src, tuple(transforms), interpret).store()
