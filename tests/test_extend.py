"""Users' own fits, and what the engine's fits share with `cross_validate`."""

import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import classification, regression, slope
from programs import compilations
from scipy import optimize

import esljax as esl
from esljax import extend
from examples import own_fit

X, y = regression()


@pytest.mark.quick
def test_the_example_keeps_the_contract():
    def minimum(delta):
        A = np.column_stack([X, np.ones(len(X))])
        precise = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
        return optimize.least_squares(
            lambda t: A @ t - y,
            np.zeros(4),
            lambda _: A,
            loss="huber",
            f_scale=delta,
            **precise,
        ).x[:3]

    assert_allclose(own_fit.huber(X, y).coef, minimum(1.0), rtol=1e-6)
    found = jax.jacrev(lambda delta: own_fit.huber(X, y, delta=delta).coef)(1.0)
    assert_allclose(found, slope(minimum, 1.0, 1.0, 1e-3), rtol=1e-3)
    models = jax.vmap(lambda d: own_fit.huber(X, y, delta=d))(np.array([1.0, -1.0]))
    assert_array_equal(models.status, [esl.Status.OK, esl.Status.BAD_INPUT])
    with pytest.raises(ValueError, match=r"y\[0\] is NaN"):
        own_fit.huber(X, y * np.nan)


@pytest.mark.usefixtures("x32")
def test_the_example_runs(capsys):
    own_fit.main()
    printed = capsys.readouterr().out
    assert "Loaded" in printed
    assert "nan" not in printed


@pytest.mark.quick
def test_implicit_takes_equations_that_are_not_symmetric():
    def root(a):
        def equations(point):
            return {"u": point["u"] + a * point["v"], "v": point["v"] ** 3 - a}

        found = {"u": -(a ** (4 / 3)), "v": a ** (1 / 3)}
        return extend.implicit(found, equations)["u"]

    assert_allclose(jax.grad(root)(8.0), -4 / 3 * 2)
    assert_allclose(jax.hessian(root)(8.0), -4 / 9 / 4)
    assert_allclose(jax.grad(jax.grad(root))(8.0), -4 / 9 / 4)


@pytest.mark.quick
def test_a_registered_class_is_loaded_only_once_its_module_is_imported(tmp_path):
    esl.save(path := tmp_path / "huber.npz", model := own_fit.huber(X, y))
    assert eqx.tree_equal(esl.load(path), model)
    program = f"import esljax; esljax.load({str(path)!r}, dtype='float32')"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert "'example.huber'. Import the module that registers it" in done.stderr


@pytest.mark.quick
def test_loading_runs_no_constructor_and_kinds_cannot_collide(tmp_path):
    @extend.register("test.doubled")
    class Doubled(eqx.Module):
        value: "jax.Array"

        def __init__(self, half):
            self.value = 2 * half

    esl.save(tmp_path / "doubled", Doubled(jnp.ones(2)))
    assert_array_equal(esl.load(tmp_path / "doubled").value, [2, 2])
    with pytest.raises(ValueError, match="with a dot"):
        extend.register("ridge")
    with pytest.raises(ValueError, match="already names Huber"):
        extend.register("example.huber")(type("Other", (eqx.Module,), {}))
    with pytest.raises(ValueError, match="already has the kind"):
        extend.register("test.again")(Doubled)


def test_fields_that_would_share_a_name_in_a_file_are_refused(tmp_path):
    class Twice(eqx.Module):
        scale: jax.Array
        _scale: jax.Array

    extend.register("test.twice")(Twice)
    with pytest.raises(ValueError, match="leading underscore"):
        esl.save(tmp_path / "twice", Twice(jnp.ones(1), jnp.zeros(1)))


class StratumMeans(extend.Regressor):
    means: jax.Array
    n_features = 3

    def output(self, X, stratum):
        return self.means[stratum]


def fit_means(data):
    members = jax.nn.one_hot(data.per_row["stratum"], 3) * data.weight[:, None]
    return StratumMeans(
        extend.flag(esl.Status.OK, True), data.y @ members / members.sum(0)
    )


