import gc
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(200_000, 20, 100)  # JAX's caches keep nearly everything alive, so collections only cost time
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

OPTIMIZED = ("test_strategies", "test_widening", "test_examples", "test_gpu")


@pytest.fixture(autouse=True, scope="module")
def optimizations(request):
    """Compiling takes longer than running, so LLVM optimises only for the fast strategies, the examples and the GPU."""
    jax.config.update("jax_disable_most_optimizations", not request.module.__name__.startswith(OPTIMIZED))
