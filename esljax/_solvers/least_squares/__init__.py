"""Ridge and least squares in closed form."""
