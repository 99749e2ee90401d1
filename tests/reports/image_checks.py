"""Locate the colour in an otherwise grey RGB image."""

import numpy as np


def find_coloured_pixels(image):
    return np.ptp(image, axis=2) > 60


def find_colour_centroid(image):
    """Return the mean (row, column) of the coloured pixels."""
    return tuple(np.argwhere(find_coloured_pixels(image)).mean(axis=0))
