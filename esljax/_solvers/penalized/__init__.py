"""Penalised losses, by proximal gradient and proximal Newton steps."""
