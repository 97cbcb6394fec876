"""Numerical solvers: arrays in, arrays out."""
