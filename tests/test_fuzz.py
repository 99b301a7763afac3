"""A short run of the random kernels, and the seeds that once showed a fault."""

import jax
import pytest
from fuzz.drafts import draw
from fuzz.trials import Trial

FOUND = [40, 54, 56, 161, 407, 1070, 4552]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_kernel_matches_numpy_in_any_order_and_with_any_garbage(seed):
    trial = Trial(draw(seed))
    for way in ("chunked" if seed % 2 else "cpu", "shuffled"):
        trial.run(way)


@pytest.mark.parametrize("seed", [8, 9])
@pytest.mark.parametrize("way", ["tpu-interpret", "gpu-interpret"])
def test_a_random_kernel_matches_numpy_in_the_interpreters(way, seed):
    if way == "gpu-interpret" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the GPU target needs jax 0.11.2")
    Trial(draw(seed)).run(way)


@pytest.mark.parametrize("seed", FOUND)
def test_a_kernel_that_once_failed_matches_numpy(seed):
    Trial(draw(seed)).run("cpu")
