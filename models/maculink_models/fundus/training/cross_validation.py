"""Cross-validation splits, stratified by label and grouped by patient."""

from collections.abc import Sequence
from dataclasses import replace

from sklearn.model_selection import StratifiedGroupKFold

from maculink_models.fundus.config import AMD, WET_AMD
from maculink_models.fundus.training.labels import get_label, get_step
from maculink_models.training.manifest import ManifestError, ManifestRow

_VAL_PARTITION_COUNT = 5


def split_into_folds(
    rows: Sequence[ManifestRow], fold_count: int, seed: int
) -> list[list[ManifestRow]]:
    """Return `rows` once for each fold, with new splits. Five folds give the paper's 64:16:20.

    Raises:
        ManifestError: There are too few patients for `fold_count`.
    """
    folds = []
    for test_patients in _partition_patients(rows, fold_count, seed):
        remaining = [row for row in rows if row.patient not in test_patients]
        val_patients = _partition_patients(remaining, _VAL_PARTITION_COUNT, seed)[0]
        splits = dict.fromkeys(test_patients, "test") | dict.fromkeys(val_patients, "val")
        folds.append([replace(row, split=splits.get(row.patient, "train")) for row in rows])
    return folds


def _partition_patients(rows: Sequence[ManifestRow], count: int, seed: int) -> list[set[str]]:
    strata = [f"{get_label(row, AMD)} {row.labels[WET_AMD]} {get_step(row)}" for row in rows]
    patients = [row.patient for row in rows]
    try:
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        partitions = list(splitter.split(rows, strata, patients))
    except ValueError as error:
        raise ManifestError(f"Too few patients to make {count} folds: {error}") from error
    return [{patients[index] for index in indices} for _, indices in partitions]
