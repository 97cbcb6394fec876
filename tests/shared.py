"""R's answers, the book's data and the hard inputs, from `../shared` where it exists."""

import csv
import functools
import importlib.util
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

FOLDER = Path(__file__).parents[2] / "shared"
RISK_FACTORS = ["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]


def path(*parts):
    """A shared file. Without it the test is skipped, or fails in CI."""
    file = FOLDER.joinpath(*parts)
    if not file.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs ../shared/{'/'.join(parts)}"
        )
    return file


def reference(topic, case_id):
    """One of R's cases: `.args` and `.outputs` as arrays, and its `.data`."""
    cases = json.loads(path("reference", "r", f"{topic}.json").read_text())["cases"]
    (case,) = (c for c in cases if c["id"] == case_id)
    name = case["dataset"]
    data = dataset(name) if name in DATASETS else None
    return SimpleNamespace(
        args=_arrays(case["args"]),
        outputs=_arrays(case["outputs"]),
        data=data,
        dataset=name,
    )


def _arrays(fields):
    def array(value):
        try:
            return np.array(value) if isinstance(value, list) else value
        except ValueError:  # Ragged.
            return value

    return {name: array(value) for name, value in dict(fields).items()}


def columns(file, delimiter=","):
    """A data file as a dict of columns, numeric where they can be."""
    with path("data", file).open(newline="") as handle:
        header, *rows = (
            [cell.strip() for cell in row]
            for row in csv.reader(handle, delimiter=delimiter)
        )

    def array(cells):
        try:
            return np.array(cells, float)
        except ValueError:
            return np.array(cells)

    return dict(zip(header, map(array, zip(*rows, strict=True)), strict=True))


def _standardized(X):
    return (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)


def _prostate(n_columns=8, unit_y=False):
    table = columns("prostate.data", "\t")
    X = _standardized(np.column_stack(list(table.values())[1:9]))[:, :n_columns]
    train, y = table["train"] == "T", table["lpsa"]
    y = y / y[train].std() if unit_y else y
    return X[train], y[train], X[~train], y[~train]


def _heart(names=RISK_FACTORS, standardize=False):
    table = columns("SAheart.data")
    table["famhist"] = table["famhist"] == "Present"
    X = np.column_stack([table[name] for name in names])
    X = _standardized(X) if standardize else X
    return X, table["chd"].astype(int), X[:20], None


def _vowel():
    train, test = (
        np.column_stack(list(columns(f"vowel.{part}").values()))
        for part in ("train", "test")
    )
    return train[:, 2:], train[:, 1].astype(int), test[:, 2:], test[:, 1].astype(int)


def _diabetes():
    table = np.column_stack(list(columns("diabetes.csv").values()))
    X = _standardized(table[:, :10]) / np.sqrt(len(table) - 1)
    return X, table[:, 10], X[:10], None


DATASETS = {
    "prostate": _prostate,
    "prostate_unit_y": functools.partial(_prostate, unit_y=True),
    "prostate_2d": functools.partial(_prostate, n_columns=2),
    "saheart": _heart,
    "saheart_std": functools.partial(_heart, standardize=True),
    "saheart_4": functools.partial(_heart, ["tobacco", "ldl", "famhist", "age"]),
    "vowel": _vowel,
    "diabetes": _diabetes,
}


def dataset(name):
    """`X`, `y`, `X_new` and `y_new`, prepared as for R's answers."""
    return SimpleNamespace(
        **dict(zip(("X", "y", "X_new", "y_new"), DATASETS[name](), strict=True))
    )


def nist(name):
    """A NIST regression: its design, its response and its certified values."""
    certified = json.loads(path("data", "nist", "certified.json").read_text())[name]
    table = np.loadtxt(path("data", "nist", f"{name}.dat"), skiprows=60)
    degree = certified["degree"]
    X = table[:, 1:] if degree is None else table[:, 1:] ** np.arange(1, degree + 1)
    return X, table[:, 0], certified


def hard_input(name):
    spec = importlib.util.spec_from_file_location("hard_inputs", path("hard_inputs.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)()


def fit_hard_input(fit, case):
    return fit(
        case["X"], case["y"], sample_weight=case.get("sample_weight"), **case["args"]
    )


def assert_hard_input(fit, name):
    """Check a hard input that has a right value, in the mode that its dtype implies."""
    import jax

    case = hard_input(name)
    with jax.enable_x64(case["dtype"] == "float64"):
        model = fit_hard_input(fit, case)
        expected = case.get("predict", case.get("proba"))
        actual = (model.predict if "predict" in case else model.predict_proba)(
            case["X_new"]
        )
    assert model.status == 0
    assert (actual.dtype, actual.shape) == (case["dtype"], expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=case["atol"])
