"""Models that average other models (ESL 8.7, 8.8)."""
