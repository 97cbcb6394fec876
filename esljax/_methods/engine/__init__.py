"""One fit, one path and one cross-validation, for any `Objective`."""
