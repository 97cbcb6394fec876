"""Answers, gradients and batch times on whatever device JAX finds."""
