"""Peers whose arguments differ between the versions that we support."""

import math

from sklearn.linear_model import LogisticRegression


def sklearn_logistic(penalty, **options):
    """`penalty` is 1/C, which scikit-learn 1.10 takes as `alpha` in place of `C`."""
    if "alpha" in LogisticRegression().get_params():
        return LogisticRegression(alpha=penalty, **options)
    return LogisticRegression(C=1 / penalty if penalty else math.inf, **options)
