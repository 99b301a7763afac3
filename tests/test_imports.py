"""Imports follow the pipeline one way, and only two files know JAX's private names and versions."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "safepallas"
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}
LAYERS = [
    "errors",
    "_jax",
    "_jax_gpu ir",
    "analysis trace grid picture removed",
    "masking resizing refs",
    "checks body",
    "plan typed backends",
    "backends.emitter backends.supplied",
    "backends.cpu backends.tpu backends.gpu",
    "automatic",
    "targets eager gpu",
    "dispatch report",
    "kernel call",
    "testing",
    "__init__",
]
"""A unit imports only from itself and from the lines above its own."""
LEVELS = {unit: level for level, line in enumerate(LAYERS) for unit in line.split()}
WAYS_IN = {"trace", "grid", "refs", "body", "typed", "eager", "kernel", "call"}


def unit_of(module):
    parts = module.split(".")
    return next(unit for unit in (".".join(parts[:2]), parts[0]) if unit in LEVELS)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            yield from (".".join(filter(None, (getattr(node, "module", ""), name.name))) for name in node.names)


@pytest.fixture(scope="module")
def imports():
    return {(module, name) for module, path in FILES.items() for name in imported(path)}


@pytest.fixture(scope="module")
def edges(imports):
    own = ((module, name.removeprefix("safepallas.")) for module, name in imports if name.startswith("safepallas."))
    return {(module, unit_of(name)) for module, name in own if unit_of(name) != unit_of(module)}


def test_imports_run_one_way(edges):
    assert not {(module, unit) for module, unit in edges if LEVELS[unit] >= LEVELS[unit_of(module)]}


def test_nothing_after_tracing_knows_which_way_a_kernel_came_in(edges):
    outside = WAYS_IN | {"testing", "__init__"}
    assert not {(module, unit) for module, unit in edges if unit in WAYS_IN and unit_of(module) not in outside}


def test_only_two_files_know_private_names_and_versions_of_jax(imports):
    private = {module for module, name in imports if re.match(r"jaxlib\b|jax\b.*\._", name)}
    versions = re.compile(r"__version_info__|jax\._src")
    assert private | {module for module, path in FILES.items() if versions.search(path.read_text())} == {
        "_jax",
        "_jax_gpu",
    }
