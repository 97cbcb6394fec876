"""Pictures of fitted models. Each function draws on `ax`, or a new figure, and returns it."""

from .._contract import extras as _extras

with _extras.needing_extra("plot"):
    from ._classes import decision_regions as decision_regions
    from ._classes import discriminant_coordinates as discriminant_coordinates
    from ._components import biplot as biplot
    from ._components import scree as scree
    from ._curves import bias_variance as bias_variance
    from ._curves import coefficient_path as coefficient_path
    from ._curves import cv_curve as cv_curve
    from ._effects import partial_effects as partial_effects
    from ._regression import residuals as residuals
    from ._regression import smooth as smooth
    from ._resamples import bootstrap as bootstrap
    from ._scores import confusion_matrix as confusion_matrix
    from ._scores import roc_curve as roc_curve

__all__ = [name for name in dir() if not name.startswith("_")]
