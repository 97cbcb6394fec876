"""Basis expansions, pipelines and the smoothing spline (ESL chapter 5)."""
