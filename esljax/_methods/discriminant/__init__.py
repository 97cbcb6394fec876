"""Classifiers that model the density of each class (ESL 4.3, 12.7)."""
