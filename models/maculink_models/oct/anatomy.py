"""Names and indices of the segmentation network's outputs."""

from enum import IntEnum

OUTPUT_STRIDE = 2
"""Band pixels per pixel of the layer and fluid maps, along each axis."""
CELL_STRIDE = 16
"""Band pixels per cell of the classification maps, along each axis."""

FINDING_CHANNELS = ("amd", "wet_amd", "other_disease")
"""Findings that have a classification channel of their own."""
FLUID_CHANNELS = ("irf", "srf")
CHANNELS = (*FINDING_CHANNELS, *FLUID_CHANNELS, "disc", "no_retina", "fovea", "fluid")
"""The odds of `fluid` are the sum of the odds of `irf` and `srf`."""


class Surface(IntEnum):
    """Surfaces from the vitreous down. Surface `i` separates layer `i` from layer `i + 1`."""

    ILM = 0
    RETINA_BASE = 1
    RPE_TOP = 2
    RPE_BASE = 3
    BRUCH_MEMBRANE = 4


class Layer(IntEnum):
    """`SUBRETINAL` and `SUB_RPE` have zero thickness in a normal eye."""

    VITREOUS = 0
    RETINA = 1
    SUBRETINAL = 2
    RPE = 3
    SUB_RPE = 4
    CHOROID = 5
