"""The language benchmarks are too slow to run here, and one imports from offbeat only inside a function."""

import ast
import importlib
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("script", ["tuning_speed.py", "sampling_speed.py"])
def test_every_name_that_a_benchmark_imports_from_offbeat_exists(script):
    for node in ast.walk(ast.parse((BENCHMARKS / script).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("offbeat."):
            module = importlib.import_module(node.module)
            assert [alias.name for alias in node.names if not hasattr(module, alias.name)] == [], node.module
