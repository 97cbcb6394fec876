"""The methods of The Elements of Statistical Learning as pure JAX functions."""

import typing as _typing

from ._assessment.bagging import bag as bag
from ._assessment.bias_variance import bias_variance as bias_variance
from ._assessment.bias_variance import (
    median_nearest_distance as median_nearest_distance,
)
from ._assessment.bootstrap import bootstrap as bootstrap
from ._assessment.criteria import information_criteria as information_criteria
from ._assessment.cross_validation import cross_validate as cross_validate
from ._assessment.degrees_of_freedom import degrees_of_freedom as degrees_of_freedom
from ._assessment.grid_search import grid_search as grid_search
from ._assessment.influence import influence as influence
from ._assessment.maximum_likelihood import maximum_likelihood as maximum_likelihood
from ._assessment.penalty_cv import lasso_cv as lasso_cv
from ._assessment.penalty_cv import logistic_cv as logistic_cv
from ._assessment.penalty_cv import ridge_cv as ridge_cv
from ._assessment.permutation import permutation_test as permutation_test
from ._assessment.stacking import stack as stack
from ._assessment.tune import tune as tune
from ._classification.gaussian_classes import naive_bayes as naive_bayes
from ._classification.gaussian_classes import qda as qda
from ._classification.gaussian_classes import rda as rda
from ._classification.indicator import indicator_regression as indicator_regression
from ._classification.lda import lda as lda
from ._classification.logistic import logistic as logistic
from ._classification.logistic import logistic_path as logistic_path
from ._classification.mixture import gaussian_mixture as gaussian_mixture
from ._classification.mixture import mixture_discriminant as mixture_discriminant
from ._classification.perceptron import perceptron as perceptron
from ._classification.svm import svm as svm
from ._core.batching import batched as batched
from ._core.model import trainable as trainable
from ._core.status import FitWarning as FitWarning
from ._core.status import Status as Status
from ._core.status import check as check
from ._edges.saving import load as load
from ._edges.saving import save as save
from ._features.pipeline import pipeline as pipeline
from ._features.polynomial import polynomial_features as polynomial_features
from ._features.radial import radial_basis as radial_basis
from ._features.smoothing_spline import smoothing_spline as smoothing_spline
from ._features.splines import bspline as bspline
from ._features.splines import natural_spline as natural_spline
from ._features.standardize import standardize as standardize
from ._inference.diagnostics import diagnostics as diagnostics
from ._inference.hypotheses import f_test as f_test
from ._inference.hypotheses import likelihood_ratio_test as likelihood_ratio_test
from ._inference.intervals import predict_interval as predict_interval
from ._inference.summary import summary as summary
from ._local.density import kernel_density as kernel_density
from ._local.density import kernel_density_classifier as kernel_density_classifier
from ._local.knn import knn_classifier as knn_classifier
from ._local.knn import knn_regression as knn_regression
from ._local.local_logistic import local_logistic as local_logistic
from ._local.neighbors import nearest_neighbors as nearest_neighbors
from ._local.select_bandwidth import select_bandwidth as select_bandwidth
from ._local.smoother import local_regression as local_regression
from ._local.smoother import nadaraya_watson as nadaraya_watson
from ._regression.bridge import bridge as bridge
from ._regression.derived_directions import pcr as pcr
from ._regression.derived_directions import pls as pls
from ._regression.gram_schmidt import gram_schmidt as gram_schmidt
from ._regression.lars import forward_stagewise as forward_stagewise
from ._regression.lars import lars_path as lars_path
from ._regression.lasso import elastic_net as elastic_net
from ._regression.lasso import lasso as lasso
from ._regression.lasso import lasso_path as lasso_path
from ._regression.least_squares import ols as ols
from ._regression.ridge import ridge as ridge
from ._regression.ridge import ridge_path as ridge_path
from ._regression.subsets import backward_stepwise as backward_stepwise
from ._regression.subsets import best_subset as best_subset
from ._regression.subsets import forward_stepwise as forward_stepwise
from ._streaming.moments import Moments as Moments

if _typing.TYPE_CHECKING:
    from . import plot as plot
    from . import sklearn as sklearn
else:
    from ._extras import import_extra as __getattr__  # noqa: F401
