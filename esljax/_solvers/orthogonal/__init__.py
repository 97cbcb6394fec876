"""Methods that take columns or directions one at a time, orthogonalising each."""
