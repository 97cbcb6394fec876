"""Input checks, status, moments, linear algebra, tiling and derivative rules."""
