"""The tasks on which an OCT bundle is scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from maculink_models.arrays import SEGMENTATION_KEY, Pixels, resize_mask
from maculink_models.oct.grader import OctGrader
from maculink_models.oct.predictors.base import read_operating_points
from maculink_models.oct.training import labels as oct_labels
from maculink_models.oct.training.masks import FLUID_VALUES, load_mask
from maculink_models.runtime.bundle import Bundle
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import BinaryCase
from maculink_models.training.split_metrics import MaskCase, ScoredCase
from maculink_models.types import BScanGrade, Finding, FluidLabel, get_findings

LABELS = oct_labels.LABELS

type _Labels = Mapping[str, float]

_TASKS: dict[str, tuple[str, Callable[[_Labels], bool]]] = {
    "AMD against normal": (
        "amd",
        lambda labels: labels["amd"] == 1 or oct_labels.is_normal(labels),
    ),
    "Exudative against dry": ("fluid", lambda labels: labels.get("amd") == 1),
    "Any fluid against none": ("fluid", lambda labels: True),
    "Oedema against normal": ("fluid", lambda labels: labels.get("amd") == 0),
    "Neovascular against other AMD": ("wet_amd", lambda labels: labels.get("amd") == 1),
    "Other disease against normal": (
        "other_disease",
        lambda labels: labels["other_disease"] == 1 or oct_labels.is_normal(labels),
    ),
}
"""Each task's finding, and the condition on a scan's labels for it to be included."""


def tasks(
    bundle: Bundle, rows: Sequence[ManifestRow], images: ImageLoader, device: str
) -> dict[str, list[ScoredCase]]:
    """Grade each row as a line scan, and return the cases of each task that `bundle` performs."""
    grader, findings = OctGrader(bundle, device), read_operating_points(bundle)
    cases: dict[str, list[ScoredCase]] = {task: [] for task in _TASKS}
    for row in rows:
        pixels, spacing = images.load_bscan(row)
        (grade,), heatmaps = grader.grade(pixels[None], spacing)
        mask = load_mask(row, pixels.shape)
        labels = oct_labels.derive_labels(row, mask)
        for task, (name, is_included) in _TASKS.items():
            if name in findings and name in labels and is_included(labels):
                cases[task].append(
                    BinaryCase(row.patient, bool(labels[name]), _get_finding(grade, name))
                )
        if mask is not None and "channels" in bundle.architecture:
            # A rejected B-scan has no mask, and counts as an empty one.
            predicted = resize_mask(
                heatmaps.get(SEGMENTATION_KEY, np.zeros((1, 1, 1), np.uint8))[0], mask.shape
            )
            for task, case in _compare_masks(
                mask, predicted, spacing.axial_mm * spacing.lateral_mm
            ):
                cases.setdefault(task, []).append(case)
    return cases


def _get_finding(grade: BScanGrade, name: str) -> Finding | None:
    """Return None for a rejected scan. A finding that the cascade skipped counts as absent."""
    return None if grade.unusable else get_findings(grade).get(name, Finding(False, 0.0))


def _compare_masks(
    truth: Pixels, predicted: Pixels, pixel_mm2: float
) -> Iterator[tuple[str, MaskCase]]:
    compartments: dict[str, Sequence[int]] = {"Fluid": FLUID_VALUES}
    if truth.max() <= max(FluidLabel):
        compartments |= {label.name: [label] for label in FluidLabel}
    for name, values in compartments.items():
        expected, actual = np.isin(truth, values), np.isin(predicted, values)
        yield (
            name,
            MaskCase(
                *(
                    float(region.sum() * pixel_mm2)
                    for region in (expected, actual, expected & actual)
                )
            ),
        )
