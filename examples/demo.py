"""The main job on real data: tune, bootstrap and differentiate a lasso; classify digits."""

import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn import datasets, linear_model

import esljax as esl


def timed(function):
    """The result, and the seconds that a first and a second call take."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return result, *seconds


def race(ours, peer):
    """Run both, print their times, and return their results."""
    result, first, warm = timed(ours)
    start = time.perf_counter()
    answer = peer()
    seconds = time.perf_counter() - start
    print(
        f"   esljax {warm:.3f} s (and {max(first - warm, 0):.1f} s to compile, once); "
        f"scikit-learn {seconds:.3f} s; ratio {seconds / warm:.1f}"
    )
    return result, answer


def cross_validate_lasso(X, y):
    print("1. The lasso on the diabetes data: 100 penalties, 10 folds")
    tuned, peer = race(
        lambda: esl.lasso_cv(X, y, folds=10),
        lambda: linear_model.LassoCV(cv=10, max_iter=10_000).fit(X, y),
    )
    print(
        f"   best alpha {tuned.alpha:.3f} (scikit-learn {peer.alpha_:.3f}); "
        f"within one standard error {tuned.alpha_1se:.2f}"
    )
    return tuned


def bootstrap_lasso(X, y, names, alpha, n_resamples):
    print(f"2. {n_resamples:,} bootstrap refits at alpha {alpha:.2f}, in one call")
    fit, key = functools.partial(esl.lasso, alpha=alpha), jax.random.key(0)
    resamples = np.random.default_rng(0).integers(len(y), size=(n_resamples, len(y)))
    boot, peer = race(
        lambda: esl.bootstrap(fit, X, y, key=key, n_resamples=n_resamples),
        lambda: np.array(
            [linear_model.Lasso(alpha).fit(X[r], y[r]).coef_ for r in resamples]
        ),
    )
    print("   column   coef   95% interval   selected   std error (scikit-learn)")
    columns = (
        names,
        boot.estimate,
        *boot.interval(0.95),
        (boot.samples != 0).mean(axis=0),
        boot.std_error,
        peer.std(axis=0, ddof=1),
    )
    for row in zip(*columns, strict=True):
        print("   {:6} {:6.1f}  {:6.1f} {:6.1f} {:10.0%} {:8.2f} ({:.2f})".format(*row))
    return boot, peer


def tune_penalties(X, y, n_steps):
    """Descend the validation error in the log of each column's penalty."""
    print(f"3. A penalty for each column, by {n_steps} steps of Adam through the fit")
    train, valid, test = np.array_split(np.random.default_rng(0).permutation(len(y)), 3)
    optimizer = optax.adam(0.1)

    def error(log_penalty, rows):
        model = esl.lasso(X[train], y[train], penalty_factor=jnp.exp(log_penalty))
        return jnp.mean((model.predict(X[rows]) - y[rows]) ** 2)

    def step(state, _):
        log_penalty, memory = state
        loss, gradient = jax.value_and_grad(error)(log_penalty, valid)
        update, memory = optimizer.update(gradient, memory)
        return (log_penalty + update, memory), jnp.array(
            [loss, error(log_penalty, test)]
        )

    start = jnp.zeros(X.shape[1])
    descend = jax.jit(
        lambda: jax.lax.scan(step, (start, optimizer.init(start)), length=n_steps)[1]
    )
    history, first, warm = timed(descend)
    print(
        f"   esljax {warm:.3f} s (and {max(first - warm, 0):.1f} s to compile, once); "
        "scikit-learn has no gradient"
    )
    for name, errors in zip(("validation", "test"), history.T, strict=True):
        print(f"   {name} error {errors[0]:.0f} -> {errors[-1]:.0f}")
    return history


def classify_digits():
    print("4. Ten digits from 64 pixels, by penalised logistic regression")
    X, y = datasets.load_digits(return_X_y=True)
    X, test = X / 16, np.arange(len(y)) % 4 == 0
    alpha = 1 / (~test).sum()  # scikit-learn's default penalty
    peer = linear_model.LogisticRegression(max_iter=1000)
    models = race(
        lambda: esl.logistic(X[~test], y[~test], alpha=alpha),
        lambda: peer.fit(X[~test], y[~test]),
    )
    ours, theirs = (np.mean(model.predict(X[test]) == y[test]) for model in models)
    print(f"   test accuracy {ours:.1%} (scikit-learn {theirs:.1%})")
    return models[0], ours


def draw(tuned, boot, names, history, classifier, file):
    figure, ((curve, spread), (descent, digits)) = plt.subplots(
        2, 2, figsize=(11, 7.5), layout="constrained"
    )
    esl.plot.cv_curve(tuned, ax=curve).set_title("Cross-validated lasso")
    esl.plot.bootstrap(boot, names=names, ax=spread)
    spread.set(xlabel="coefficient", title=f"{len(boot.samples):,} bootstrap refits")
    descent.plot(history, label=["validation", "test"])
    descent.set(
        xlabel="step",
        ylabel="mean squared error",
        title="A penalty per column, by gradient",
    )
    descent.legend()
    images = np.pad(
        np.reshape(classifier.coef.T, (2, 5, 8, 8)), [(0, 0), (0, 0), (1, 1), (1, 1)]
    )
    limit = np.abs(images).max()
    digits.imshow(
        images.transpose(0, 2, 1, 3).reshape(20, 50),
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
    )
    digits.set(xticks=[], yticks=[], title="Coefficients of the digits 0 to 9")
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file, dpi=110)
    plt.close(figure)
    print(f"Saved {file}")


def main(n_resamples=2000, n_steps=100, file=Path("out/demo.png")):
    diabetes = datasets.load_diabetes()
    X, y, names = (
        diabetes.data / diabetes.data.std(axis=0),
        diabetes.target,
        diabetes.feature_names,
    )
    tuned = cross_validate_lasso(X, y)
    boot, peer_samples = bootstrap_lasso(
        X, y, names, float(tuned.alpha_1se), n_resamples
    )
    history = tune_penalties(X, y, n_steps)
    classifier, accuracy = classify_digits()
    draw(tuned, boot, names, history, classifier, file)
    return boot, peer_samples, history, accuracy


if __name__ == "__main__":
    main()
