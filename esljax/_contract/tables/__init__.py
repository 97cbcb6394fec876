"""From tables with factors, and from formulas, to matrices of numbers. All on the host."""
