"""Fits from data that arrive in chunks."""
