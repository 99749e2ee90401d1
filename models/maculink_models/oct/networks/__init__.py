"""PyTorch definitions of the OCT networks."""
