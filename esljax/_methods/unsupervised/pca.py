"""Principal components (ESL 14.5.1)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.arrays import as_matrix, cast
from ..._contract.compiling import program
from ..._contract.data import Data, weight_beyond
from ..._contract.model import with_schema
from ..._contract.row_blocks import RowBlocks
from ..._contract.run import reported, run_closed_form
from ..._contract.sample import unlabelled_sample
from ..._contract.settings import size, switch
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.floats import (
    all_finite,
    are_in_range,
    diagonal_of,
    divide,
    eps,
    mask_rows,
    safe_sqrt,
)
from ..._numerics.gaussians import rounded_sum
from ..._objective.gram import Gram
from ..._solvers.orthogonal.principal_axes import (
    Axes,
    Graded,
    by_gram,
    by_smaller_gram,
    gram_times,
    moving_axes,
    spans_columns,
)
from ..._solvers.orthogonal.unit_problem import UnitProblem
from ..bases.step import Step

# One pass takes its sums about the mean of this many rows, and needs that near the true mean.
_ROWS_SAMPLED, _MOST_CANCELLATION = 64, 4
# A variance from sums alone must be this many times the rounding of the largest.
_LEAST_VARIANCE = 1000
# Loadings often tie in size, as a factor's two do, and rounding must not then choose the sign.
_NEAR_TIE = 1 - 1e-4


class PrincipalComponents(Step, kind="principal_components"):
    """`transform` gives `(X - mean) / scale @ loadings`.

    `variances` are those of the components, and `total_variance` is that of all the columns.
    `remainder` is what rounding took from `mean`.
    """

    mean: Float[Array, "p"]
    remainder: Float[Array, "p"]
    scale: Float[Array, "p"]
    loadings: Float[Array, "p k"]
    variances: Float[Array, "k"]
    total_variance: Float[Array, ""]

    trainable_fields = ("mean", "loadings")
    _remedies = {
        Status.SINGULAR: (
            "the smallest variances are lost in the rounding of these sums. Ask for fewer "
            "components, standardise, or use float64."
        ),
    }

    @property
    def n_features(self) -> int:
        return self.mean.shape[-1]

    @property
    def explained_variance_ratio(self) -> Float[Array, "k"]:
        """Each component's share of the total variance."""
        return divide(self.variances, self.total_variance[..., None])

    @property
    def _outputs(self) -> Schema:
        return Schema(tuple(f"PC{k + 1}" for k in range(self.variances.shape[-1])))

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m k"]:
        return (X - self.mean - self.remainder) / self.scale @ self.loadings

    def inverse_transform(self, scores: Any) -> Float[Array, "m p"]:
        """The rows that have these scores, and lie in the span of the components."""
        self._require_single()
        scores, count = as_matrix("scores", scores), len(self.variances)
        if scores.shape[1] != count:
            raise ValueError(
                f"scores must have a column for each of {count} components, not "
                f"{scores.shape[1]}."
            )
        bare = with_schema(self, Schema())
        return _rebuilt(bare, cast(scores, self.mean.dtype))


@program("m")
def _rebuilt(
    model: PrincipalComponents, scores: Float[Array, "m k"]
) -> Float[Array, "m p"]:
    return model.mean + (model.remainder + scores @ model.loadings.T * model.scale)


@takes_formula
def pca(
    X: Any,
    n_components: int | None = None,
    *,
    sample_weight: Any = None,
    standardize: bool = False,
) -> PrincipalComponents:
    """Find the orthogonal directions along which the rows vary most (ESL 14.5.1).

    `X` is (n, p), tall or wide, and `n_components` is by default min(n, p). As in
    R's `prcomp`, variances divide by n − 1, and `standardize` gives the components of the
    correlation matrix. The largest entry of each column of `loadings` is positive, or the first
    of those that tie. Components past the rank of `X` are zero.

    The step is differentiable in `X` and `sample_weight`. Among components of equal variance the
    choice of directions is arbitrary, and is held fixed.

    >>> step = esl.pca(X * jnp.array([1.0, 10.0, 1.0]), 2)
    >>> print(step.loadings[:, 0].round() + 0, step.transform(X).shape)
    [0. 1. 0.] (100, 2)
    """
    sample = unlabelled_sample(X, sample_weight).with_every_level()
    count = component_count(n_components, min(sample.X.shape))
    options = {"count": count, "standardize": switch("standardize", standardize)}
    if (blocks := RowBlocks.of(sample)) is not None:
        each = blocks.map(_sums_of_block, *_sampled(blocks.X, blocks.share))
        found, reliable = _of_block_sums(each, blocks.n, **options)
        if reliable:
            return reported(found, sample)
    return run_closed_form._replace(padded="n")(_fit, sample, **options)


