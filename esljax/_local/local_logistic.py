"""Local logistic regression: a weighted likelihood at each query (ESL 6.5)."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from .._core.data import Data, classification_sample
from .._core.derivatives import implicit
from .._core.linalg import damped_cholesky, eps, unit_diagonal
from .._core.model import ProbabilisticClassifier
from .._core.run import run
from .._core.settings import nonnegative, stopping
from .._core.status import Status, flag, worst
from .._core.sums import long_dot
from .._core.tiling import select
from .kernel_model import KernelModel, kernel_fields, nan_where, window_settings
from .kernels import Kernel, checked_kernel
from .local_basis import MOST_TERMS, checked_degree, local_terms, n_terms
from .windows import Window

_MOST_HALVINGS = 30

Coef = Float[Array, "J q"]


class _Likelihood(NamedTuple):
    """One window's problem. Class 0 is the heaviest, and the J others have a logit each."""

    basis: Float[Array, "q c"]
    share: Float[Array, "c"]
    own: Bool[Array, "K c"]
    present: Bool[Array, "K"]
    penalty: Float[Array, "q"]

    def _scores(self, coef: Coef) -> Float[Array, "K c"]:
        logits = (coef[:, :, None] * self.basis).sum(axis=1)
        scores = jnp.concatenate([jnp.zeros_like(logits[:1]), logits])
        return jnp.where(self.present[:, None], scores, -jnp.inf)

    def _probabilities(self, coef: Coef) -> tuple[Array, Array]:
        """Each probability, and its complement, which is not found by subtraction."""
        proba = jax.nn.softmax(self._scores(coef), axis=0)
        rivals = ~jnp.eye(len(proba), dtype=bool)[:, :, None]
        return proba, jnp.where(rivals, proba, 0).sum(axis=1)

    def loss(self, coef: Coef) -> Float[Array, ""]:
        scores = self._scores(coef)
        own = jnp.where(self.own, scores, 0).sum(axis=0)
        margins = jnp.where(self.own, -jnp.inf, scores - own)
        top = jnp.maximum(margins.max(axis=0), 0)
        losses = top + jnp.log1p(jnp.expm1(-top) + jnp.exp(margins - top).sum(axis=0))
        return (self.share * losses).sum() + (self.penalty * coef**2).sum() / 2

    def gradient(self, coef: Coef) -> Coef:
        proba, complement = self._probabilities(coef)
        residuals = self.share * jnp.where(self.own, -complement, proba)[1:]
        return (residuals[:, None] * self.basis).sum(axis=2) + self.penalty * coef

    def inverse_hessian(self, coef: Coef, rhs: Coef) -> Coef:
        proba, complement = (part[1:] for part in self._probabilities(coef))
        same = jnp.eye(len(coef), dtype=bool)[:, :, None]
        curvature = self.share * proba * jnp.where(same, complement, -proba[:, None])
        weighted = curvature[:, None] * self.basis[:, None]
        hessian = long_dot(weighted, self.basis.T)
        penalty = jnp.where(self.present[1:, None], self.penalty, 0).ravel()
        unit, factor = unit_diagonal(hessian.reshape(coef.size, -1) + jnp.diag(penalty))
        solved = cho_solve((damped_cholesky(unit), True), factor * rhs.ravel())
        return (factor * solved).reshape(coef.shape)

    def separates(self, coef: Coef) -> Bool[Array, ""]:
        """Whether every row's own class scores highest, so that no maximum exists."""
        scores = self._scores(coef)
        own = jnp.where(self.own, scores, 0).sum(axis=0)
        right = (self.own | (scores < own)).all(axis=0)
        return (right | (self.share == 0)).all() & ~self.penalty.any()


class _Iterate(NamedTuple):
    coef: Coef
    loss: Float[Array, ""]
    change: Float[Array, ""]
    steps: Float[Array, ""]


