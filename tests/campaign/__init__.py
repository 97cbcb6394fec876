"""Fits in float32, with XLA's optimiser on, against float64 answers from NumPy and SciPy.

`problems` draws the data, `table` lists the fits, `trial` judges one of them on one
problem, and `answers` holds the independent solvers. Run it with `make campaign`.
"""
