"""Basis expansions, splines and pipelines (ESL chapter 5)."""
