"""The parts of a penalised linear model: its `Design`, `Family` and `Penalty`."""
