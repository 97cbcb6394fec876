"""Functions that take any fit, and refit it under other weights (ESL chapters 7 and 8)."""
