"""What every fit shares: checked input, `run`, status, models and batching."""
