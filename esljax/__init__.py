"""The methods of The Elements of Statistical Learning as pure JAX functions."""

import typing as _typing

from . import extend as extend
from . import families as families
from ._assessment.bias_variance import bias_variance as bias_variance
from ._assessment.bias_variance import (
    median_nearest_distance as median_nearest_distance,
)
from ._assessment.criteria import information_criteria as information_criteria
from ._assessment.cross_validation import cross_validate as cross_validate
from ._assessment.degrees_of_freedom import degrees_of_freedom as degrees_of_freedom
from ._assessment.ensembles.bagging import bag as bag
from ._assessment.ensembles.stacking import stack as stack
from ._assessment.grid_search import grid_search as grid_search
from ._assessment.groups.by_group import by_group as by_group
from ._assessment.influence import influence as influence
from ._assessment.resampling.bootstrap import bootstrap as bootstrap
from ._assessment.resampling.permutation import permutation_test as permutation_test
from ._assessment.resampling.stability import stability_selection as stability_selection
from ._assessment.scores import confusion_matrix as confusion_matrix
from ._assessment.scores import roc_curve as roc_curve
from ._assessment.tune import tune as tune
from ._contract.batching import batched as batched
from ._contract.model import trainable as trainable
from ._contract.status import FitWarning as FitWarning
from ._contract.status import Status as Status
from ._contract.status import check as check
from ._methods.additive.gam import gam as gam
from ._methods.bases.pipeline import pipeline as pipeline
from ._methods.bases.polynomial import polynomial_features as polynomial_features
from ._methods.bases.radial import radial_basis as radial_basis
from ._methods.bases.smoothing_spline import smoothing_spline as smoothing_spline
from ._methods.bases.splines import bspline as bspline
from ._methods.bases.splines import natural_spline as natural_spline
from ._methods.bases.standardize import standardize as standardize
from ._methods.discriminant.gaussian_classes import naive_bayes as naive_bayes
from ._methods.discriminant.gaussian_classes import qda as qda
from ._methods.discriminant.gaussian_classes import rda as rda
from ._methods.discriminant.lda import lda as lda
from ._methods.discriminant.mixture_discriminant import (
    mixture_discriminant as mixture_discriminant,
)
from ._methods.inference.anova import anova as anova
from ._methods.inference.diagnostics import diagnostics as diagnostics
from ._methods.inference.hypotheses import f_test as f_test
from ._methods.inference.intervals import predict_interval as predict_interval
from ._methods.inference.likelihood_ratio import (
    likelihood_ratio_test as likelihood_ratio_test,
)
from ._methods.inference.maximum_likelihood import (
    maximum_likelihood as maximum_likelihood,
)
from ._methods.inference.scan import association_scan as association_scan
from ._methods.inference.summary import summary as summary
from ._methods.kernels.kernel_ridge import kernel_ridge as kernel_ridge
from ._methods.kernels.kernel_svm import kernel_svm as kernel_svm
from ._methods.linear.bridge import bridge as bridge
from ._methods.linear.derived_directions import pcr as pcr
from ._methods.linear.derived_directions import pls as pls
from ._methods.linear.glm import glm as glm
from ._methods.linear.glm import glm_cv as glm_cv
from ._methods.linear.glm import glm_path as glm_path
from ._methods.linear.gram_schmidt import gram_schmidt as gram_schmidt
from ._methods.linear.indicator import indicator_regression as indicator_regression
from ._methods.linear.lars import forward_stagewise as forward_stagewise
from ._methods.linear.lars import lars_path as lars_path
from ._methods.linear.lasso import elastic_net as elastic_net
from ._methods.linear.lasso import lasso as lasso
from ._methods.linear.lasso import lasso_cv as lasso_cv
from ._methods.linear.lasso import lasso_path as lasso_path
from ._methods.linear.least_squares import ols as ols
from ._methods.linear.logistic import logistic as logistic
from ._methods.linear.logistic import logistic_cv as logistic_cv
from ._methods.linear.logistic import logistic_path as logistic_path
from ._methods.linear.perceptron import perceptron as perceptron
from ._methods.linear.quantile import quantile_regression as quantile_regression
from ._methods.linear.ridge import ridge as ridge
from ._methods.linear.ridge import ridge_cv as ridge_cv
from ._methods.linear.ridge import ridge_path as ridge_path
from ._methods.linear.subsets import backward_stepwise as backward_stepwise
from ._methods.linear.subsets import best_subset as best_subset
from ._methods.linear.subsets import forward_stepwise as forward_stepwise
from ._methods.linear.svm import svm as svm
from ._methods.local.density import kernel_density as kernel_density
from ._methods.local.density import (
    kernel_density_classifier as kernel_density_classifier,
)
from ._methods.local.knn import knn_classifier as knn_classifier
from ._methods.local.knn import knn_regression as knn_regression
from ._methods.local.local_logistic import local_logistic as local_logistic
from ._methods.local.neighbors import nearest_neighbors as nearest_neighbors
from ._methods.local.select_bandwidth import select_bandwidth as select_bandwidth
from ._methods.local.smoother import local_regression as local_regression
from ._methods.local.smoother import nadaraya_watson as nadaraya_watson
from ._methods.streaming.moments import Moments as Moments
from ._methods.survival.cox import cox as cox
from ._methods.survival.cox import cox_cv as cox_cv
from ._methods.survival.cox import cox_path as cox_path
from ._methods.unsupervised.kmeans import kmeans as kmeans
from ._methods.unsupervised.mixture import gaussian_mixture as gaussian_mixture
from ._methods.unsupervised.pca import pca as pca
from ._saving.exporting import register_kinds as _register_kinds
from ._saving.saving import load as load
from ._saving.saving import save as save

_register_kinds()

if _typing.TYPE_CHECKING:
    from . import plot as plot
    from . import sklearn as sklearn
else:
    from ._contract.extras import import_extra as __getattr__  # noqa: F401
