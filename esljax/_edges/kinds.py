"""The name under which each class is saved. Classes may move; these names never change."""

from .._assessment.bagging import BaggedClassifier, BaggedRegressor
from .._assessment.bias_variance import BiasVariance, Terms
from .._assessment.bootstrap import Bootstrap
from .._assessment.criteria import Criteria
from .._assessment.cross_validation import CrossValidation
from .._assessment.degrees_of_freedom import DegreesOfFreedom
from .._assessment.grid_search import Grid, GridSearch
from .._assessment.influence import Influence
from .._assessment.maximum_likelihood import MaximumLikelihood
from .._assessment.out_of_bag import BootstrapError
from .._assessment.permutation import PermutationTest
from .._assessment.stacking import StackedClassifier, StackedRegressor
from .._assessment.tune import History, Tuning
from .._assessment.tuned import Tuned, TunedClassifier
from .._classification.gaussian_classes import NaiveBayesModel, QuadraticModel
from .._classification.indicator import IndicatorModel
from .._classification.lda import LDAModel
from .._classification.logistic import LogisticPath
from .._classification.logistic_problem import LogisticModel
from .._classification.mixture import GaussianMixture, MixtureClassifier
from .._classification.perceptron import PerceptronModel
from .._classification.svm import SVMModel
from .._core.data import Schema
from .._core.path import IterativePath, PenaltyPath
from .._features.pipeline import PipelineModel, PipelinePath
from .._features.polynomial import PolynomialFeatures
from .._features.radial import RadialBasis
from .._features.smoothing_spline import SmoothingSpline
from .._features.splines import SplineBasis
from .._features.standardize import Standardizer
from .._inference.diagnostics import Diagnostics
from .._inference.hypotheses import HypothesisTest
from .._inference.intervals import Intervals
from .._inference.summary import Summary
from .._local.density import KernelDensity, KernelDensityClassifier
from .._local.knn import KNNClassifier, KNNRegressor
from .._local.local_logistic import LocalLogistic
from .._local.neighbors import Neighbors
from .._local.select_bandwidth import BandwidthSelection
from .._local.smoother import KernelSmoother
from .._regression.derived_directions import DirectionsModel
from .._regression.gram_schmidt import GramSchmidtModel
from .._regression.lars import LarsModel, LarsPath
from .._regression.lasso import SparseModel
from .._regression.least_squares import LeastSquaresModel
from .._regression.ridge import RidgeModel
from .._regression.subsets import BestSubsetPath, SubsetModel, SubsetPath
from .._streaming.moments import Moments
from .._streaming.totals import Sum, Totals

KINDS: dict[str, type] = {
    "bagged_classifier": BaggedClassifier,
    "bagged_regressor": BaggedRegressor,
    "bandwidth_selection": BandwidthSelection,
    "best_subset_path": BestSubsetPath,
    "bias_variance": BiasVariance,
    "bias_variance_terms": Terms,
    "bootstrap": Bootstrap,
    "bootstrap_error": BootstrapError,
    "criteria": Criteria,
    "cross_validation": CrossValidation,
    "degrees_of_freedom": DegreesOfFreedom,
    "diagnostics": Diagnostics,
    "directions": DirectionsModel,
    "gaussian_mixture": GaussianMixture,
    "gram_schmidt": GramSchmidtModel,
    "grid": Grid,
    "grid_search": GridSearch,
    "hypothesis_test": HypothesisTest,
    "indicator": IndicatorModel,
    "influence": Influence,
    "intervals": Intervals,
    "iterative_path": IterativePath,
    "kernel_density": KernelDensity,
    "kernel_density_classifier": KernelDensityClassifier,
    "kernel_smoother": KernelSmoother,
    "knn_classifier": KNNClassifier,
    "knn_regressor": KNNRegressor,
    "lars": LarsModel,
    "lars_path": LarsPath,
    "lda": LDAModel,
    "least_squares": LeastSquaresModel,
    "local_logistic": LocalLogistic,
    "logistic": LogisticModel,
    "logistic_path": LogisticPath,
    "maximum_likelihood": MaximumLikelihood,
    "mixture_classifier": MixtureClassifier,
    "moments": Moments,
    "moments_sum": Sum,
    "moments_totals": Totals,
    "naive_bayes": NaiveBayesModel,
    "neighbors": Neighbors,
    "penalty_path": PenaltyPath,
    "perceptron": PerceptronModel,
    "permutation_test": PermutationTest,
    "pipeline": PipelineModel,
    "pipeline_path": PipelinePath,
    "polynomial_features": PolynomialFeatures,
    "quadratic": QuadraticModel,
    "radial_basis": RadialBasis,
    "ridge": RidgeModel,
    "schema": Schema,
    "smoothing_spline": SmoothingSpline,
    "sparse": SparseModel,
    "spline_basis": SplineBasis,
    "stacked_classifier": StackedClassifier,
    "stacked_regressor": StackedRegressor,
    "standardizer": Standardizer,
    "subset": SubsetModel,
    "subset_path": SubsetPath,
    "summary": Summary,
    "svm": SVMModel,
    "tuned": Tuned,
    "tuned_classifier": TunedClassifier,
    "tuning": Tuning,
    "tuning_history": History,
}
