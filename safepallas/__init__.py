"""JAX Pallas kernels that are right on every shape, or refused at the line to fix.

Write `@safe_kernel` with typed refs, or `import safepallas as pl` in existing code: every public name of
`jax.experimental.pallas` is here too.
"""

import importlib as _importlib
import typing as _typing

from jax.experimental import pallas as _pallas

if _typing.TYPE_CHECKING:  # at run time `__getattr__` forwards these, so that only their use can warn
    from jax.experimental.pallas import *  # noqa: F403

    from safepallas import gpu as gpu
    from safepallas import testing as testing

from safepallas.body import atomic_add as atomic_add
from safepallas.body import atomic_and as atomic_and
from safepallas.body import atomic_max as atomic_max
from safepallas.body import atomic_min as atomic_min
from safepallas.body import atomic_or as atomic_or
from safepallas.body import atomic_xor as atomic_xor
from safepallas.body import index as index
from safepallas.body import is_first as is_first
from safepallas.body import is_last as is_last
from safepallas.body import load as load
from safepallas.body import num_programs as num_programs  # type: ignore[assignment]
from safepallas.body import program_id as program_id  # type: ignore[assignment]
from safepallas.body import random_bits as random_bits
from safepallas.body import size as size
from safepallas.body import store as store
from safepallas.body import swap as swap
from safepallas.call import pallas_call as pallas_call  # type: ignore[assignment]
from safepallas.errors import CoverageError as CoverageError
from safepallas.errors import OutOfBoundsError as OutOfBoundsError
from safepallas.errors import PaddingError as PaddingError
from safepallas.errors import RaceError as RaceError
from safepallas.errors import RefTypeError as RefTypeError
from safepallas.errors import SafetyError as SafetyError
from safepallas.errors import ShapeError as ShapeError
from safepallas.errors import TargetError as TargetError
from safepallas.errors import UninitializedError as UninitializedError
from safepallas.grid import Grid as Grid
from safepallas.kernel import Kernel as Kernel
from safepallas.kernel import safe_kernel as safe_kernel
from safepallas.refs import GmemIn as GmemIn
from safepallas.refs import GmemInOut as GmemInOut
from safepallas.refs import GmemOut as GmemOut
from safepallas.refs import In as In
from safepallas.refs import InOut as InOut
from safepallas.refs import Out as Out
from safepallas.refs import Scratch as Scratch
from safepallas.refs import SmemIn as SmemIn
from safepallas.removed import REPLACEMENTS as _REPLACEMENTS

# Pallas has a function named `kernel`, which importing the module of that name has just hidden.
del kernel  # type: ignore[name-defined]

__version__ = "0.1.0"


def __getattr__(name: str) -> _typing.Any:
    if name in ("gpu", "testing"):
        return _importlib.import_module(f"safepallas.{name}")
    if name in _REPLACEMENTS and name not in vars(_pallas):
        return _REPLACEMENTS[name]()
    try:
        return getattr(_pallas, name if not name.startswith("_") else "")
    except AttributeError:
        raise AttributeError(f"neither safepallas nor Pallas has {name!r}") from None


def __dir__() -> list[str]:
    return sorted({*globals(), *(name for name in dir(_pallas) if not name.startswith("_"))})
