"""scikit-learn estimators over the fits, for `Pipeline`, `GridSearchCV` and the like."""

from .._contract import extras as _extras

with _extras.needing_extra("sklearn"):
    from ._classifiers import LDA as LDA
    from ._classifiers import QDA as QDA
    from ._classifiers import RDA as RDA
    from ._classifiers import SVM as SVM
    from ._classifiers import IndicatorRegression as IndicatorRegression
    from ._classifiers import KernelDensityClassifier as KernelDensityClassifier
    from ._classifiers import KernelSVM as KernelSVM
    from ._classifiers import KNNClassifier as KNNClassifier
    from ._classifiers import LocalLogistic as LocalLogistic
    from ._classifiers import Logistic as Logistic
    from ._classifiers import LogisticCV as LogisticCV
    from ._classifiers import MixtureDiscriminant as MixtureDiscriminant
    from ._classifiers import NaiveBayes as NaiveBayes
    from ._classifiers import Perceptron as Perceptron
    from ._regressors import GAM as GAM
    from ._regressors import GLM as GLM
    from ._regressors import GLMCV as GLMCV
    from ._regressors import OLS as OLS
    from ._regressors import PCR as PCR
    from ._regressors import PLS as PLS
    from ._regressors import BackwardStepwise as BackwardStepwise
    from ._regressors import BestSubset as BestSubset
    from ._regressors import Bridge as Bridge
    from ._regressors import ElasticNet as ElasticNet
    from ._regressors import ForwardStepwise as ForwardStepwise
    from ._regressors import KernelRidge as KernelRidge
    from ._regressors import KNNRegression as KNNRegression
    from ._regressors import Lasso as Lasso
    from ._regressors import LassoCV as LassoCV
    from ._regressors import LocalRegression as LocalRegression
    from ._regressors import NadarayaWatson as NadarayaWatson
    from ._regressors import QuantileRegression as QuantileRegression
    from ._regressors import Ridge as Ridge
    from ._regressors import RidgeCV as RidgeCV
    from ._regressors import SmoothingSpline as SmoothingSpline
    from ._transformers import PCA as PCA
    from ._transformers import KMeans as KMeans

__all__ = [name for name in dir() if not name.startswith("_")]
