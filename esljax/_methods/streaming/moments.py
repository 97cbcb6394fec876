"""Statistics that are gathered chunk by chunk, and the fits that need nothing else."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ..._contract.arrays import (
    as_array,
    as_matrix,
    cast,
    column_names,
    warn_if_misaligned,
)
from ..._contract.compiling import program
from ..._contract.data import Data, clean
from ..._contract.model import with_schema
from ..._contract.prefixes import Prefix
from ..._contract.resolution import warn_if_collapsed
from ..._contract.run import run, sealed
from ..._contract.sample import (
    Sample,
    classification_sample,
    regression_sample,
    unlabelled_sample,
)
from ..._contract.settings import (
    design_options,
    nonnegative,
    penalty_factors,
    size,
    switch,
)
from ..._contract.status import Result, Status, is_traced, ok_status, report
from ..._contract.tables.schema import Schema
from ..._numerics.floats import divide
from ..._numerics.sharding import spans_processes
from ..discriminant.class_moments import ClassMoments
from ..discriminant.lda import LDAModel, discriminant, lda_settings, with_components
from ..discriminant.pooled_covariance import PooledCovariance
from ..linear.lasso import SparseModel, elastic_net
from ..linear.least_squares import LeastSquaresModel, ols
from ..linear.ridge import RidgeModel, ridge
from ..unsupervised.pca import PrincipalComponents, component_count, of_products
from .stand_in import ModelT, relocated, stand_in
from .totals import Totals

_BAD_CHUNK = (
    "a chunk held NaN, infinity, a negative weight or an unknown label. Add it outside "
    "jit and scan, in one process, to see where."
)


class Moments(Result, kind="moments"):
    """The means and centred products of any number of rows, in O(p²) memory.

    Start with `of` or `empty`, add chunks with `update`, and join streams with `merge`.
    Each returns a new pytree of the same structure, so it can be a `lax.scan` carry.
    `ols`, `ridge`, `lasso`, `elastic_net`, `lda` and `pca` then give the ordinary models.

    >>> moments = esl.Moments.of(X[:60], y[:60]).update(X[60:], y[60:])
    >>> print(moments.n, jnp.allclose(moments.ols().coef, esl.ols(X, y).coef, atol=1e-5))
    100.0 True
    """

    totals: Totals
    response_shape: tuple[int, ...] = eqx.field(static=True)
    schema: Schema = eqx.field(static=True, default=Schema(), kw_only=True, repr=False)

    _remedies = {Status.BAD_INPUT: _BAD_CHUNK}

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        classes: Any = None,
        n_classes: int | None = None,
    ) -> "Moments":
        """The moments of a first chunk, whose dtype they keep.

        `y` is a response, (n,) or (n, t), unless `classes` or `n_classes` declares every
        label that the stream will hold. Without `y`, the moments fit only `pca`.
        """
        if classes is None and n_classes is None:
            sample = _with_response(X, y, sample_weight)
        else:
            sample = classification_sample(X, y, sample_weight, classes, n_classes)
        if sample.schema.encoding is not None:
            raise ValueError(
                "Moments take only numbers, since a later chunk may hold a new level of a "
                "factor. Encode each factor as indicators first."
            )
        return _gathered(sample)

    @classmethod
    def empty(
        cls,
        n_features: int,
        *,
        n_responses: int | None = None,
        classes: Any = None,
        n_classes: int | None = None,
        dtype: Any = float,
    ) -> "Moments":
        """The moments of no rows. `n_responses` is t, for a `y` of shape (n, t), or 0 for none."""
        X = np.zeros((1, size("n_features", n_features)), dtype)
        if classes is None and n_classes is None:
            shape = (
                ()
                if n_responses is None
                else (size("n_responses", n_responses, least=0),)
            )
            t = int(np.prod(shape))
            sample = _with_response(X, np.zeros((1, *shape)) if t else None, None)
        elif n_responses is None:
            sample, t = classification_sample(X, [0], None, classes, n_classes), 0
        else:
            raise ValueError("Give n_responses or classes, not both.")
        totals = Totals.empty(X.shape[1], t, sample.n_classes or 1, sample.dtype)
        return cls(ok_status(), totals, sample.response_shape, schema=sample.schema)

    def update(self, X: Any, y: Any = None, *, sample_weight: Any = None) -> "Moments":
        """These moments with one more chunk, which may have no rows or no weight."""
        self._require_single()
        dtype, labels = self.totals.scale.dtype, self.schema.labels
        names = self.schema.feature_names or column_names(X)
        rows = as_matrix("X", X, names)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        if rows.shape[1] != self.totals.n_features:
            raise ValueError(
                f"X has shape {rows.shape}, but these moments have "
                f"{self.totals.n_features} columns. (A 1-D X is one column.)"
            )
        if not len(rows) and (y is None or as_array("y", y).shape[:1] == (0,)):
            return self
        weight = unlabelled_sample(cast(rows, dtype), sample_weight).weight
        if rows.dtype != dtype and not spans_processes(rows, weight):
            live = None if weight is None else weight != 0
            warn_if_collapsed("X", rows, dtype, live, names)
        if labels is None:
            sample = _with_response(cast(rows, dtype), y, weight)
        else:
            sample = classification_sample(cast(rows, dtype), y, weight, labels.array)
        schema = Schema(names, labels)
        return self.merge(_gathered(dataclasses.replace(sample, schema=schema)))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows."""
        if not isinstance(other, Moments):
            raise ValueError(f"other must be Moments, not {type(other).__name__}.")
        self._require_single()
        other._require_single()
        names = self.schema.feature_names or other.schema.feature_names
        ours, theirs = self._layout(names), other._layout(names)
        for what in ours:
            if ours[what] != theirs[what]:
                raise ValueError(
                    f"These moments have {what} {ours[what]}, but those to be added "
                    f"have {theirs[what]}."
                )
        status, totals = _merged(self.status, self.totals, other.status, other.totals)
        schema = Schema(names, self.schema.labels)
        return Moments(status, totals, self.response_shape, schema=schema)

    def _layout(self, default_names: Any) -> dict[str, Any]:
        labels = self.schema.labels
        return {
            "column count": self.totals.n_features,
            "column names": self.schema.feature_names or default_names,
            "classes": labels and labels.values,
            "response shape": self.response_shape,
            "dtype": self.totals.scale.dtype,
        }

    @property
    def n(self) -> Float[Array, ""]:
        """The sum of the weights."""
        return self.totals.counts.value.sum(axis=-1)

    def ols(self, *, fit_intercept: bool = True) -> LeastSquaresModel:
        """`esljax.ols` on the rows seen."""
        options = design_options(fit_intercept, False)
        fit = functools.partial(ols, fit_intercept=fit_intercept)
        return self._regress(fit, 0.0, 1.0, options)

    def ridge(
        self,
        *,
        alpha: Any = 1.0,
        penalty_factor: Any = None,
        standardize: bool = False,
        fit_intercept: bool = True,
    ) -> RidgeModel:
        """`esljax.ridge` on the rows seen."""
        options: dict[str, Any] = design_options(fit_intercept, standardize)
        alpha = nonnegative("alpha", alpha, {(), self.response_shape}).value
        factor = self._factors(penalty_factor)
        fit = functools.partial(ridge, alpha=alpha, penalty_factor=factor, **options)
        return self._regress(fit, alpha, factor, options)

    def lasso(self, *, alpha: Any = 1.0, **options: Any) -> SparseModel:
        """`esljax.lasso` on the rows seen, with the options of `elastic_net`."""
        return self.elastic_net(alpha=alpha, l1_ratio=1.0, **options)

    def elastic_net(
        self,
        *,
        alpha: Any = 1.0,
        l1_ratio: Any = 0.5,
        penalty_factor: Any = None,
        standardize: bool = False,
        fit_intercept: bool = True,
        init: Any = None,
        tol: Any = None,
        max_iter: Any = 10_000,
    ) -> SparseModel:
        """`esljax.elastic_net` on the rows seen."""
        options: dict[str, Any] = design_options(fit_intercept, standardize)
        fit = functools.partial(
            elastic_net,
            alpha=alpha,
            l1_ratio=l1_ratio,
            penalty_factor=None
            if penalty_factor is None
            else self._factors(penalty_factor),
            init=init,
            tol=tol,
            max_iter=max_iter,
            **options,
        )
        # This solver works from a Gram matrix anyway, and judges its rounding itself.
        return self._regress(fit, np.inf, 1.0, options)

    def _factors(self, given: Any) -> Any:
        """In the order of the columns, since the stand-in rows have no names."""
        names = self.schema.feature_names
        return penalty_factors(given, self.totals.n_features, names).value

    def _regress(
        self, fit: Callable[..., ModelT], alpha: Any, factor: Any, options: Any
    ) -> ModelT:
        if self.schema.labels is not None:
            raise ValueError(
                "These moments are of classes, so they fit only lda and pca."
            )
        if self.response_shape == (0,):
            raise ValueError("These moments have no response, so they fit only pca.")
        self._require_rows()
        rows = stand_in(
            self.totals, alpha, factor, shape=self.response_shape, **options
        )
        model = fit(rows.X, rows.y, sample_weight=self._unless_bad(rows.weight))
        model, status = relocated(model, self.totals, rows)
        report(Result(status))
        return with_schema(model, self.schema)

    def lda(
        self,
        *,
        n_components: int | None = None,
        shrinkage: Any = 0.0,
        priors: Any = None,
    ) -> LDAModel:
        """`esljax.lda` on the rows seen. `shrinkage` must be a number."""
        if self.schema.labels is None:
            raise ValueError(
                "These moments have no classes. For lda, start them with classes= or "
                "n_classes=."
            )
        if isinstance(shrinkage, str):
            raise ValueError(
                "shrinkage must be a number: estimating it needs the rows themselves."
            )
        self._require_rows()
        counts = self._unless_bad(self.totals.counts.value)
        codes = np.arange(len(counts), dtype=np.int32)
        means = Sample(self.totals.means.value, codes, counts, self.schema, codes)
        settings = lda_settings(means, shrinkage, priors, n_components)
        return with_components(
            run(_fit_lda, means, self.totals, *settings), n_components
        )

    def pca(
        self, n_components: int | None = None, *, standardize: bool = False
    ) -> PrincipalComponents:
        """`esljax.pca` on the rows seen. It is `SINGULAR` if rounding hides a variance."""
        self._require_rows()
        found = _components(
            self.status,
            self.totals,
            count=component_count(n_components, self.totals.n_features),
            standardize=switch("standardize", standardize),
        )
        return report(with_schema(found, Schema(self.schema.feature_names)))

    def _unless_bad(self, weight: Array) -> Array:
        """A weight of NaN hands a bad chunk's status on to the fit."""
        return jnp.where(self.ok, weight, jnp.nan) if is_traced(self) else weight

    def _require_rows(self) -> None:
        self._require_single()
        if is_traced(self):
            return
        if np.asarray(self.status):
            raise ValueError(f"These moments cannot be fitted: {_BAD_CHUNK}")
        if not np.asarray(self.totals.counts.value).any():
            raise ValueError(
                "These moments hold no rows with any weight: too few rows."
            )