def component_count(n_components: Any, most: int) -> int:
    return (
        most if n_components is None else size("n_components", n_components, most=most)
    )


class _Spread(NamedTuple):
    """Each column's mean and root mean square."""

    mean: Float[Array, "p"]
    remainder: Float[Array, "p"]
    deviation: Float[Array, "p"]

    def unit(self, standardize: bool) -> Float[Array, "p"]:
        """Unstandardised columns share one, which keeps their squares in range."""
        own = self.deviation if standardize else lax.stop_gradient(self.deviation.max())
        return jnp.broadcast_to(jnp.where(own > 0, own, 1), self.deviation.shape)

    def leading(self, axes: Axes, n: Array, standardize: bool) -> PrincipalComponents:
        """The `components` of the axes that were wanted."""
        V, singular = (values[..., : len(axes.kept)] * axes.kept for values in axes[:2])
        return self.components(V, singular**2, n, standardize)

    def components(
        self,
        V: Float[Array, "p k"],
        squares: Float[Array, "k"],
        n: Array,
        standardize: bool,
    ) -> PrincipalComponents:
        """From axes of the columns in their `unit`, and the mean square along each."""
        unit, spare = self.unit(standardize), weight_beyond(n, 1)
        unbiased = jnp.where(spare > 0, divide(n, spare), 1)
        scale, factor = jnp.ones_like(unit), unit[0] ** 2 * unbiased
        if standardize:
            scale = jnp.where(self.deviation > 0, unit * jnp.sqrt(unbiased), 1)
            factor = jnp.ones_like(factor)
        leading = (jnp.abs(V) >= _NEAR_TIE * jnp.abs(V).max(axis=0)).argmax(axis=0)
        sign = jnp.where(jnp.take_along_axis(V, leading[None], axis=0) < 0, -1, 1)
        return PrincipalComponents(
            flag(Status.TOO_FEW_ROWS, spare <= 0),
            self.mean,
            self.remainder,
            scale,
            loadings=V * sign,
            variances=factor * squares,
            total_variance=factor * ((self.deviation / unit) ** 2).sum(),
        )


def _fit(data: Data, *, count: int, standardize: bool) -> PrincipalComponents:
    frozen, wanted = lax.stop_gradient(data), jnp.ones(count, bool)
    n, p = data.given_X.shape
    quick = _by_one_pass if p <= n else _by_rows
    (spread, axes), status = data.routes.join_frozen(
        *quick(frozen, wanted, standardize),
        functools.partial(_by_graded_svd, frozen, wanted, standardize),
    )
    found = spread.leading(axes, frozen.n, standardize)
    formula = _moving_standardized if standardize else _moving_as_given
    found = data.routes.with_derivative_of(formula, found, data, axes)
    return dataclasses.replace(found, status=worst(found.status, status))


Quick = tuple[tuple[_Spread, Axes], Bool[Array, ""]]


