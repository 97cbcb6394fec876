"""The penalised multinomial likelihood, in scaled columns, and the model that it gives."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.data import Data, finite
from .._core.grid import from_largest, sparse_grid
from .._core.linalg import divide
from .._core.linear import Linear
from .._core.model import ProbabilisticClassifier
from .._core.moments import Centered, Design, mean_deviation, scaled_design
from .._core.status import Status, flag
from .._core.tiling import only_if
from .._solvers.gradient_descent import descend
from .._solvers.newton import Solution, at_optimum, newton
from .._solvers.row_loss import RowLoss

_ROWS_SAMPLED = 11
_NEWTON_STEPS = 100


class LogisticModel(Linear, ProbabilisticClassifier):
    """A logistic fit. `present` marks the classes that had any weight.

    `residual` is the larger of the gradient and the Newton decrement at the last step,
    with columns scaled to unit size.
    """

    present: Bool[Array, "K"]
    alpha: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    @property
    def df(self) -> Int[Array, ""]:
        """The number of columns with a nonzero coefficient."""
        used = self.coef != 0
        return (used if used.ndim == self.center.ndim else used.any(axis=-1)).sum(
            axis=-1
        )

    @property
    def intercept(self) -> Float[Array, "*K"]:
        """The constant in `X @ coef + intercept`. For K > 2 classes these sum to zero."""
        return super().intercept - self._common_intercept()

    def _common_intercept(self) -> Float[Array, "*K"]:
        # Under an L1 term `coef` need not sum to zero, so neither would the intercepts.
        if self.coef.ndim == self.center.ndim:
            return jnp.zeros_like(self.level)
        mean = super().intercept.mean(axis=-1, keepdims=True, where=self.present)
        return jnp.where(self.present, mean, 0)

    def _output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return self._contrasts(X) - self._common_intercept()

    def _contrasts(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores = super()._output(X)
        if scores.ndim == 1:
            scores = jnp.stack([jnp.zeros_like(scores), scores], axis=1)
        return jnp.where(self.present, scores, -jnp.inf)


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    return jnp.logaddexp(x, 0)


# The built-in rule evaluates the logarithm, which Newton's steps never need.
_softplus.defjvps(lambda dx, _, x: dx * jax.nn.sigmoid(x))


def _log_odds_against(
    codes: Int[Array, "n"], present: Bool[Array, "K"], scores: Float[Array, "n K"]
) -> Float[Array, "n"]:
    """log((1 − p) / p) for each row's own class. Two classes have a single score."""
    if scores.shape[1] == 1:
        return jnp.where(codes == 1, -scores[:, 0], scores[:, 0])
    own = codes[:, None] == jnp.arange(len(present))
    rivals = (present | (present.sum() < 2)) & ~own
    rival = jax.nn.logsumexp(jnp.where(rivals, scores, -jnp.inf), axis=1)
    return rival - jnp.where(own, scores, 0).sum(axis=1)


def _centered_on_bulk(data: Data, fit_intercept: bool) -> Centered:
    """Centre on the mean, unless an extreme row drags it outside the bulk of a column.

    Such a row soon drops out of the likelihood, and its mean would leave the other rows
    looking like a copy of the intercept.
    """
    X, share = lax.stop_gradient((data.given_X, data.share))
    zero = jnp.zeros_like(X[0])
    if not fit_intercept:
        return Centered(data.given_X, data.share, zero, zero)
    marks = (jnp.arange(_ROWS_SAMPLED, dtype=X.dtype) + 0.5) / _ROWS_SAMPLED
    rows = jnp.searchsorted(jnp.cumsum(share), marks, method="compare_all")
    sampled = finite(X.at[rows].get(mode="clip"))
    low, high = _second_lowest(sampled), -_second_lowest(-sampled)
    center = jnp.clip(low + mean_deviation(X, share, low), low, high)
    return Centered(data.given_X, data.share, center, zero)


def _second_lowest(rows: Float[Array, "m p"]) -> Float[Array, "p"]:
    lowest = jnp.arange(len(rows))[:, None] == rows.argmin(axis=0)
    return jnp.where(lowest, jnp.inf, rows).min(axis=0)


