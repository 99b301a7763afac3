"""The five failures of raw Pallas that the project exists to remove, each beside what safepallas does instead."""

import numpy as np
import pytest
from five_failures import FAILURES, outcome
from helpers import TARGETS, refused

import safepallas as sp

each_failure = pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: failure.__name__)


@each_failure
def test_raw_pallas_fails(failure):
    assert failure.symptom in outcome(failure.raw)


@each_failure
@pytest.mark.parametrize("target", TARGETS)
def test_we_give_the_right_answer(failure, target):
    np.testing.assert_array_equal(failure.safe.on(target)(*failure.arguments), failure.right)


@each_failure
def test_the_right_kernel_lowers_for_tpu(failure):
    assert "tpu_custom_call" in failure.safe.lower(*failure.arguments, target="tpu").as_text()


@pytest.mark.parametrize("target", [*TARGETS, "tpu"])
@pytest.mark.parametrize(
    ("number", "error", "phrases", "line"),
    [
        (1, sp.OutOfBoundsError, ["lose 8 real rows of `stage`", "M=7", "rows 112:128", "has 120"], "stage[sp.ds("),
        (3, sp.RefTypeError, ["`block` is a value, loaded from `x`"], "block[0] = 0"),
        (4, sp.RefTypeError, ["`x` is in global memory", "`x[rows, columns].T`"], "x.T"),
    ],
)
def test_the_wrong_kernel_is_refused_at_its_line(number, error, phrases, line, target):
    failure = FAILURES[number]
    with refused(error, *phrases, at=line):
        failure.wrong.lower(*failure.wrong_arguments, target=target)
