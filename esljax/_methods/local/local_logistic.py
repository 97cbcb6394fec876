"""Local logistic regression: a weighted likelihood at each query (ESL 6.5)."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.model import ProbabilisticClassifier
from ..._contract.run import run_light
from ..._contract.sample import classification_sample
from ..._contract.settings import nonnegative, stopping
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.derivatives import implicit
from ..._numerics.floats import eps, mask_rows
from ..._numerics.sums import long_dot
from ..._objective.multinomial import Multinomial
from ..._solvers.penalized.hessians import Dense
from ..._solvers.smooth.newton import Step, moved, newton_raphson
from .kernel_model import KernelModel, kernel_fields, window_settings
from .kernels import Kernel, checked_kernel
from .local_basis import MOST_TERMS, checked_degree, local_terms, n_terms
from .windows import Window

Coef = Float[Array, "J q"]


def _as_eta(logits: Float[Array, "J c"]) -> Float[Array, "c *K"]:
    return logits[0] if len(logits) == 1 else jnp.pad(logits, ((1, 0), (0, 0))).T


class _Likelihood(NamedTuple):
    """One window's problem. Class 0 is the heaviest, and the J others have a logit each."""

    family: Multinomial
    basis: Float[Array, "q c"]
    codes: Int[Array, "c"]
    share: Float[Array, "c"]
    penalty: Float[Array, "q"]

    def _logits(self, coef: Coef) -> Float[Array, "J c"]:
        return (coef[:, :, None] * self.basis).sum(axis=1)

    def _data_loss(self, logits: Float[Array, "J c"]) -> Float[Array, ""]:
        return (self.share * self.family.loss(_as_eta(logits), self.codes)).sum()

    def loss(self, coef: Coef) -> Float[Array, ""]:
        return self._data_loss(self._logits(coef)) + (self.penalty * coef**2).sum() / 2

    def inverse_hessian(self, coef: Coef, rhs: Coef) -> Coef:
        logits, J = self._logits(coef), len(coef)
        _, times = jax.linearize(jax.grad(self._data_loss), logits)
        units = jnp.eye(J, dtype=coef.dtype)[:, :, None] + jnp.zeros_like(logits)
        weighted = jax.vmap(times)(units)[:, None] * self.basis[:, None]
        hessian = Dense.of(long_dot(weighted, self.basis.T).reshape(coef.size, -1))
        hessian = hessian.plus_diagonal(jnp.tile(self.penalty, J))
        return hessian.step(True, rhs.ravel(), 0).reshape(coef.shape)

    def is_separated(self, coef: Coef) -> Bool[Array, ""]:
        right = self.family.separates(_as_eta(self._logits(coef)), self.codes)
        return (right | (self.share == 0)).all() & ~self.penalty.any()

    def minimize(self, start: Coef, tol: Array, max_iter: Array) -> tuple[Coef, Array]:
        """Also gives the last step's size, which in this orthonormal basis is that in logits."""
        first = self.loss(start)

        def step_from(state: tuple[Coef, Array, Array], _: Array) -> Step:
            loss, gradient = jax.value_and_grad(self.loss)(state[0])
            step = -self.inverse_hessian(state[0], gradient)

            def after(length: Array) -> tuple[Coef, Array, Array]:
                coef = moved(state[0], length, step)
                return coef, (jnp.abs(step) / (1 + jnp.abs(coef))).max(), loss

            def objective(length: Array) -> Array:
                return self.loss(state[0] + length * step)

            return Step(after, objective, loss, jnp.vdot(gradient, step))

        def finished(state: tuple[Coef, Array, Array], stuck: Array) -> Array:
            # Once the loss has vanished, further steps only inflate separating logits.
            return ~(state[1] > tol) | (state[2] <= eps(first) * first) | stuck

        begun = start, jnp.full_like(first, jnp.inf), first
        return newton_raphson(step_from, finished, begun, max_iter)[0][:2]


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
    codes, mass = (codes - heaviest) % n_classes, jnp.roll(mass, -heaviest)
    present = (mass > 0).at[0].set(True)
    log_mass = jnp.log(jnp.where(mass > 0, mass, 1))
    logits = log_mass[1:] - log_mass[0]
    one_class = present.sum() < 2
    status = flag(Status.ONE_CLASS, one_class)

    if terms := local_terms(window, degree):
        ones = jnp.ones_like(window.share)[None]
        basis = jnp.concatenate([ones, *(block.values for block in terms)])
        target = jnp.concatenate([ones[0, :1], *(block.target for block in terms)])
        constant = jnp.arange(len(basis)) == 0
        share, penalty = window.share * ~one_class, alpha * ~constant
        problem = _Likelihood(Multinomial(present), basis, codes, share, penalty)
        start = jnp.where(present[1:, None] & constant, logits[:, None], 0)
        fixed, start, tol, max_iter = lax.stop_gradient((problem, start, tol, max_iter))
        coef, change = fixed.minimize(start, tol, max_iter)
        separated = fixed.is_separated(coef)
        solved = (change <= tol) & ~separated

        def inverse(rhs: Coef) -> Coef:
            return jnp.where(solved, fixed.inverse_hessian(coef, rhs), 0)

        logits = implicit(coef, jax.grad(problem.loss), inverse) @ target
        logits = jnp.where(solved, logits, lax.stop_gradient(logits))
        status = worst(
            status,
            flag(Status.NOT_CONVERGED, ~solved),
            flag(Status.SEPARATED, separated),
        )

    scores = jnp.concatenate([jnp.zeros_like(logits[:1]), logits])
    scores = jax.nn.log_softmax(jnp.where(present, scores, -jnp.inf))
    status = worst(status, flag(Status.TOO_FEW_ROWS, window.empty))
    return jnp.roll(scores, heaviest), status


class LocalLogistic(KernelModel, ProbabilisticClassifier, kind="local_logistic"):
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
        return jnp.nan_to_num(codes, nan=Status.BAD_INPUT.value).astype(jnp.int32)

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

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores, status = self._fits(X)
        return mask_rows(status != Status.TOO_FEW_ROWS.value, scores, jnp.nan)


@takes_formula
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
    sample = classification_sample(
        X, y, sample_weight, classes, n_classes
    ).with_every_level()
    degree = checked_degree(degree, sample.n_columns)
    count = n_terms(sample.n_columns, degree) * ((sample.n_classes or 0) - 1)
    if degree and count > MOST_TERMS:
        raise ValueError(
            f"These classes, columns and degree make {count} coefficients to fit at "
            f"every query, and the limit is {MOST_TERMS}. Lower the degree."
        )
    return run_light(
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
