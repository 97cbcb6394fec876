"""Rosenblatt's perceptron (ESL 4.5.1)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Hyperplanes, warm_start
from ..._contract.run import run_optimized
from ..._contract.sample import classification_sample
from ..._contract.settings import step_limit
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.sums import long_dot
from ..._numerics.tiling import on_cpu
from ..._objective.design import Design

# However heavy a row is, one pass corrects it at most this often.
_MAX_REPEATS = 1000
# The rows searched at once for the next mistake, and the searches between waits for the host.
_CPU_STRIDE, _GPU_STRIDE = (16, 1), (1024, 64)


class PerceptronModel(Hyperplanes, kind="perceptron"):
    """`n_iter` counts passes, and `residual` is the share of rows not on their own side."""

    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    _remedies = {
        Status.NOT_SEPARABLE: (
            "no separating hyperplane was found in max_iter passes. The classes overlap, "
            "or the gap is narrow: use svm or logistic, or raise max_iter."
        ),
    }

    def _common_intercept(self) -> Float[Array, "*K"]:
        return jnp.zeros_like(self.level)


class _Tally(NamedTuple):
    """How much of each row has gone into each plane, and its slope in the row's weight."""

    amount: Float[Array, "*n K"]
    slope: Float[Array, "*n K"]


@takes_formula
def perceptron(
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    init: Any = None,
    max_iter: Any = 1000,
) -> PerceptronModel:
    """Visit the rows in order, and add each misclassified one to the plane (ESL 4.5.1).

    `X` is (n, p). The rule runs on standardised columns from zero, or from the linear
    model `init`; `coef` is in the original units. With K > 2 classes a mistake is added
    to its own class's plane and taken from that of the class predicted. If `max_iter`
    passes leave a row misclassified, the status is `Status.NOT_SEPARABLE`. The fit is
    differentiable in `X` and the weights, with the sequence of mistakes held fixed.

    >>> model = esl.perceptron(X, X[:, 0] > X[:, 2])
    >>> print(model.ok, model.residual)
    True 0.0
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    return run_optimized(_fit, sample, step_limit(max_iter), warm_start(init, sample))


def _fit(data: Data, max_iter: Array, init: Any) -> PerceptronModel:
    present, weight = data.counts > 0, data.weight
    columns = centered(data.given_X, data.share)
    # The answer depends on the scale, so here the scale must carry its gradient.
    spread = root_mean_square(columns.values, data.share)
    design = Design(columns, jnp.where(spread > 0, spread, 1))
    A, two = design.Z_and_ones, len(present) == 2
    start = jnp.zeros_like(A, shape=(1 if two else len(present), A.shape[1]))
    start = start if init is None else design.pack(lax.stop_gradient(init)).T
    start = jnp.vstack([-start, start]) if two else start
    found, tally, n_iter = _train(
        *lax.stop_gradient((start, A, data.y, weight, present, max_iter))
    )
    amount = tally.amount + tally.slope * (weight - lax.stop_gradient(weight))[:, None]
    twin = start + long_dot(amount.T, A)
    planes = found + (twin - lax.stop_gradient(twin))

    _, wrong = jax.vmap(_rival, (0, 0, None))(A @ found.T, data.y, present)
    wrong &= data.live
    return PerceptronModel(
        worst(
            flag(Status.NOT_SEPARABLE, wrong),
            flag(Status.ONE_CLASS, present.sum() < 2),
        ),
        *design.unpack((planes[1:] if two else planes).T),
        fit_intercept=True,
        present=present,
        n_iter=n_iter,
        residual=long_dot(data.share, wrong),
    )


def _rival(
    scores: Float[Array, "K"], code: Int[Array, ""], present: Bool[Array, "K"]
) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """The best of the other classes, and whether it does as well as the row's own."""
    others = jnp.where(present & (jnp.arange(len(scores)) != code), scores, -jnp.inf)
    return others.argmax(), others.max() >= scores[code]


class _Place(NamedTuple):
    """A pass has reached `row`, and has corrected it `seen` times."""

    planes: Float[Array, "K q"]
    tally: _Tally
    row: Int[Array, ""]
    seen: Float[Array, ""]
    corrected: Bool[Array, ""]


def _train(
    start: Array, A: Array, codes: Array, weight: Array, present: Array, max_iter: Array
) -> tuple[Float[Array, "K q"], _Tally, Int[Array, ""]]:
    n, classes = len(A), jnp.arange(len(start))
    window, steps = _CPU_STRIDE if on_cpu() else _GPU_STRIDE
    window = min(window, n)

    def correct_next(_: Any, place: _Place) -> _Place:
        """A row of weight w comes up w times in succession, the last perhaps in part."""
        planes, tally, row, seen, corrected = place
        first = jnp.minimum(row, n - window)
        rows, code, w = (
            lax.dynamic_slice_in_dim(a, first, window) for a in (A, codes, weight)
        )
        index = first + jnp.arange(window, dtype=row.dtype)
        seen = jnp.where(index == row, seen, 0)
        scores = (rows[:, None] * planes).sum(axis=2)
        rival, wrong = jax.vmap(_rival, (0, 0, None))(scores, code, present)
        wrong &= (index >= row) & (seen < jnp.minimum(w, _MAX_REPEATS))
        j, found = wrong.argmax(), wrong.any()
        signs = found * ((classes == code[j]).astype(A.dtype) - (classes == rival[j]))
        left = w[j] - seen[j]
        change = _Tally(signs * jnp.minimum(left, 1), signs * (left <= 1))
        return _Place(
            planes + change.amount[:, None] * rows[j],
            jax.tree.map(lambda a, more: a.at[index[j]].add(more), tally, change),
            jnp.where(found, index[j], first + window),
            jnp.where(found, seen[j] + 1, 0),
            corrected | found,
        )

    def one_pass(state: tuple[_Place, Array]) -> tuple[_Place, Array]:
        last, n_iter = state
        end = lax.while_loop(
            lambda place: place.row < n,
            lambda place: lax.fori_loop(0, steps, correct_next, place),
            _Place(last.planes, last.tally, count, zero, count != 0),
        )
        return end, n_iter + 1

    nothing = jnp.zeros_like(A, shape=(n, len(start)))
    zero, count = nothing[0, 0], jnp.zeros_like(A[0, 0], jnp.int32)
    begun = _Place(start + zero, _Tally(nothing, nothing), count, zero, count == 0)
    end, n_iter = lax.while_loop(
        lambda state: state[0].corrected & (state[1] < max_iter),
        one_pass,
        (begun, count),
    )
    return end.planes, end.tally, n_iter
