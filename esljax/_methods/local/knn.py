"""k-nearest-neighbour averages and votes (ESL 2.3.2, 13.3)."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from ..._contract.compiling import is_eager, program
from ..._contract.data import Data, weight_beyond
from ..._contract.model import Model, ProbabilisticClassifier, Regressor, with_schema
from ..._contract.prefixes import Prefix
from ..._contract.programs import Plan
from ..._contract.run import reported, run_light
from ..._contract.sample import Sample, classification_sample, regression_sample
from ..._contract.settings import choice, positive, size
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema
from ..._numerics.binary_search import searchsorted
from ..._numerics.branches import only_if
from ..._numerics.chunks import within_memory
from ..._numerics.floats import divide, fill
from ..._numerics.gaussians import log_weights
from ..._numerics.sums import long_dot
from ..._numerics.tiling import map_tiles, tile_size, tiled_vmap
from .neighbors_metric import METRICS
from .neighbors_search import NO_ROW, Queries, prepare, ranking, search

# Takes a query's number, and its neighbours' rows and weights, nearest first.
Summary = Callable[[Int[Array, ""], Int[Array, "c"], Float[Array, "c"]], Array]


class NeighborModel(Model):
    """The training rows, and how many of them a neighbourhood holds."""

    X: Float[Array, "n p"]
    y: Array
    weight: Float[Array, "n"]
    k: int = eqx.field(static=True)
    metric: str = eqx.field(static=True)
    weighted: bool = eqx.field(static=True)

    _plan = Plan("m n", light=False, chunk_size=within_memory, searches=True)
    _shapes = {"y": Shaped[Array, "n ..."]}

    @property
    def n_features(self) -> int:
        return self.X.shape[-1]

    def loo_error(self) -> Float[Array, "k"]:
        """The leave-one-out error with 1, 2, ..., `k` neighbours, from one search.

        It is the mean squared error, or the error rate. One repeat of a row is left out
        at a time. It is NaN for a count that the remaining rows cannot fill.
        """
        self._require_single()
        return _leave_one_out(with_schema(self, Schema()))

    @abc.abstractmethod
    def _values(self, rows: Int[Array, "c"], origin: Int[Array, ""]) -> Array:
        """What is averaged over these rows, (c, t), as seen from the row `origin`."""

    @abc.abstractmethod
    def _loss(self, averages: Float[Array, "k t"], row: Array) -> Float[Array, "k"]:
        """The loss at `row`, given averages of the values as seen from it."""

    def _advice(self, status: Status) -> str:
        if status == Status.TOO_FEW_ROWS:
            return f"k is {self.k}, but the weights sum to less. Lower k."
        return super()._advice(status)

    def _query_arguments(self, X: Any, per_row: dict[str, Any]) -> tuple[Any, ...]:
        """The search is long enough for any nearby `k`, and each query carries its own."""
        k = Prefix.of(self.k, self.X.size)
        if k.capacity == self.k and not is_eager():
            return super()._query_arguments(X, per_row)
        model, *rest = super()._query_arguments(X, per_row | {"k": k.count})
        return dataclasses.replace(model, k=k.capacity), *rest

    def _average(self, rows: Array, weight: Array, k: Any) -> Float[Array, "t"]:
        """The mean over the nearest `k` units of weight, as seen from the nearest row."""
        room = k - _sums_before(weight)
        taken = jnp.where(room >= weight, weight, jnp.where(room > 0, room, 0))
        return divide(long_dot(taken, self._values(rows, rows[0])), taken.sum())

    def _summarize(self, summary: Summary, X: Array, reach: int) -> Array:
        """`summary` of each query's nearest rows, which weigh at least `reach`."""
        n, live = len(self.X), self.weight > 0
        capacity = min(2 * reach + 8 if self.weighted else reach, n)
        points, queries = prepare(self.X, live, X, self.metric)
        width = jax.eval_shape(self._values, jnp.zeros(1, int), 0).size
        row_bytes = 4 * (width + 1) * X.dtype.itemsize

        def weights(rows: Array) -> Array:
            return jnp.where(rows == NO_ROW, 0, self.weight[rows])

        def from_all_rows(item: tuple[Array, Queries]) -> Array:
            rows = ranking(points, item[1], n, self.metric)
            return summary(item[0], rows, weights(rows))

        def of_tile(tile: tuple[Array, Queries, Array]) -> Array:
            number, some, rows = tile
            result = jax.vmap(summary)(number, rows, weights(rows))
            if not self.weighted or capacity == n:
                return result
            # Rows much lighter than one can leave a neighbourhood unfilled.
            unfilled = (weights(rows).sum(axis=1) < reach) & (rows[:, -1] != NO_ROW)
            return only_if(
                unfilled.any(),
                lambda: tiled_vmap(
                    from_all_rows, (number, some), tile_size(n * row_bytes)
                ),
                result,
            )

        rows = search(points, queries, capacity, self.metric)
        tile = min(tile_size(capacity * row_bytes), tile_size(4096 * X.dtype.itemsize))
        return map_tiles(of_tile, (jnp.arange(len(X)), queries, rows), tile)


def _sums_before(values: Array) -> Array:
    return jnp.cumsum(
        jnp.concatenate([jnp.zeros_like(values[:1]), values[:-1]]), axis=0
    )


def _holds(total: Array, count: Any) -> Array:
    """Whether weights with this sum fill `count` places, up to the sum's rounding."""
    return weight_beyond(total, count) >= 0


