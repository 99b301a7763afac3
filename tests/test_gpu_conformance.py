"""The conformance kernels and the gallery: interpreted, and compiled for sm_90a and emulated or run."""

import numpy as np
import pytest
from five_failures import FAILURES
from gallery_cases import GALLERY
from gpu_support import THOROUGH, emulate, every_way, needs_compiler, needs_gpu, run
from helpers import refused
from kernels import CASES, FORMS

import safepallas as sp

_FORMS = FORMS if THOROUGH else ["ragged"]


class Trial:
    """A conformance kernel on one of its forms, with the interface of a gallery case."""

    def __init__(self, case, form):
        self.case, self.kernel, self.statics = case, case.kernel, {}
        self.arguments = case.arguments(case.sizes(form))

    def check(self, got):
        self.case.check(got, self.arguments)


def trials(*forms):
    conformance = [pytest.param((case, form), id=f"{name}-{form}") for name, case in CASES.items() for form in forms]
    gallery = [pytest.param(case, id=f"gallery-{name}") for name, case in GALLERY.items()]
    return pytest.mark.parametrize("trial", conformance + gallery, indirect=True)


@pytest.fixture
def trial(request):
    return Trial(*request.param) if isinstance(request.param, tuple) else request.param


@trials(*_FORMS)
def test_is_right_in_the_interpreter(trial):
    trial.check(run("interpreter", trial.kernel, *trial.arguments, **trial.statics))


@needs_compiler
@trials(*_FORMS)
def test_compiles_quickly_and_without_spills_to_code_that_is_right_in_the_emulator(trial, request):
    got, compiled = emulate(trial.kernel, *trial.arguments, **trial.statics)
    trial.check(got)
    assert compiled.seconds < 10
    assert ".target sm_90a" in compiled.ptx
    assert compiled.spilled_bytes == 0 or "attention" in request.node.name
    assert "wgmma.mma_async" in compiled.ptx or "matmul" not in request.node.name
    assert "wgmma" not in compiled.report  # where ptxas says that it had to serialise them


@pytest.mark.skipif(not sp.gpu.missing_compiler(), reason="compiling has lowered it")
@trials(*_FORMS)
def test_lowers_without_the_compiler(trial):
    assert "mosaic_gpu" in trial.kernel.lower(*trial.arguments, target="gpu", **trial.statics).as_text()


@needs_gpu
@trials(*FORMS)
def test_is_right_on_hardware(trial):
    trial.check(run("hardware", trial.kernel, *trial.arguments, **trial.statics))


@every_way
@pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: failure.__name__)
def test_a_founding_failure_has_the_right_answer(way, failure):
    np.testing.assert_array_equal(run(way, failure.safe, *failure.arguments), failure.right)


@pytest.mark.parametrize("target", ["gpu", "gpu-interpret"])
@pytest.mark.parametrize(
    ("number", "error", "line"),
    [(1, sp.OutOfBoundsError, "stage[sp.ds("), (3, sp.RefTypeError, "block[0] = 0"), (4, sp.RefTypeError, "x.T")],
)
def test_a_founding_failure_is_refused_at_its_line(number, error, line, target):
    with refused(error, at=line):
        FAILURES[number].wrong.lower(*FAILURES[number].wrong_arguments, target=target)
