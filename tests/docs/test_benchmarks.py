"""The docs give the benchmarks as the method of their figures, and no other test runs most of them."""

import ast
import pkgutil
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def names_imported_from_tfdist():
    nodes = (node for path in BENCHMARKS.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("tfdist")]
    return sorted({f"{node.module}.{alias.name}" for node in imports for alias in node.names})


@pytest.mark.parametrize("name", names_imported_from_tfdist())
def test_what_a_benchmark_imports_exists(name):
    assert pkgutil.resolve_name(name) is not None
