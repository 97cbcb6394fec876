"""Functions that take a fit or a model (ESL chapters 7 and 8)."""
