"""The label columns of an OCT manifest, and what they imply."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from maculink_models.arrays import Floats, Pixels
from maculink_models.oct.anatomy import FINDING_CHANNELS, FLUID_CHANNELS
from maculink_models.oct.training.masks import FLUID_VALUES
from maculink_models.training.manifest import BINARY_GRADES, ManifestError, ManifestRow
from maculink_models.types import FluidLabel

LABELS = dict.fromkeys((*FINDING_CHANNELS, "fluid", *FLUID_CHANNELS), BINARY_GRADES)


def derive_labels(row: ManifestRow, mask: Pixels | None = None) -> dict[str, float]:
    """Return the row's known labels, completed with those that they and `mask` imply."""
    labels = {name: float(value) for name, value in row.labels.items() if value is not None}
    if mask is not None:
        labels.setdefault("fluid", float(np.isin(mask, FLUID_VALUES).any()))
        for name in FLUID_CHANNELS:
            if (mask == FluidLabel[name.upper()]).any():
                labels.setdefault(name, 1)
    compartments = [labels.get(name) for name in FLUID_CHANNELS]
    if 1 in compartments or compartments == [0, 0]:
        labels.setdefault("fluid", float(1 in compartments))
    if labels.get("fluid") == 0:
        labels = dict.fromkeys(FLUID_CHANNELS, 0.0) | labels
    if labels.get("wet_amd") == 1:
        labels.setdefault("amd", 1)
    if labels.get("amd") == 0:
        labels.setdefault("wet_amd", 0)
        # Unless oedema counts as no other disease, that output learns to mean "fluid".
        if labels.get("fluid") == 1 and "other_disease" in row.cells:
            labels.setdefault("other_disease", 0)
    return labels


def is_normal(labels: Mapping[str, float]) -> bool:
    """Return whether the labels rule out AMD and fluid, and name no other disease."""
    return labels.get("amd") == labels.get("fluid") == 0 and not labels.get("other_disease")


def compute_sampling_weights(
    rows: Sequence[ManifestRow], groups: Sequence[Hashable], balance: float
) -> Floats:
    """Weight rows so that small groups, and patients with few scans, are sampled more often.

    Args:
        rows: The manifest rows.
        groups: Each row's group, such as its diagnosis.
        balance: 0 keeps the groups' shares, and 1 makes them equal.
    """
    keys = [(group, row.patient) for group, row in zip(groups, rows, strict=True)]
    scan_counts = Counter(keys)
    totals: dict[Hashable, float] = defaultdict(float)
    for key in keys:
        totals[key[0]] += scan_counts[key] ** -0.5
    return np.array(
        [scan_counts[key] ** -0.5 / totals[key[0]] ** balance for key in keys], np.float32
    )


def find_missing_class(rows: Sequence[ManifestRow], name: str) -> tuple[str, int] | None:
    """Return a split of train and val, and a value of the label `name` that it lacks."""
    present = {(row.split, derive_labels(row).get(name)) for row in rows}
    required = ((split, value) for split in ("train", "val") for value in (0, 1))
    return next((pair for pair in required if pair not in present), None)


def require_both_classes(rows: Sequence[ManifestRow], name: str, condition: str = "") -> None:
    """Raise `ManifestError` unless train and val both have rows with and without `name`."""
    if missing := find_missing_class(rows, name):
        raise ManifestError(
            f"No {missing[0]} row{condition} has {name} = {missing[1]}. Training needs scans with "
            f"and without {name} in both train and val."
        )
