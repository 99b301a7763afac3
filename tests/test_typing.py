"""Type checkers and ruff accept a user's kernel. Each test runs where its tool is installed."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
KERNEL = """
import jax
import jax.numpy as jnp
from jaxtyping import Float, Float32, Int

import safepallas as sp
from safepallas import GmemOut, In, Out, Scratch, SmemIn


@sp.safe_kernel(block={"M": 128, "N": 128, "K": 128}, init={"acc": 0})
def matmul(
    a: Float[In, "M K"],
    b: Float[In, "K N"],
    bias: Float[In, "N"] | None,
    c: Float32[Out, "M N"],
    acc: Float32[Scratch, "M N"],
    *,
    scale: float = 1.0,
) -> None:
    acc[...] += jnp.dot(a[...], b.load(other=0), preferred_element_type=jnp.float32)

    @sp.when(sp.is_last("K"))
    def _() -> None:
        c[...] = acc[...] * scale + (0 if bias is None else bias[...])


@sp.safe_kernel
def count(i: Int[SmemIn, ""], x: Int[In, "N"], counts: Int[GmemOut, "16"]) -> None:
    counts.at[x[sp.ds(i[...], 4)]].atomic_add(sp.size("N"), mask=sp.index("N")[:4] < x.valid_shape[0])


def layer(a: jax.Array, b: jax.Array) -> jax.Array:
    print(matmul.explain(a, b, None).grid, matmul.replace(block={"M": 64}).on("tpu").lower(a, b, None))
    c: jax.Array = matmul(a, b, None, scale=2.0)
    return c


def test() -> None:
    sp.testing.check_kernel(matmul, lambda a, b, bias, scale: a @ b, targets=["cpu"])
"""
MISTAKES = """

def wrong(x: Float[In, "N"]) -> None:
    x.load(others=0)
    matmul.replace(blocks={"M": 64})
"""


def run(tool, *options, text, folder):
    if not importlib.util.find_spec(tool):
        pytest.skip(f"{tool} is not installed")
    (folder / "user.py").write_text(text)
    paths = {**os.environ, "PYTHONPATH": str(ROOT), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", tool, *options, "user.py"]
    return subprocess.run(command, cwd=folder, env=paths, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "command",
    [("mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache' / 'user'}"), ("pyright", "--pythonpath", sys.executable)],
    ids=lambda command: command[0],
)
def test_type_checkers_accept_a_kernel_and_catch_its_mistakes(command, tmp_path):
    output = run(*command, text=KERNEL + MISTAKES, folder=tmp_path).stdout
    flagged = {int(number) for number in re.findall(r"user\.py:(\d+)\b.* error", output)}
    last = (KERNEL + MISTAKES).count("\n")
    assert flagged == {last - 1, last}, output


def test_the_documented_settings_keep_ruff_quiet(tmp_path):
    [settings] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    assert "F722" in run("ruff", "check", "--select=F,UP", text=KERNEL, folder=tmp_path).stdout
    (tmp_path / "pyproject.toml").write_text(settings + 'select = ["F", "UP"]\n')
    result = run("ruff", "check", text=KERNEL, folder=tmp_path)
    assert result.returncode == 0, result.stdout
