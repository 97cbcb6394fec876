"""Linear algebra, sums, tiles, lazy branches, derivative rules and tails."""
