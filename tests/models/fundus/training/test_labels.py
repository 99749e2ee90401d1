import csv
from pathlib import Path

import pytest

from maculink_models.errors import MaculinkError
from maculink_models.fundus import areds
from maculink_models.fundus.config import SIGNS
from maculink_models.fundus.training.labels import (
    LABELS,
    get_graded_combinations,
    get_label,
    get_possible_combinations,
    get_target,
)
from tests.models.fundus.factories import DRUSEN_GRADES, build_row

LESION_LABELS = Path(__file__).parents[4] / "labels/fundus-lesions.csv"


def test_contradictory_step_names_its_row():
    with pytest.raises(MaculinkError, match="row 2: areds_step is 3, which the four"):
        get_graded_combinations(build_row(**DRUSEN_GRADES, areds_step=3))


def test_blank_amd_follows_from_step_or_wet_amd():
    labels = [{"areds_step": 3}, DRUSEN_GRADES, {"drusen_area": 1}, {"wet_amd": 1}]
    assert [get_label(build_row(**item), "amd") for item in labels] == [0, 1, None, 1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({}, [None, None, None, None]),
        ({"amd": 0, "other_disease": 0}, [0, 0, 0, 0]),
        ({"amd": 0, "other_disease": 1}, [1, 0, 0, None]),
        ({"amd": 1}, [1, None, None, 0]),
        ({"amd": 1, "wet_amd": 1}, [1, 1, None, 0]),
        ({"amd": 1, "atrophy": 2}, [1, 1, 1, 0]),
        ({"amd": 1, "atrophy": 1, "exudation_or_scar": 0}, [1, 0, 0, 0]),
        ({"gradable": 0}, [None, None, None, 1]),
    ],
)
def test_signs_follow_from_label_columns(labels, expected):
    assert [get_label(build_row(**labels), sign) for sign in SIGNS] == expected


@pytest.mark.parametrize(
    ("wet_amd", "exudation", "expected"), [(None, 1, 1), (None, 0, 0), (0, 1, None), (1, 0, 1)]
)
def test_lesion_label_changes_wet_target_but_not_reference(wet_amd, exudation, expected):
    row = build_row(amd=1, wet_amd=wet_amd, exudation_or_scar=exudation)
    assert (get_target(row, "wet_amd"), get_label(row, "wet_amd")) == (expected, wet_amd)


@pytest.mark.parametrize(
    ("lesions", "expected_steps"),
    [
        ({}, {4, 5, 6, 7, 8, 9}),
        ({"large_drusen": 2, "pigment_change": 0, "atrophy": 0}, {6}),
        ({"large_drusen": 1, "pigment_change": 0, "atrophy": 0}, {4, 5}),
        ({"large_drusen": 0, "pigment_change": 0, "atrophy": 0}, {1, 2, 3, 4}),
        ({"atrophy": 1}, {9}),
    ],
)
def test_lesion_labels_constrain_dry_amd_step(lesions, expected_steps):
    combinations = get_possible_combinations(build_row(amd=1, **lesions))
    assert set(areds.STEP_OF_COMBINATION[combinations]) == expected_steps


def test_shipped_lesion_labels_are_valid_manifest_columns():
    with LESION_LABELS.open(newline="") as file:
        records = list(csv.DictReader(file))
    assert len({record.pop("path") for record in records}) == len(records)
    for record in records:
        labels = {name: int(text) for name, text in record.items() if text}
        assert all(grade in LABELS[name] for name, grade in labels.items())
        assert get_possible_combinations(build_row(amd=1, **labels)).any()
