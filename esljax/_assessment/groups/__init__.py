"""One model for each group of a long table."""
