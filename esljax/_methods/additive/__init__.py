"""Additive models: a penalised spline for each smooth column (ESL 5.6, 9.1)."""
