"""A short run of the random kernels, the kernels that once showed a fault, and the workers of a long run."""

from pathlib import Path

import pytest
from fuzz.drafts import Draft
from fuzz.drawing import draw
from fuzz.trials import Trial, WrongAnswer
from fuzz.workers import in_workers

FOUND = sorted(Path(__file__).parent.glob("fuzz/found/*.txt"))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_kernel_matches_numpy_in_any_order_and_with_any_garbage(seed):
    trial = Trial(draw(seed))
    for way in ("chunked" if seed % 4 else "cpu", "shuffled"):
        trial.run(way)


@pytest.mark.parametrize("seed", [8, 9])
@pytest.mark.parametrize("way", ["tpu-interpret", "gpu-interpret"])
def test_a_random_kernel_matches_numpy_in_the_interpreters(way, seed):
    Trial(draw(seed)).run(way)


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_kernel_that_once_failed_matches_numpy(path):
    Trial(Draft.parse(path.read_text())).run("emulated")


def test_a_printed_kernel_can_be_read_back():
    for draft in map(draw, range(100)):
        assert Draft.parse(str(draft)) == draft


def test_a_kernel_that_differs_from_the_model_is_wrong():
    trial = Trial(draw(0))
    trial.wanted[-1].flat[-1] += 1 + trial.draft.outputs[-1].tolerance
    with pytest.raises(WrongAnswer):
        trial.run("emulated")


def test_a_run_outlives_workers_that_crash_or_hang():
    tasks = ["[1, 2]", "(n or __import__('os')._exit(1) for n in (3, 0))", "__import__('time').sleep(99)", "[4]"]
    endings = [(results, ending) for _, results, ending in in_workers(eval, tasks, count=1, patience=1)]
    assert endings == [([1, 2], "done"), ([3], "crashed"), ([], "hung"), ([4], "done")]
