"""Linear and quadratic programs."""
