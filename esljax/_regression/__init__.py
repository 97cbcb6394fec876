"""Linear methods for regression (ESL chapter 3)."""