def _with_response(X: Any, y: Any, sample_weight: Any) -> Sample:
    if y is not None:
        return regression_sample(X, y, sample_weight)
    sample = unlabelled_sample(X, sample_weight)
    return dataclasses.replace(sample, y=np.zeros((len(sample.X), 0), sample.dtype))


def _gathered(sample: Sample) -> Moments:
    status, totals = _totals(sample.X, sample.y, sample.weight, K=sample.n_classes)
    if is_traced(status) or int(status):
        # A chunk with no weight is no fault here.
        weight = sample.weight
        unknown = weight is None or is_traced(weight) or spans_processes(weight)
        if unknown or np.any(np.asarray(weight)):
            sample.raise_if_bad()
    return report(Moments(status, totals, sample.response_shape, schema=sample.schema))


@program("n", light=False, partitioned=True, weighted=True)
def _totals(
    X: Float[Array, "n p"],
    y: Shaped[Array, "n ..."],
    weight: Float[Array, "n"] | None,
    *,
    K: int | None,
) -> tuple[Array, Totals]:
    data, status = clean(X, y, weight, {}, K)
    return jnp.where(status == Status.BAD_INPUT.value, status, 0), Totals.of(data)


@program(light=False, partitioned=True)
def _merged(
    status: Array, totals: Totals, other_status: Array, other: Totals
) -> tuple[Array, Totals]:
    return jnp.maximum(status, other_status), totals.merged(other)


@program(partitioned=True)
def _components(
    status: Array, totals: Totals, *, count: int, standardize: bool
) -> PrincipalComponents:
    whole, p = totals.pooled(), totals.n_features
    (n,), mean = whole.counts.value, jax.tree.map(lambda part: part[0, :p], whole.means)
    products = divide(whole.products.value[:, :p], n)
    found = of_products(mean, products, whole.scale[:p], n, count, standardize)
    return sealed(found, status)


def _fit_lda(
    means: Data,
    totals: Totals,
    shrinkage: Array,
    priors: Array | None,
    first: Prefix | None,
) -> LDAModel:
    """`means` has a row for each class, weighted by its count."""
    moments = ClassMoments.of(means)
    moments = moments._replace(
        offsets=moments.offsets + totals.means.remainder,
        scale=jnp.where(totals.scale > 0, totals.scale, moments.scale),
    )
    matrix = divide(totals.products.value, moments.degrees_of_freedom)
    return discriminant(
        PooledCovariance(moments, matrix),
        shrinkage,
        priors,
        first,
        has_rows=False,
    )
