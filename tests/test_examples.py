"""Each example checks its own results, so it passes if it runs."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
SAYS = {"matmul.py": "matches NumPy", "transformer.py": "largest relative difference"}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_to_its_end(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert SAYS.get(path.name, "\n") in capsys.readouterr().out
