"""The metrics of one split: binary tasks, ordinal scales and segmentation masks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any

import numpy as np
from sklearn.metrics import cohen_kappa_score, confusion_matrix, precision_recall_fscore_support

from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import BinaryCase, compute_binary_metrics, has_both_classes


@dataclass(frozen=True)
class OrdinalCase:
    """One image's true grade on a scale, and the grade that the model predicted."""

    truth: int
    predicted: int


@dataclass(frozen=True)
class MaskCase:
    """The areas of one image's true mask, its predicted mask and their intersection."""

    truth_mm2: float
    predicted_mm2: float
    overlap_mm2: float


type ScoredCase = BinaryCase | OrdinalCase | MaskCase


@dataclass(frozen=True)
class MaskMetrics:
    images: int
    dice: float
    """Pooled over the images."""
    area_correlation: float | None
    """Pearson's r. None if either area is constant."""
    area_ratio: float
    """The total predicted area divided by the total true area."""


@dataclass(frozen=True)
class OrdinalMetrics:
    """Precision, recall and F1 are means over the grades, weighted by their true counts."""

    images: int
    precision: float
    recall: float
    f1: float
    kappa: float
    accuracy: float
    within_one: float
    grades: list[int]
    confusion: list[list[int]]
    """A row for each true grade, a column for each predicted grade."""


def compute_agreement(ratings: Sequence[OrdinalCase]) -> OrdinalMetrics:
    """Compare the predicted grades with the true ones."""
    truth, predicted = np.array([(case.truth, case.predicted) for case in ratings]).T
    precision, recall, f1, _ = precision_recall_fscore_support(
        truth, predicted, average="weighted", zero_division=0
    )
    return OrdinalMetrics(
        len(ratings),
        float(precision),
        float(recall),
        float(f1),
        float(cohen_kappa_score(truth, predicted)),
        float((truth == predicted).mean()),
        float((abs(truth - predicted) <= 1).mean()),
        np.union1d(truth, predicted).tolist(),
        confusion_matrix(truth, predicted).tolist(),
    )


def compute_mask_metrics(cases: Sequence[MaskCase]) -> MaskMetrics:
    """Compare predicted masks with true ones, of which at least one must not be empty."""
    truth, predicted, overlap = np.array([astuple(case) for case in cases]).T
    is_varied = np.ptp(truth) > 0 and np.ptp(predicted) > 0
    return MaskMetrics(
        len(cases),
        float(2 * overlap.sum() / (truth + predicted).sum()),
        float(np.corrcoef(truth, predicted)[0, 1]) if is_varied else None,
        float(predicted.sum() / truth.sum()),
    )


def select_binary_tasks(
    cases_by_task: Mapping[str, Sequence[ScoredCase]],
) -> dict[str, list[BinaryCase]]:
    """Return the binary tasks that have both classes."""
    tasks = {
        name: [case for case in cases if isinstance(case, BinaryCase)]
        for name, cases in cases_by_task.items()
    }
    return {name: cases for name, cases in tasks.items() if has_both_classes(cases)}


def compute_split_metrics(
    cases_by_task: Mapping[str, Sequence[ScoredCase]], rows: Sequence[ManifestRow]
) -> dict[str, Any]:
    """Return the metrics as a bundle manifest stores them, without single-class tasks."""
    scales = {
        name: [case for case in cases if isinstance(case, OrdinalCase)]
        for name, cases in cases_by_task.items()
    }
    masks = {
        name: [case for case in cases if isinstance(case, MaskCase)]
        for name, cases in cases_by_task.items()
    }
    return {
        "sources": sorted({row.cells.get("source", "") for row in rows}),
        "tasks": {
            name: asdict(compute_binary_metrics(cases))
            for name, cases in select_binary_tasks(cases_by_task).items()
        },
        "scales": {
            name: asdict(compute_agreement(ratings))
            for name, ratings in scales.items()
            if len({case.truth for case in ratings}) > 1
        },
        "masks": {
            name: asdict(compute_mask_metrics(cases))
            for name, cases in masks.items()
            if any(case.truth_mm2 for case in cases)
        },
    }
