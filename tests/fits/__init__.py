"""The table of the contract battery. Each module here lists one family's `ROWS`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

import jax


def model_outputs(model, X_new):
    return jax.vmap(model)(X_new)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    name: str
    fit: Callable
    # "regression", "responses" (two of them), "positive", "survival", "two_classes",
    # "classes" or "no_response".
    task: str = "regression"
    # Continuous hyperparameters: each is varied, batched and differentiated.
    hyper: dict = dataclasses.field(default_factory=dict)
    columns: int = 3
    # What is compared and differentiated.
    output: Callable = model_outputs
    # The fit takes `folds=` and `n_folds=`.
    folds: bool = False
    # The fit is meant for p ≫ n, where it must build no p×p matrix.
    wide: bool = True
    # The model keeps nothing of length n, and has trainable parameters.
    parametric: bool = True
    # The fit forms an n×n matrix, and so refuses many rows.
    exact_kernel: bool = False
    # Adding a constant to the columns, and to the queries, changes no output.
    shift_invariant: bool = True


def all_rows():
    modules = (
        importlib.import_module(f"{__name__}.{m.name}")
        for m in pkgutil.iter_modules(__path__)
    )
    return [row for module in modules for row in module.ROWS]
