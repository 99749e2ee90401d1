"""The label columns of a fundus manifest, and the training targets that follow from them."""

import numpy as np
from numpy.typing import NDArray

from maculink_models.fundus import areds
from maculink_models.fundus.config import (
    ABNORMAL,
    AMD,
    CENTRAL_ATROPHY,
    FINDINGS,
    LATE_AMD,
    OTHER_DISEASE,
    UNGRADABLE,
    WET_AMD,
)
from maculink_models.training.manifest import BINARY_GRADES, ManifestRow
from maculink_models.types import MIN_AMD_AREDS_STEP

LABELS = {
    **dict.fromkeys(FINDINGS, BINARY_GRADES),
    **{name: range(grade_count) for name, grade_count in areds.CHARACTERISTICS.items()},
    areds.STEP: range(1, areds.STEP_COUNT + 1),
    "gradable": BINARY_GRADES,
    "large_drusen": range(3),
    "pigment_change": BINARY_GRADES,
    "atrophy": range(3),
    "exudation_or_scar": BINARY_GRADES,
}
_CENTRAL_ATROPHY_GRADE = 2
_DRUSEN_AREAS_BY_LARGE_DRUSEN = ((0, 1, 2, 3), (1, 2, 3, 4), (5,))

type CombinationMask = NDArray[np.bool_]
"""One flag for each row of `areds.COMBINATIONS`."""


def get_graded_combinations(row: ManifestRow) -> CombinationMask:
    """Return the combinations that agree with the row's AREDS grades: all, if it has none.

    Raises:
        ManifestError: `areds_step` contradicts the four characteristics.
    """
    columns = np.column_stack([areds.COMBINATIONS, areds.STEP_OF_COMBINATION])
    mask = np.ones(len(columns), bool)
    for name, column in zip((*areds.CHARACTERISTICS, areds.STEP), columns.T, strict=True):
        if row.labels[name] is not None:
            mask &= column == row.labels[name]
    if not mask.any():
        raise row.build_error(
            f"{areds.STEP} is {row.labels[areds.STEP]}, which the four characteristics do not "
            "give. Correct one of them, or leave the step blank."
        )
    return mask


def get_possible_combinations(row: ManifestRow) -> CombinationMask:
    """Return the combinations that the AREDS grades allow, or else the lesions and diagnosis."""
    graded = get_graded_combinations(row)
    if not graded.all() or get_label(row, AMD) is None:
        return graded
    if is_normal(row):
        return np.asarray((areds.COMBINATIONS <= (1, 0, 0, 0)).all(axis=1))
    is_amd_step = areds.STEP_OF_COMBINATION >= MIN_AMD_AREDS_STEP
    if not get_label(row, AMD):
        return np.asarray(~is_amd_step)
    if get_label(row, WET_AMD) or row.labels["exudation_or_scar"]:
        return graded
    mask = _get_lesion_combinations(row)
    # Without large drusen, a diagnosis of AMD does not imply a high step.
    return mask if row.labels["large_drusen"] == 0 else np.asarray(mask & is_amd_step)


def _get_lesion_combinations(row: ManifestRow) -> CombinationMask:
    drusen_area, atrophy, increased_pigment, depigmentation = areds.COMBINATIONS.T
    mask = np.ones(len(areds.COMBINATIONS), bool)
    if (grade := row.labels["large_drusen"]) is not None:
        mask &= np.isin(drusen_area, _DRUSEN_AREAS_BY_LARGE_DRUSEN[grade])
    if (grade := row.labels["pigment_change"]) is not None:
        mask &= (increased_pigment + depigmentation > 0) == bool(grade)
    if (grade := row.labels["atrophy"]) is not None:
        mask &= atrophy == bool(grade)
    return mask


def get_step(row: ManifestRow) -> int | None:
    """Return the step that the row's AREDS grades determine, or None."""
    steps = set(areds.STEP_OF_COMBINATION[get_graded_combinations(row)].tolist())
    return steps.pop() if len(steps) == 1 else None


def get_label(row: ManifestRow, output: str) -> int | None:
    """Return the reference label of a finding or a sign: 1, 0, or None if it is unknown."""
    if output == AMD and row.labels[AMD] is None:
        step = get_step(row)
        return row.labels[WET_AMD] or (None if step is None else int(step >= MIN_AMD_AREDS_STEP))
    if output == ABNORMAL:
        if get_label(row, AMD) or row.labels[OTHER_DISEASE]:
            return 1
        return 0 if is_normal(row) else None
    if output == UNGRADABLE:
        if (gradable := row.labels["gradable"]) is not None:
            return 1 - gradable
        # A grader saw enough of this macula to call it normal or to diagnose AMD.
        return 0 if is_normal(row) or get_label(row, AMD) else None
    if output == CENTRAL_ATROPHY:
        if (atrophy := row.labels["atrophy"]) is not None:
            return int(atrophy == _CENTRAL_ATROPHY_GRADE)
        return 0 if get_label(row, AMD) == 0 else None
    if output == LATE_AMD:
        parts = (row.labels["exudation_or_scar"], get_label(row, CENTRAL_ATROPHY))
        if row.labels[WET_AMD] or any(parts):
            return 1
        return 0 if parts == (0, 0) or get_label(row, AMD) == 0 else None
    return row.labels[output]


def get_target(row: ManifestRow, output: str) -> int | None:
    """Return the training target of `output`: its label, with `exudation_or_scar` as wet AMD."""
    label, exudation = get_label(row, output), row.labels["exudation_or_scar"]
    if output != WET_AMD or label or exudation is None:
        return label
    # Where the diagnosis and the visible lesion disagree, the target is unknown.
    return None if label == 0 and exudation else exudation


def is_normal(row: ManifestRow) -> bool:
    step = get_step(row)
    if step is None:
        return row.labels[AMD] == row.labels[OTHER_DISEASE] == 0
    return step == 1 and not row.labels[OTHER_DISEASE]


def is_dry_amd(row: ManifestRow) -> bool:
    """Return whether the row has AMD that is not labelled wet."""
    return get_label(row, AMD) == 1 and not row.labels[WET_AMD]


def get_terms(row: ManifestRow) -> set[str]:
    """Return the semicolon-separated diagnoses of the optional column `finding`."""
    return {term.strip().casefold() for term in row.cells.get("finding", "").split(";")} - {""}


def get_source(row: ManifestRow) -> str:
    """Return the optional column `source`, which names a data set or a camera."""
    return row.cells.get("source", "")
