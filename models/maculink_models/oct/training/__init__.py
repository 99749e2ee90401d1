"""Training recipes for the OCT networks."""
