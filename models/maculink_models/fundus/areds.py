"""The AREDS 9-step severity scale: four characteristics, and the table that combines them.

The table and the larger circles are recalled from AREDS Report 17 (Davis et al., Arch Ophthalmol
2005), and have not been checked against its text.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from functools import reduce
from itertools import product

import numpy as np
from numpy.typing import NDArray

from maculink_models.types import MIN_AMD_AREDS_STEP, AredsGrade

CHARACTERISTICS = {
    "drusen_area": 6,
    "geographic_atrophy": 2,
    "increased_pigment": 2,
    "depigmentation": 4,
}
"""The number of grades of each characteristic."""

ATROPHY_INDEX = list(CHARACTERISTICS).index("geographic_atrophy")

STEP = "areds_step"
STEP_COUNT = 9

# A row for each drusen area. The right-most column that applies gives the step.
_TABLE = (
    # no pigment change
    # |  increased pigment, or depigmentation 1
    # |  |  depigmentation 2
    # |  |  |  depigmentation 3
    # |  |  |  |  geographic atrophy
    (1, 2, 4, 8, 9),  # under C-1
    (2, 4, 4, 8, 9),  # C-1 to C-2
    (3, 4, 5, 8, 9),  # C-2 to I-2
    (4, 5, 6, 8, 9),  # I-2 to O-2
    (5, 6, 7, 8, 9),  # O-2 to half a disc area
    (6, 7, 8, 8, 9),  # half a disc area or more
)

DISC_DIAMETER_UM = 1500
GRID_RADIUS_UM = 2 * DISC_DIAMETER_UM
"""Only lesions this near the fovea count."""
DISC_TO_FOVEA_UM = 3 * DISC_DIAMETER_UM


def compute_circle_area(diameter_um: float) -> float:
    return math.pi * diameter_um**2 / 4


C1, C2, I2, O2, HALF_DISC = (compute_circle_area(um) for um in (125, 250, 354, 650, 1061))
DRUSEN_BOUNDS_UM2 = (C1, C2, I2, O2, HALF_DISC)
DEPIGMENTATION_BOUNDS_UM2 = (I2, HALF_DISC)

_QUANTILES = (0.1, 0.5, 0.9)


def compute_step(
    drusen_area: int, geographic_atrophy: int, increased_pigment: int, depigmentation: int
) -> int:
    """Return the step, from 1 to 9, of the four characteristics' grades."""
    column = 4 if geographic_atrophy else max(depigmentation, increased_pigment)
    return _TABLE[drusen_area][column]


COMBINATIONS = np.array(list(product(*map(range, CHARACTERISTICS.values()))))
STEP_OF_COMBINATION = np.array([compute_step(*grades) for grades in COMBINATIONS])


def grade_lesion_areas(
    drusen_um2: float, atrophy_um2: float, pigment_um2: float, depigmentation_um2: float
) -> tuple[int, int, int, int]:
    """Return the four characteristics, from each lesion's total area inside the grid."""
    depigmentation = 1 + bisect_right(DEPIGMENTATION_BOUNDS_UM2, depigmentation_um2)
    return (
        bisect_right(DRUSEN_BOUNDS_UM2, drusen_um2),
        int(atrophy_um2 > 0),
        int(pigment_um2 > 0),
        depigmentation if depigmentation_um2 > 0 else 0,
    )


def compute_areds_grade(
    probabilities: Mapping[str, NDArray[np.float32]], *, is_estimate: bool, amd_log_odds: float = 0
) -> AredsGrade:
    """Return four grades, their step, and the range of steps that holds the central 80%.

    As in the paper, each head gives its most probable grade. But heads trained without AREDS
    grades spread probability over the middle grades, so that grade 0 can win with a minority. An
    estimate is therefore the median step, with the most probable grades that give it.

    `amd_log_odds` is separate evidence for a step of 4 or more, and is added to its log odds.
    """
    joint = reduce(np.multiply.outer, [probabilities[name] for name in CHARACTERISTICS]).ravel()
    joint = joint * np.exp(amd_log_odds * (STEP_OF_COMBINATION >= MIN_AMD_AREDS_STEP))
    joint /= joint.sum()
    cumulative = np.bincount(STEP_OF_COMBINATION, joint).cumsum()
    low, median, high = np.searchsorted(cumulative, _QUANTILES).tolist()
    allowed = joint * (median == STEP_OF_COMBINATION) if is_estimate else joint
    drusen, atrophy, pigment, depigmentation = COMBINATIONS[allowed.argmax()].tolist()
    step = compute_step(drusen, atrophy, pigment, depigmentation)
    step_range = (min(low, step), max(high, step))
    return AredsGrade(drusen, atrophy, pigment, depigmentation, step, step_range, is_estimate)
