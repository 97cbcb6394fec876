"""Models of rows that have no response."""
