"""What the library's own fits are written with, for writing yours."""

from ._contract.data import Data as Data
from ._contract.kinds import register as register
from ._contract.model import Classifier as Classifier
from ._contract.model import Model as Model
from ._contract.model import ProbabilisticClassifier as ProbabilisticClassifier
from ._contract.model import Regressor as Regressor
from ._contract.run import run as run
from ._contract.sample import classification_sample as classification_sample
from ._contract.sample import regression_sample as regression_sample
from ._contract.sample import unlabelled_sample as unlabelled_sample
from ._contract.settings import bounded as bounded
from ._contract.status import flag as flag
from ._numerics.derivatives import implicit as implicit
