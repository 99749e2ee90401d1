from collections import Counter

from maculink_models.fundus.training.cross_validation import split_into_folds
from tests.models.fundus.factories import build_row


def test_five_folds_hold_each_patient_out_once_at_64_16_20():
    rows = [build_row(f"p{index // 2}", amd=index // 2 % 2) for index in range(100)]
    folds = split_into_folds(rows, 5, seed=0)
    for fold in folds:
        assert len({(row.patient, row.split) for row in fold}) == 50
        assert Counter(row.split for row in fold) == {"train": 64, "val": 16, "test": 20}
    held_out = [row.patient for fold in folds for row in fold if row.split == "test"]
    assert sorted(held_out) == sorted(row.patient for row in rows)