def stratum_means(X, y, *, stratum, sample_weight=None):
    sample = extend.regression_sample(X, y, sample_weight).carrying(stratum=stratum)
    return extend.run(fit_means, sample)


@pytest.mark.quick
def test_a_stratum_goes_through_folds_and_resamples():
    stratum, ids = np.arange(len(y)) % 3, np.arange(len(y)) % 4
    expected = [
        y[(stratum == s) & (ids != i)].mean() for s, i in zip(stratum, ids, strict=True)
    ]
    rows = {"per_row": {"stratum": stratum}}
    cv = esl.cross_validate(stratum_means, X, y, ids, **rows)
    assert_allclose(cv.predictions, expected)
    key, means = jax.random.key(0), lambda model: model.means
    boot = esl.bootstrap(
        stratum_means, X, y, key, 400, means, method="residual", **rows
    )
    expected = [y[stratum == s].mean() for s in range(3)]
    assert_allclose(boot.samples.mean(axis=0), expected, atol=0.15)


def test_new_hyperparameters_of_a_likelihood_compile_nothing():
    def log_density(mean, y, alpha):
        return -((y - mean) ** 2 + alpha * mean**2) / 2

    def shrunk(alpha):
        given = {"alpha": alpha}
        return esl.maximum_likelihood(log_density, 0.0, y, hyperparameters=given).params

    shrunk(1.0)
    with compilations() as compiled:
        found = shrunk(3)
    assert compiled == []
    assert_allclose(found, y.mean() / 4)
    assert_allclose(jax.grad(shrunk)(1.0), -y.mean() / 4)


SPLITS = {
    "stratify": {"stratify": np.arange(len(y)) % 7 == 0, "key": jax.random.key(1)},
    "groups": {"groups": np.arange(len(y)) ** 2 // 150},
    "forward": {"forward": True, "gap": 1},
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["ridge", "lasso", "logistic"])
def test_tuned_fits_take_the_folds_of_cross_validate(name, split):
    options, alphas, (X, y), loss = SPLITS[split], [0.3, 0.05], regression(), None
    extra = {}
    if name == "logistic":
        (X, y), loss, extra = classification(), "log_loss", {"l1_ratio": 0}
        options = options | {"stratify": True} if split == "stratify" else options
    tuned = getattr(esl, f"{name}_cv")(X, y, alphas=alphas, folds=3, **options, **extra)
    fit = partial(getattr(esl, name), alpha=alphas[1])
    expected = esl.cross_validate(fit, X, y, 3, loss, **options)
    assert_allclose(tuned.mean_loss[1], expected.mean_loss, rtol=1e-6)
    assert_allclose(tuned.std_error[1], expected.std_error, rtol=1e-6)
    refitted = fit(X, y, alpha=tuned.alpha)
    assert_allclose(tuned.coef, refitted.coef, rtol=1e-6, atol=1e-9)


def test_ridge_cv_without_folds_refuses_what_describes_them():
    with pytest.raises(ValueError, match="need folds="):
        esl.ridge_cv(X, y, groups=np.arange(len(y)))


@pytest.mark.quick
def test_the_careful_route_is_compiled_only_for_data_that_need_it():
    plain, collinear = X[:37], np.column_stack([X[:37, :2], X[:37, :2].sum(axis=1)])
    # Any earlier test on data of about this size has compiled the same programs.
    jax.clear_caches()
    counts = []
    for rows in (plain, 2 * plain, collinear, 2 * collinear):
        with compilations() as compiled:
            model = esl.ols(rows, y[:37])
        counts.append(sum("fit_ols" in name for name in compiled))
        A = np.column_stack([rows, np.ones(37)])
        assert_allclose(model.predict(rows), A @ np.linalg.lstsq(A, y[:37])[0])
    assert counts == [1, 0, 1, 0]
    assert jax.jit(lambda: esl.ols(collinear, y[:37]))().rank == 2
