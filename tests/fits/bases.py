from functools import partial

import esljax as esl

from . import Row


def with_errors(model, X_new):
    scores = model.df + model.gcv + model.loo
    return model.predict(X_new) + model.std_error(X_new) + scores


def ridge_on_every_basis(X, y, *, bandwidth, **options):
    steps = [
        partial(esl.natural_spline, df=2),
        partial(esl.radial_basis, n_centers=3, bandwidth=bandwidth),
        esl.polynomial_features,
    ]
    return esl.pipeline(*steps, esl.ridge)(X, y, **options)


ROWS = [
    Row(
        "pipeline",
        ridge_on_every_basis,
        hyper={"bandwidth": 0.8},
        columns=2,
        wide=False,
    ),
    Row(
        "smoothing_spline",
        esl.smoothing_spline,
        hyper={"df": 5.0},
        columns=1,
        output=with_errors,
        wide=False,
        parametric=False,
    ),
]