@program("n", light=False, partitioned=True)
def _leave_one_out(model: NeighborModel) -> Float[Array, "k"]:
    failed = model.status >= Status.TOO_FEW_ROWS
    model = fill(model, failed, 1)
    counts = jnp.arange(1, model.k + 1, dtype=model.weight.dtype)

    def losses(row: Array, rows: Array, weight: Array) -> Array:
        weight = jnp.where(rows == row, jnp.where(weight > 1, weight - 1, 0), weight)
        values, before = model._values(rows, row), _sums_before(weight)
        last = searchsorted(before, counts) - 1
        room = counts - before[last]
        part = jnp.where(room <= weight[last], room, weight[last])
        whole = _sums_before(weight[:, None] * values)[last]
        return model._loss(
            (whole + part[:, None] * values[last]) / counts[:, None], row
        )

    total = model.weight.sum()
    error = long_dot(
        model.weight / total, model._summarize(losses, model.X, model.k + 1)
    )
    enough = _holds(total, counts + jnp.minimum(model.weight.max(), 1))
    return jnp.where(enough & ~failed, error, jnp.nan)


class KNNRegressor(NeighborModel, Regressor, kind="knn_regressor"):
    """The mean response of the nearest rows."""

    def _values(self, rows: Array, origin: Array) -> Float[Array, "c t"]:
        # Differences from a neighbour keep a large offset in y out of the sums.
        return (self.y[rows] - self.y[origin]).reshape(len(rows), -1)

    def _loss(self, averages: Array, row: Array) -> Float[Array, "k"]:
        return (averages**2).mean(axis=1)

    def output(self, X: Float[Array, "m p"], k: Any = None) -> Float[Array, "m *t"]:
        def mean(query: Array, rows: Array, weight: Array) -> Array:
            change = self._average(rows, weight, self.k if k is None else k[query])
            return self.y[rows[0]] + change.reshape(self.y.shape[1:])

        return self._summarize(mean, X, self.k)


class KNNClassifier(NeighborModel, ProbabilisticClassifier, kind="knn_classifier"):
    """The vote of the nearest rows. Its scores are the vote shares, not their logs."""

    n_classes: int = eqx.field(static=True)

    def _values(self, rows: Array, origin: Array) -> Float[Array, "c K"]:
        return jax.nn.one_hot(self.y[rows], self.n_classes, dtype=self.weight.dtype)

    def _loss(self, averages: Array, row: Array) -> Float[Array, "k"]:
        return (averages.argmax(axis=1) != self.y[row]).astype(averages.dtype)

    def output(self, X: Float[Array, "m p"], k: Any = None) -> Float[Array, "m K"]:
        def shares(query: Array, rows: Array, weight: Array) -> Array:
            return self._average(rows, weight, self.k if k is None else k[query])

        return self._summarize(shares, X, self.k)

    def _contrasts(self, X: Float[Array, "m p"], k: Any = None) -> Float[Array, "m K"]:
        return log_weights(self.output(X, k))

    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """Each class's share of the votes, in the order of `classes`."""
        return self._evaluate(type(self).output, X)


@takes_formula
def knn_regression(
    X: Any, y: Any, *, k: int = 5, metric: str = "euclidean", sample_weight: Any = None
) -> KNNRegressor:
    """Predict the mean of `y` over the `k` nearest rows (ESL 2.8).

    `X` is (n, p), and `y` is (n,) or (n, t). `metric` is as in `nearest_neighbors`. `k`
    counts weight, so the last neighbour may count in part. Predictions are differentiable
    in `y` and `sample_weight`, and piecewise constant in `X`. `model.loo_error()` gives
    the leave-one-out mean squared error for every count from 1 to `k`.

    >>> model = esl.knn_regression(X, y, k=1)
    >>> print((model.predict(X) == y).all())
    True
    """
    sample = regression_sample(X, y, sample_weight).with_every_level()
    return _run(_fit_regression, sample, k, metric)


@takes_formula
def knn_classifier(
    X: Any,
    y: Any,
    *,
    k: int = 5,
    metric: str = "euclidean",
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> KNNClassifier:
    """Classify by the vote of the `k` nearest rows (ESL 13.3).

    `X` is (n, p), and `y` is (n,) labels. A tied vote goes to the lowest class. `k` counts
    weight, so the last neighbour may count in part. `predict_proba` and `model(x)` give
    the vote shares, which are differentiable in `sample_weight`. `model.loo_error()`
    gives the leave-one-out error rate for every count from 1 to `k`.

    >>> errors = esl.knn_classifier(X, labels, k=15).loo_error()
    >>> print(errors.shape, errors.min() < 0.4)
    (15,) True
    """
    sample = classification_sample(
        X, y, sample_weight, classes, n_classes
    ).with_every_level()
    return _run(_fit_classifier, sample, k, metric)


def _run(body: Callable[..., Any], sample: Sample, k: Any, metric: Any) -> Any:
    k, weighted = size("k", k), sample.weight is not None
    if not weighted and k > len(sample.X):
        raise ValueError(f"k is {k}, but X has only {len(sample.X)} rows.")
    options = {"metric": choice("metric", metric, METRICS), "weighted": weighted}
    # The program takes `k` as a number, and the static field is set after it has run.
    model = run_light.unreported(body, sample, positive("k", k), **options)
    return reported(dataclasses.replace(model, k=k), sample)


def _fit_regression(data: Data, k: Array, **options: Any) -> KNNRegressor:
    status = flag(Status.TOO_FEW_ROWS, ~_holds(data.n, k))
    return KNNRegressor(status, data.X, data.y, data.weight, k=0, **options)


def _fit_classifier(data: Data, k: Array, **options: Any) -> KNNClassifier:
    assert data.n_classes is not None
    status = worst(
        flag(Status.TOO_FEW_ROWS, ~_holds(data.n, k)),
        flag(Status.ONE_CLASS, (~data.live | (data.y == data.y.max())).all()),
    )
    return KNNClassifier(
        status, data.X, data.y, data.weight, k=0, n_classes=data.n_classes, **options
    )