def _sampled(X: Any, share: Any) -> tuple[Any, Any]:
    stride = max(len(X) // _ROWS_SAMPLED, 1)
    return X[::stride], share[::stride]


def _origin(rows: Float[Array, "m p"], share: Float[Array, "m"]) -> Float[Array, "p"]:
    return centered(rows, divide(share, share.sum())).center


def _by_one_pass(data: Data, wanted: Array, standardize: bool) -> Quick:
    X, share = data.given_X, data.share
    origin = _origin(*_sampled(X, share))
    gram = Gram.of(lambda rows, w: mask_rows(w > 0, rows - origin), X, share, True)
    return _by_sums(gram, origin, wanted, standardize)


def _sums_of_block(
    X: Float[Array, "n p"], share: Float[Array, "n"], *sampled: Array
) -> tuple[Gram, Float[Array, "p"]]:
    origin = _origin(*sampled)
    return Gram.on_one_core(X, share, origin), origin


@program(light=False)
def _of_block_sums(
    each: list[tuple[Gram, Array]], n: Array, *, count: int, standardize: bool
) -> tuple[PrincipalComponents, Bool[Array, ""]]:
    """The quick route. A bad value in any block makes it unreliable."""
    grams, origins = zip(*each, strict=True)
    gram = Gram(
        jnp.stack([own.moments for own in grams]).sum(axis=0), fit_intercept=True
    )
    (spread, axes), reliable = _by_sums(
        gram, origins[0], jnp.ones(count, bool), standardize
    )
    found = spread.leading(axes, n, standardize)
    return found, reliable & all_finite(found)


def _by_sums(
    gram: Gram, origin: Float[Array, "p"], wanted: Array, standardize: bool
) -> Quick:
    variances = diagonal_of(gram.matrix)
    spread = _Spread(*rounded_sum(origin, gram.mean), safe_sqrt(variances))
    unit = spread.unit(standardize)
    axes, reliable = by_gram(gram.matrix / unit / unit[:, None], wanted)
    accurate = are_in_range(variances) & (gram.squares < _MOST_CANCELLATION * variances)
    return (spread, axes), reliable & (accurate | ~gram.varies).all()


def _scaled_rows(data: Data, standardize: bool) -> tuple[_Spread, Float[Array, "n p"]]:
    """The B for which BᵀB holds the mean products."""
    columns = centered(data.given_X, data.share)
    deviation = root_mean_square(columns.values, data.share)
    spread = _Spread(columns.center, columns.remainder, deviation)
    return spread, safe_sqrt(data.share)[:, None] * columns.values / spread.unit(
        standardize
    )


def _by_rows(data: Data, wanted: Array, standardize: bool) -> Quick:
    spread, B = _scaled_rows(data, standardize)
    axes, reliable = by_smaller_gram(B, wanted)
    return (spread, axes), reliable


def _by_graded_svd(
    data: Data, wanted: Array, standardize: bool
) -> tuple[_Spread, Axes]:
    spread, _ = _scaled_rows(data, standardize)
    blank = jnp.zeros_like(data.given_X[:, :1])
    problem = UnitProblem.of(dataclasses.replace(data, unmasked_y=blank), True)
    sizes = spread.deviation / spread.unit(standardize)
    return spread, Graded.of(problem.A, blank, sizes, problem.noise, wanted).axes


def _moving(standardize: bool, data: Data, axes: Axes) -> PrincipalComponents:
    spread, B = _scaled_rows(data, standardize)
    complete = spans_columns(axes, spread.deviation > 0)
    V = moving_axes(gram_times(B), axes, complete, each=True)
    return spread.components(V, ((B @ V) ** 2).sum(axis=0), data.n, standardize)


_moving_as_given, _moving_standardized = (
    functools.partial(_moving, s) for s in (False, True)
)


def of_products(
    mean: tuple[Array, Array],
    products: Float[Array, "p p"],
    scale: Float[Array, "p"],
    n: Array,
    count: int,
    standardize: bool,
) -> PrincipalComponents:
    """From the mean products of the centred columns, which are in units of `scale`."""
    spread = _Spread(*mean, scale * safe_sqrt(diagonal_of(products)))
    ratio = scale / spread.unit(standardize)
    matrix = products * ratio * ratio[:, None]
    axes, _ = by_gram(lax.stop_gradient(matrix), jnp.ones(count, bool))
    values = axes.singular**2
    lost = values[count - 1] < _LEAST_VARIANCE * eps(values) * values[0]
    V = moving_axes(lambda V: matrix @ V, axes, True, each=True)
    squares = jnp.maximum((V * (matrix @ V)).sum(axis=0), 0)
    found = spread.components(V, squares, n, standardize)
    return dataclasses.replace(
        found, status=worst(found.status, flag(Status.SINGULAR, lost))
    )