class Controls(NamedTuple):
    """What every logistic fit takes besides `alpha`. `l1_ratio` is None for no L1 term."""

    l1_ratio: Any
    factor: Any
    tol: Any
    max_iter: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logistic:
    """θ has a row for each column of `A`, whose last is the intercept's if there is one."""

    design: Design
    A: Float[Array, "n q"]
    share: Float[Array, "n"]
    codes: Int[Array, "n"]
    counts: Float[Array, "K"]
    control: Controls
    fit_intercept: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, data: Data, control: Controls, fit_intercept: bool, standardize: bool
    ) -> "Logistic":
        share = data.share
        design = scaled_design(
            _centered_on_bulk(data, fit_intercept), share, standardize
        )
        A = jnp.pad(design.Z, ((0, 0), (0, fit_intercept * 1)), constant_values=1)
        return cls(
            design,
            A,
            share,
            data.y,
            divide(data.counts, data.n),
            control,
            fit_intercept,
        )

    @property
    def present(self) -> Bool[Array, "K"]:
        return self.counts > 0

    @property
    def scored(self) -> Bool[Array, "K"]:
        """For each column of θ, whether it is fitted."""
        enough = self.present.sum() >= 2
        return enough[None] if len(self.present) == 2 else self.present & enough

    def _per_row(self, values: Float[Array, "p"]) -> Float[Array, "q 1"]:
        return jnp.pad(values, (0, self.fit_intercept * 1))[:, None]

    def penalized(self, alpha: Array) -> tuple[RowLoss, Float[Array, "q 1"] | None]:
        """The smooth part of the objective, and the weights of its L1 term."""
        unit, l1_ratio = self.design.penalty_unit, self.control.l1_ratio
        weight = alpha * self.control.factor * unit
        l1 = None if l1_ratio is None else self._per_row(l1_ratio * weight)
        l2 = self._per_row(
            (weight if l1_ratio is None else (1 - l1_ratio) * weight) * unit
        )
        against = functools.partial(_log_odds_against, self.codes, self.present)
        movable = jnp.broadcast_to(self.scored, (len(l2), len(self.scored)))
        pinned = jnp.ones_like(l2, bool) if l1 is None else l1 == 0
        return RowLoss(
            lambda scores: _softplus(against(scores)),
            self.A,
            self.share,
            l2,
            movable,
            pinned,
        ), l1

    def start(self, alpha: Array, init: Any = None) -> Float[Array, "q K"]:
        """The intercept-only fit, or `init` if its objective is lower."""
        loss, _ = self.penalized(alpha)
        logs = jnp.log(jnp.where(self.present, self.counts, 1))
        level = logs[1:] - logs[0] if len(logs) == 2 else logs
        null = jnp.zeros(loss.movable.shape, logs.dtype)
        null = loss.admissible(null.at[-1].set(level * self.fit_intercept))
        if init is None:
            return null
        coef, center, level = init
        coef = coef.reshape(len(center), -1)
        rows = [
            coef * self.design.scale[:, None],
            level + (self.design.center - center) @ coef,
        ]
        return self._better(alpha, jnp.vstack(rows[: 1 + self.fit_intercept]), null)

    def _better(self, alpha: Array, guess: Array, safe: Array) -> Float[Array, "q K"]:
        loss, l1 = self.penalized(alpha)

        def objective(theta: Array) -> Array:
            sparsity = 0 if l1 is None else (l1 * jnp.abs(theta)).sum()
            return loss.value(theta, self.A @ theta) + sparsity

        guess = loss.admissible(guess)
        return jnp.where(objective(guess) < objective(safe), guess, safe)

    def _newton(
        self, loss: RowLoss, l1: Array | None, start: Array, max_iter: Array
    ) -> Solution:
        free = (loss.l2 == 0) if l1 is None else (loss.l2 == 0) & (l1 == 0)
        unpenalized = free.all() & self.scored.any()

        def separates(scores: Array) -> Array:
            def all_right() -> Array:
                # A margin, so that rows tied at the boundary do not pass by rounding.
                wrong = _log_odds_against(self.codes, self.present, scores) > -0.1
                return ~(wrong & (self.share > 0)).any()

            return only_if(unpenalized, all_right, jnp.zeros_like(scores[0, 0], bool))

        columns = self._per_row(jnp.ones_like(self.design.scale)) > 0
        return newton(
            loss, l1, separates, free & columns, start, self.control.tol, max_iter
        )

    def solve(
        self,
        alpha: Array,
        start: Array,
        optimizer: optax.GradientTransformation | None = None,
    ) -> Solution:
        """Find θ. Call it on values that carry no gradient."""
        loss, l1 = self.penalized(alpha)
        tol, max_iter = self.control.tol, self.control.max_iter
        if optimizer is None:
            return self._newton(loss, l1, start, max_iter)

        def objective(theta: Array) -> Array:
            theta = jnp.where(loss.movable, theta, 0)
            return loss.value(theta, self.A @ theta)

        theta, n_iter, residual = descend(objective, start, optimizer, tol, max_iter)
        theta = theta - loss.drift(theta)
        status = flag(Status.NOT_CONVERGED, ~(residual <= tol))

        def diagnose() -> Array:
            # A small gradient does not show that a minimum exists. Newton's steps do.
            verdict = self._newton(loss, l1, start, jnp.asarray(_NEWTON_STEPS)).status
            return jnp.where(verdict > Status.NOT_CONVERGED, verdict, status)

        free_columns = (alpha * self.control.factor == 0).any()
        return Solution(
            theta, n_iter, residual, only_if(free_columns, diagnose, status)
        )

    def model(self, alpha: Array, found: Solution) -> LogisticModel:
        """The model at a solution, with its derivatives."""
        loss, l1 = self.penalized(alpha)
        frozen, _ = lax.stop_gradient(self).penalized(lax.stop_gradient(alpha))
        theta = at_optimum(loss, frozen, l1, found.theta)
        scale = self.design.scale
        coef = theta[: len(scale)] / scale[:, None]
        level = theta[-1] if self.fit_intercept else jnp.zeros_like(theta[-1])
        if len(self.present) == 2:
            coef, level = coef[:, 0], level[0]
        return LogisticModel(
            jnp.maximum(found.status, flag(Status.ONE_CLASS, ~self.scored.any())),
            coef=coef,
            center=self.design.center,
            level=level,
            fit_intercept=self.fit_intercept,
            present=self.present,
            alpha=alpha,
            n_iter=found.n_iter,
            residual=found.residual,
        )

    def path(self, alphas: Float[Array, "steps"]) -> LogisticModel:
        """The models at each penalty, stacked."""
        frozen = lax.stop_gradient(self)

        Known = tuple[Array, Array]

        def step(known: Known, alpha: Array) -> tuple[Known, Solution]:
            # On a grid that is even in logs, each move is much like the one before.
            last, before = known
            guess = jnp.where((2 * last - before) * last > 0, 2 * last - before, 0)
            found = frozen.solve(alpha, frozen._better(alpha, guess, last))
            return (found.theta, last), found

        def solve_all(decreasing: Array) -> Solution:
            return lax.scan(step, (frozen.start(decreasing[0]),) * 2, decreasing)[1]

        found = from_largest(solve_all, lax.stop_gradient(alphas))
        return lax.map(jax.checkpoint(lambda pair: self.model(*pair)), (alphas, found))

    def default_grid(self, ratio: Array, n_alphas: int) -> Float[Array, "steps"]:
        factor, l1_ratio = self.control.factor, self.control.l1_ratio
        zero = jnp.zeros((), factor.dtype)

        def restricted(problem: Logistic) -> RowLoss:
            loss, _ = problem.penalized(zero)
            return dataclasses.replace(
                loss, movable=loss.movable & (self._per_row(factor) == 0)
            )

        frozen = lax.stop_gradient(self)
        null, loss = frozen.start(zero), restricted(frozen)

        def fit_free_columns() -> Array:
            return frozen._newton(loss, None, null, frozen.control.max_iter).theta

        theta = only_if((factor == 0).any(), fit_free_columns, null)
        theta = at_optimum(restricted(self), loss, None, theta)
        gradient = self.penalized(zero)[0].gradient(theta, self.A @ theta)[
            : len(factor)
        ]
        # Free columns are fitted only so closely, which must not let the next one in.
        margin = 1 + (factor == 0).any() * self.control.tol / 10
        weight = factor * self.design.penalty_unit / margin
        return sparse_grid(
            gradient.T, weight, zero if l1_ratio is None else l1_ratio, ratio, n_alphas
        )
