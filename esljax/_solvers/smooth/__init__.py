"""Any smooth function, by Newton-Raphson or by an optax optimiser."""
