"""The families of response that `glm` takes."""

from ._objective.gaussian import Gaussian as Gaussian
from ._objective.poisson import Poisson as Poisson
