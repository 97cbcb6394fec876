"""Linear methods for regression and classification (ESL chapters 3 and 4)."""
