"""The package that users import."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["quantsweep", "quant", "orchestrator"])
def test_a_program_and_a_type_checker_find_the_same_names(name):
    package = importlib.import_module(name)
    (block,) = (
        node for node in ast.parse(Path(package.__file__).read_text()).body if isinstance(node, ast.If)
    )
    declared = {alias.name: line.module for line in block.body for alias in line.names}
    assert dir(package) == sorted(package.__all__) == sorted(declared)
    for export, module in declared.items():
        assert getattr(package, export) is getattr(importlib.import_module(module), export)
    with pytest.raises(AttributeError, match=f"module '{name}' has no attribute 'quantise'"):
        _ = package.quantise


def test_importing_it_loads_neither_torch_nor_ray():
    program = (
        "import sys; from quantsweep import QuantsweepError, SweepSpec, load_results, run_sweep; "
        "print([name for name in ('torch', 'ray') if name in sys.modules])"
    )
    root = Path(__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).strip() == "[]"
