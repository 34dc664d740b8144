"""Parameters: known, learned, under a prior, shared, regressed on covariates, or rates."""
