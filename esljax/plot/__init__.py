"""Pictures of fitted models. Each function draws on `ax`, or a new figure, and returns it."""

from .. import _extras

with _extras.needing_extra("plot"):
    from ._classes import decision_regions, discriminant_coordinates
    from ._curves import bias_variance, coefficient_path, cv_curve
    from ._regression import residuals, smooth
    from ._resamples import bootstrap

__all__ = [
    "bias_variance",
    "bootstrap",
    "coefficient_path",
    "cv_curve",
    "decision_regions",
    "discriminant_coordinates",
    "residuals",
    "smooth",
]
