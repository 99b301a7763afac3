"""`python tests/fuzz --count N` runs N random kernels."""

import importlib
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    sys.path[:1] = map(str, Path(__file__).resolve().parents[1:3])
    sys.exit(importlib.import_module("fuzz.runs").main())