def _maximize(
    problem: _Likelihood, start: Coef, tol: Array, max_iter: Array
) -> _Iterate:
    """Newton's method. The basis is orthonormal, so a step's size is the change in logits."""
    first = problem.loss(start)

    def unfinished(state: _Iterate) -> Array:
        # Once the loss has vanished, further steps only inflate separating logits.
        vanished = state.loss <= eps(first) * first
        return (state.change > tol) & ~vanished & (state.steps < max_iter)

    def advance(state: _Iterate) -> _Iterate:
        step = problem.inverse_hessian(state.coef, problem.gradient(state.coef))
        ceiling = state.loss * (1 + 32 * eps(first))

        def attempt(trial: tuple[Array, Array]) -> tuple[Array, Array]:
            length = trial[0] / 2
            return length, problem.loss(state.coef - length * step)

        length, loss = lax.while_loop(
            lambda trial: ~(trial[1] <= ceiling) & (trial[0] > 0.5**_MOST_HALVINGS),
            attempt,
            (jnp.full_like(first, 2), jnp.full_like(first, jnp.inf)),
        )
        coef = state.coef - length * step
        change = (jnp.abs(step) / (1 + jnp.abs(coef))).max()
        stuck = state._replace(steps=max_iter)
        return select(
            loss <= ceiling, _Iterate(coef, loss, change, state.steps + 1), stuck
        )

    initial = _Iterate(
        start, first, jnp.full_like(first, jnp.inf), jnp.zeros_like(first)
    )
    return lax.while_loop(unfinished, advance, initial)


def _local_scores(
    degree: int,
    n_classes: int,
    window: Window,
    codes: Int[Array, "c"],
    alpha: Array,
    tol: Array,
    max_iter: Array,
) -> tuple[Float[Array, "K"], Int[Array, ""]]:
    """The logits at one query, and the status of its fit."""
    own = (codes == jnp.arange(n_classes)[:, None]) & (window.share > 0)
    mass = jnp.where(own, window.share, 0).sum(axis=1)
    heaviest = mass.argmax()
    own, mass = (jnp.roll(part, -heaviest, axis=0) for part in (own, mass))
    present = (mass > 0).at[0].set(True)
    log_mass = jnp.log(jnp.where(mass > 0, mass, 1))
    logits = log_mass[1:] - log_mass[0]
    status = flag(Status.ONE_CLASS, present.sum() < 2)

    if terms := local_terms(window, degree):
        ones = jnp.ones_like(window.share)[None]
        basis = jnp.concatenate([ones, *(block.values for block in terms)])
        target = jnp.concatenate([ones[0, :1], *(block.target for block in terms)])
        constant = jnp.arange(len(basis)) == 0
        problem = _Likelihood(basis, window.share, own, present, alpha * ~constant)
        start = jnp.where(present[1:, None] & constant, logits[:, None], 0)
        fixed, start, tol, max_iter = lax.stop_gradient((problem, start, tol, max_iter))
        last = _maximize(fixed, start, tol, max_iter)
        separated = fixed.separates(last.coef)
        solved = (last.change <= tol) & ~separated

        def inverse(rhs: Coef) -> Coef:
            return jnp.where(solved, fixed.inverse_hessian(last.coef, rhs), 0)

        logits = implicit(last.coef, problem.gradient, inverse) @ target
        logits = jnp.where(solved, logits, lax.stop_gradient(logits))
        status = worst(
            status,
            flag(Status.NOT_CONVERGED, ~solved),
            flag(Status.SEPARATED, separated),
        )

    scores = jnp.concatenate([jnp.zeros_like(logits[:1]), logits])
    scores = jax.nn.log_softmax(jnp.where(present, scores, -jnp.inf))
    return jnp.roll(scores, heaviest), worst(
        status, flag(Status.TOO_FEW_ROWS, window.empty)
    )


