"""Each family's answers and gradients, for a batch. As a script, this saves them."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl

# Enough members and columns to pass the sizes at which a GPU changes its algorithms.
MEMBERS, ROWS, COLUMNS, QUERIES = 40, 400, 36, 8


def scores(fit, columns=COLUMNS, classifier=False, **options):
    def answer(X, y, weight):
        X, y = X[:, :columns], y > 0 if classifier else y
        model = fit(X, y, sample_weight=weight, **options)
        return model.status, jax.vmap(model)(X[:QUERIES] / 2)

    return answer


def path(fit, **options):
    def answer(X, y, weight):
        found = fit(X[:, :8], y, sample_weight=weight, **options)
        return found.status, found.coef

    return answer


def standard_errors(X, y, weight):
    table = esl.summary(esl.ols(X, y, sample_weight=weight), X, y, sample_weight=weight)
    return table.status, table.std_error


def held_out_loss(X, y, weight):
    found = esl.cross_validate(esl.ridge, X, y, 5, sample_weight=weight)
    return found.status, found.fold_loss


def mixture(X, y, weight):
    rows = (X[:, :2] + 8 * jnp.sign(y)[:, None]).astype(X.dtype)
    model = esl.gaussian_mixture(rows, 2, key=jax.random.key(0), sample_weight=weight)
    return model.status, model.log_density(rows[:QUERIES])


def clusters(X, y, **options):
    return esl.kmeans(X + 8 * jnp.sign(y)[:, None], 2, jax.random.key(0), **options)


def poisson(X, y, **options):
    return esl.glm(X, jnp.exp(y / 4), family="poisson", **options)


def survival(X, y, **options):
    """Whole times, so that both precisions see the same ties."""
    time = 200 - jnp.floor(8 * y)
    return esl.cox(X, jnp.stack([time, X[:, -1] < 1], axis=1), **options)


def median(X, y, sample_weight):
    """A quantile is level in the weights, so they move the response instead."""
    return esl.quantile_regression(X, y + sample_weight)


def spline_ridge(X, y, **options):
    basis = functools.partial(esl.natural_spline, df=4)
    return esl.pipeline(basis, esl.ridge)(X, y, **options)


FAMILIES = {
    "ols": scores(esl.ols),
    "ridge": scores(esl.ridge),
    "pcr": scores(esl.pcr, n_components=1),
    "lasso": scores(esl.lasso, alpha=0.5),
    "lars_path": path(esl.lars_path),
    "best_subset": path(esl.best_subset, max_size=3),
    "summary": standard_errors,
    "logistic": scores(esl.logistic, classifier=True, alpha=0.01),
    "glm": scores(poisson),
    "cox": scores(survival, 8),
    "quantile_regression": scores(median, 4),
    "lda": scores(esl.lda, classifier=True),
    "qda": scores(esl.qda, 8, classifier=True),
    "svm": scores(esl.svm, 4, classifier=True, C=0.1),
    "knn_regression": scores(esl.knn_regression, 8, k=5),
    "local_regression": scores(
        esl.local_regression, 2, bandwidth=1.0, kernel="gaussian"
    ),
    "smoothing_spline": scores(esl.smoothing_spline, 1, df=6.0),
    "pipeline": scores(spline_ridge, 2),
    "gam": scores(esl.gam, 2, n_knots=5),
    "kernel_ridge": scores(esl.kernel_ridge, 8),
    "kernel_svm": scores(esl.kernel_svm, 8, classifier=True),
    "pca": scores(lambda X, _, **options: esl.pca(X, 1, **options)),
    "kmeans": scores(clusters, 2),
    "gaussian_mixture": mixture,
    "cross_validate": held_out_loss,
}


def data():
    """Numbers that float32 holds exactly, so that both precisions see the same."""
    rng = np.random.default_rng(0)
    X = (
        rng.normal(size=(MEMBERS, ROWS, COLUMNS))
        + rng.normal(size=(MEMBERS, ROWS, 1)) / 2
    )
    y = 2 * X[..., 0] - X[..., 1] + X[..., 2] + rng.normal(size=X.shape[:2])
    arrays = X, y, rng.uniform(0.5, 2, y.shape)
    return [jnp.asarray(np.float32(array), float) for array in arrays]


def member(name, X, y, weight):
    """Its status, its answer, and the gradient of that in the weights."""

    def total(weight):
        status, values = FAMILIES[name](X, y, weight)
        return jnp.sin(values).sum(), {"status": status, "answer": values}

    gradient, found = jax.grad(total, has_aux=True)(weight)
    return found | {"gradient": gradient}


def evaluated(names):
    """Compiling takes most of the time, so it goes on in threads."""
    arrays = data()
    batches = (jax.jit(jax.vmap(functools.partial(member, name))) for name in names)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = [pool.submit(batch.lower(*arrays).compile) for batch in batches]
    found = (jax.device_get(program.result()(*arrays)) for program in programs)
    return dict(zip(names, found, strict=True))


if __name__ == "__main__":
    for name, found in evaluated(sys.argv[2:]).items():
        np.savez(f"{sys.argv[1]}/{name}", **found)
