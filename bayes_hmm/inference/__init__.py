"""Run a model with given numbers on data: score, decode, simulate and forecast."""
