"""EM and k-means."""
