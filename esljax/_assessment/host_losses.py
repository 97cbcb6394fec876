"""A loss that JAX cannot trace, such as a scikit-learn metric, applied to each fold by NumPy."""

from typing import Any

import numpy as np
from jaxtyping import Float

from .._contract.labels import Labels
from .._contract.table_calls import accepts


def fold_losses(
    loss: Any, y: Any, predicted: Any, weight: Any, marks: Any, labels: Labels | None
) -> Float[np.ndarray, "K *steps m"]:
    """Each fold's loss, repeated for its rows. `marks` is NaN where a prediction is undefined."""
    y, predicted, weight, values = map(np.array, (y, predicted, weight, marks))
    if labels is not None and labels.fit_on_device:
        y, predicted = labels.array[y], labels.array[predicted]
    for place in np.ndindex(values.shape[:-1]):
        fold, live = place[0], weight[place[0]] > 0
        if live.any() and not np.isnan(values[place][live]).any():
            values[place] = _mean(
                loss, y[fold][live], predicted[place][live], weight[fold][live]
            )
    return values


def _mean(loss: Any, y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> float:
    from_sklearn = getattr(getattr(loss, "func", loss), "__module__", "").startswith(
        "sklearn."
    )
    if from_sklearn and y.ndim == 1 and predicted.shape[1:] == (2,):
        # Its metrics for two classes take the score of the second.
        predicted = predicted[:, 1]
    uneven = (weight != 1).any()
    options = (
        {"sample_weight": weight} if uneven and accepts(loss, "sample_weight") else {}
    )
    values = np.asarray(loss(y, predicted, **options), float)
    if values.shape[:1] == y.shape[:1]:
        return float(
            np.average(values.reshape(len(y), -1).mean(axis=1), weights=weight)
        )
    if values.ndim or (uneven and not options):
        raise ValueError(
            "loss(y, predicted) must give a value for each row, or else one number and take any "
            f"weights as sample_weight=. It gave shape {values.shape} for {len(y)} rows."
        )
    return float(values)
