"""The methods of The Elements of Statistical Learning as pure JAX functions."""

from ._assessment.bootstrap import bootstrap as bootstrap
from ._assessment.cross_validation import cross_validate as cross_validate
from ._assessment.penalty_cv import lasso_cv as lasso_cv
from ._assessment.penalty_cv import logistic_cv as logistic_cv
from ._assessment.penalty_cv import ridge_cv as ridge_cv
from ._classification.logistic import logistic as logistic
from ._classification.logistic import logistic_path as logistic_path
from ._core.batching import batched as batched
from ._core.model import trainable as trainable
from ._core.status import FitWarning as FitWarning
from ._core.status import Status as Status
from ._core.status import check as check
from ._local.knn import knn_classifier as knn_classifier
from ._local.knn import knn_regression as knn_regression
from ._local.neighbors import nearest_neighbors as nearest_neighbors
from ._regression.lasso import elastic_net as elastic_net
from ._regression.lasso import lasso as lasso
from ._regression.lasso import lasso_path as lasso_path
from ._regression.least_squares import ols as ols
from ._regression.ridge import ridge as ridge
from ._regression.ridge import ridge_path as ridge_path
