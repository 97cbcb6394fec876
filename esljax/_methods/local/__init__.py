"""Neighbours and kernel methods (ESL chapters 6 and 13)."""
