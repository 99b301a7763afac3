"""The GPU benchmark's kernels and rivals agree, so that a run on hardware measures rather than fails."""

import importlib.util

import jax
import pytest
from gpu_support import needs_compiler, on_device

from benchmarks import gpu

SMALL = {"M": 5, "N": 131, "K": 70}
has_triton = importlib.util.find_spec(gpu.TRITON) is not None
pytestmark = pytest.mark.filterwarnings("ignore:.*Triton:DeprecationWarning")


@pytest.mark.parametrize("name", gpu.CASES)
def test_every_rival_gives_the_same_answer_and_is_timed(name):
    with on_device("interpreter"):
        ours, ratios = gpu.measure(gpu.CASES[name], SMALL, "gpu-interpret", calls=1)
    assert set(ratios) == {"padded", "cuBLAS" if name == "matmul" else "copy", *["Triton"] * has_triton}
    assert ours > 0 and min(ratios.values()) > 0


@pytest.mark.skipif(not has_triton, reason="this Pallas has no Triton back end")
@pytest.mark.parametrize("name", gpu.CASES)
def test_the_triton_kernels_lower(name):
    case, hopper = gpu.CASES[name], jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
    inputs = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes(gpu.SIZES["odd"])[:-1]]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=hopper)):
        assert "triton" in jax.jit(case.triton).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()


@needs_compiler
def test_the_kernels_compile_without_spills(capsys):
    gpu.main(["--compile"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[3] for row in rows] == ["0"] * len(gpu.CASES) * len(gpu.SIZES)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator here")
def test_without_a_gpu_it_says_so(capsys):
    gpu.main([])
    assert "Skipped: the GPU benchmark needs an H100" in capsys.readouterr().out
