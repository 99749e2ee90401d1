"""Colour fundus photographs: AMD, and the AREDS 9-step scale after Chen et al. 2019."""
