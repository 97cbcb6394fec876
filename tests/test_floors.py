"""Imports point down the floors, and never in a circle."""

import ast
import graphlib
import importlib.util
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fits import all_rows
from test_contract_tables import CASES

import esljax as esl

pytestmark = pytest.mark.quick

PACKAGE = Path(esl.__file__).parent
# Whatever is not listed is on the top floor.
FLOORS = ["_numerics", "_contract", "_objective", "_solvers", "_methods", "_assessment"]
# These take a model or a fit, or give something other than a model of their rows.
NOT_FITS = """
    association_scan bag batched bias_variance bootstrap check cross_validate degrees_of_freedom
    diagnostics f_test grid_search influence information_criteria likelihood_ratio_test
    load maximum_likelihood median_nearest_distance nearest_neighbors permutation_test
    predict_interval save stability_selection stack summary trainable tune
""".split()  # noqa: SIM905
# The battery takes these inside its row for `pipeline`.
STEPS = "bspline natural_spline polynomial_features radial_basis standardize".split()  # noqa: SIM905


def imports():
    """Each module, and those of the package that it imports, wherever it does so."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & set(files)
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(name, module.rpartition(".")[0])
                names = {source, *(f"{source}.{alias.name}" for alias in node.names)}
                graph[module] |= names & set(files)
    return graph


def floor(module):
    folder = module.split(".")[1]
    return FLOORS.index(folder) if folder in FLOORS else len(FLOORS)


def test_no_import_goes_up_a_floor():
    edges = [(a, b) for a, targets in imports().items() for b in targets]
    assert {floor(b) for _, b in edges} == set(range(len(FLOORS) + 1))
    assert [(a, b) for a, b in edges if floor(b) > floor(a)] == []


@pytest.mark.parametrize("depth", [None, 3], ids=["modules", "folders"])
def test_no_imports_go_in_a_circle(depth):
    def name(module):
        return ".".join(module.split(".")[:depth])

    sorter = graphlib.TopologicalSorter()
    for module, targets in imports().items():
        sorter.add(name(module), *{name(target) for target in targets} - {name(module)})
    assert name("esljax._methods.linear.ridge") in sorter.static_order()


def test_every_public_fit_has_a_row_in_the_battery():
    public = {name for name, value in vars(esl).items() if inspect.isfunction(value)}
    fits = {name for name in public if not name.startswith("_")} - {*NOT_FITS, *STEPS}
    assert fits - {row.name for row in all_rows()} - set(CASES) == set()


def test_a_copy_inside_another_package_trims_its_padding(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "vendor" / "statistics")
    fit = "esl.ols([[0.0, 1], [1, 0], [1, 1], [2, 3]], [2.0, 1, 3, 8])"
    script = f"import vendor.statistics as esl; print(*{fit}.coef.round(3))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert [*map(float, printed.split())] == [1, 2]
