"""The families of response that `glm` takes."""

from ._objective.binomial import Binomial as Binomial
from ._objective.family import Family as Family
from ._objective.gaussian import Gaussian as Gaussian
from ._objective.huber import Huber as Huber
from ._objective.negative_binomial import NegativeBinomial as NegativeBinomial
from ._objective.poisson import Poisson as Poisson
from ._objective.tweedie import Gamma as Gamma
from ._objective.tweedie import InverseGaussian as InverseGaussian
from ._objective.tweedie import Tweedie as Tweedie
