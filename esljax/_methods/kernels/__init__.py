"""Kernel machines: fits that are sums of a kernel at some rows (ESL 5.8, 12.3)."""