class LocalLogistic(KernelModel, ProbabilisticClassifier):
    """A classifier that fits a logistic model at each query. Its scores are log probabilities."""

    codes: Int[Array, "n"]
    alpha: Float[Array, ""]
    tol: Float[Array, ""]
    max_iter: Float[Array, ""]
    degree: int = eqx.field(static=True)
    n_classes: int = eqx.field(static=True)

    def local_status(self, X: Any) -> Int[Array, "m"]:
        """The `Status` of the fit at each query.

        `ONE_CLASS` and `SEPARATED` windows give probabilities at or near 0 and 1, and an
        empty one, `TOO_FEW_ROWS`, gives NaN.
        """
        codes = self._evaluate(LocalLogistic._status_codes, X)
        return jnp.where(jnp.isnan(codes), Status.BAD_INPUT.value, codes).astype(
            jnp.int32
        )

    def _fits(self, X: Float[Array, "m p"]) -> tuple[Array, Array]:
        K = self.n_classes
        return self._windows().map(
            functools.partial(_local_scores, self.degree, K),
            X,
            self._in_order(self.codes),
            arrays=n_terms(self.n_features, self.degree) * (K - 1) ** 2 + 2 * K,
            shared=(self.alpha, self.tol, self.max_iter),
        )

    def _status_codes(self, X: Float[Array, "m p"]) -> Float[Array, "m"]:
        # As floats, so that a bad query or a failed model shows as NaN.
        return self._fits(X)[1].astype(X.dtype)

    def _output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores, status = self._fits(X)
        return nan_where(status == Status.TOO_FEW_ROWS.value, scores)


def local_logistic(
    X: Any,
    y: Any,
    *,
    bandwidth: Any = None,
    span: Any = None,
    degree: int = 1,
    kernel: Kernel = "tricube",
    alpha: Any = 0.0,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    tol: Any = None,
    max_iter: Any = 50,
) -> LocalLogistic:
    """At each x₀, fit polynomial logits by kernel-weighted likelihood (ESL 6.5).

    The objective is `mean log loss + alpha/2·Σ variance of each logit`, both under the
    window's weights, with logits taken against its heaviest class. `X` is (n, p), and
    `y` holds any labels. `bandwidth`, `span`, `degree` and `kernel` are as in
    `local_regression`. Newton's method runs when a query is made, until the logits move
    by less than `tol` (1e-3 in float32, 1e-7 in float64) or for `max_iter` steps.

    Narrow windows are often separated: `model.local_status(X)` says which, and any
    `alpha` above zero prevents it. The scores are differentiable in `X`, the weights,
    the queries, `bandwidth` and `alpha`.

    >>> model = esl.local_logistic(X[:, 0], labels, span=0.8)
    >>> print(model.predict([-1.5, 1.5]))
    ['low' 'high']
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    degree = checked_degree(degree, sample.n_columns)
    count = n_terms(sample.n_columns, degree) * ((sample.n_classes or 0) - 1)
    if degree and count > MOST_TERMS:
        raise ValueError(
            f"These classes, columns and degree make {count} coefficients to fit at "
            f"every query, and the limit is {MOST_TERMS}. Lower the degree."
        )
    return run(
        _fit,
        sample,
        *window_settings(sample, bandwidth, span),
        nonnegative("alpha", alpha),
        *stopping(tol, max_iter, sample.dtype, tol32=1e-3, tol64=1e-7),
        degree=degree,
        kernel=checked_kernel(kernel),
    )


def _fit(
    data: Data,
    bandwidth: Array | None,
    span: Array | None,
    alpha: Array,
    tol: Array,
    max_iter: Array,
    *,
    degree: int,
    kernel: Kernel,
) -> LocalLogistic:
    assert data.n_classes is not None
    fields = kernel_fields(data, bandwidth, span, kernel)
    one_class = (data.counts > 0).sum() < 2
    fields["status"] = worst(fields["status"], flag(Status.ONE_CLASS, one_class))
    return LocalLogistic(
        **fields,
        codes=data.y,
        alpha=alpha,
        tol=tol,
        max_iter=max_iter,
        degree=degree,
        n_classes=data.n_classes,
    )
