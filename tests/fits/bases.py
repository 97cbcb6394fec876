from functools import partial

import esljax as esl

from . import Row


def every_basis(X, **options):
    """The last basis stands as the fit, so one row covers them all and the pipeline."""
    steps = partial(esl.natural_spline, df=2), esl.polynomial_features
    return esl.pipeline(*steps, partial(esl.radial_basis, n_centers=3))(X, **options)


def with_errors(model, X_new):
    scores = model.df + model.gcv + model.loo
    return model.predict(X_new) + model.std_error(X_new) + scores


ROWS = [
    Row("pipeline", every_basis, "no_response", {"bandwidth": 2.0}, 1, wide=False),
    Row(
        "smoothing_spline",
        esl.smoothing_spline,
        hyper={"alpha": 0.5},
        columns=1,
        output=with_errors,
        wide=False,
        parametric=False,
    ),
]
