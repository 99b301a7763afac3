"""The few things that Pallas cannot say for Mosaic GPU.

`inline` writes each in MLIR, which JAX's interpreter cannot run. `twins` has a function of the same name and meaning
for each, made of ops that it can. A value is a scalar, or an array whose last dimension is the 128 threads.
"""

from typing import Any, NamedTuple

import numpy as np

Array = Any


class Address(NamedTuple):
    """Where each vector of `width` elements starts in `ref`, read as a flat array, and whether to touch it.

    The offset is `offsets` plus each of `terms` times its stride. All three broadcast, and so does `guard`.
    """

    ref: Any
    transforms: tuple[Any, ...]
    """Those of a ref in shared memory. Offsets are physical: they are not transformed."""
    guard: Array
    terms: tuple[Array, ...]
    strides: tuple[int, ...]
    offsets: np.ndarray
    width: int


class Operand(NamedTuple):
    """One side of a `wgmma`: a ref of swizzled strips, which side by side form a matrix, or its transpose."""

    ref: Any
    transposed: bool
