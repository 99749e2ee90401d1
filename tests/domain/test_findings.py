"""The table of findings, and display scores."""

from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maculink.domain.findings import (
    FINDING_DEFINITIONS,
    THRESHOLD_SCORE,
    FindingStatus,
    build_finding_row,
    compute_display_score,
    list_finding_definitions,
)
from maculink.domain.results import Urgency
from maculink_models.types import BScanGrade, Finding, FundusGrade, Kind, OctGrade
from tests.reports.factories import PRESENT, StudyBuilder

PROBABILITIES = st.floats(0, 1)


@pytest.mark.parametrize(
    ("grade_type", "modality"),
    [(OctGrade, Kind.OCT), (BScanGrade, Kind.OCT), (FundusGrade, Kind.FUNDUS)],
)
def test_every_finding_of_a_grade_is_defined(grade_type, modality):
    keys = {field.name for field in fields(grade_type) if field.type == Finding | None}
    assert keys == {definition.key for definition in list_finding_definitions(modality)}


@pytest.mark.parametrize("definition", FINDING_DEFINITIONS, ids=lambda d: f"{d.modality}-{d.key}")
def test_every_finding_has_a_triage_rule(definition):
    study = StudyBuilder()
    add_image = study.add_measured_scan if definition.modality is Kind.OCT else study.add_photograph
    add_image(**{definition.key: PRESENT})
    (eye,) = study.result.eyes
    assert eye.urgency is not Urgency.NONE
    assert definition.triage_rule in [reason.code for reason in eye.reasons]


@given(PROBABILITIES, PROBABILITIES)
def test_found_always_scores_above_not_found(probability, threshold):
    absent, present = (
        compute_display_score(Finding(is_present, probability, threshold))
        for is_present in (False, True)
    )
    assert 0 < absent < THRESHOLD_SCORE < present < 100


def test_score_is_odds_ratio_to_threshold():
    findings = [Finding(p >= 0.1, p, 0.1) for p in (0.027, 0.099, 0.1, 0.25, 0.5)]
    assert list(map(compute_display_score, findings)) == [20, 49, 51, 75, 90]


def test_finding_without_threshold_has_no_score():
    assert compute_display_score(Finding(True, 0.1)) is None


def test_lone_fluid_is_possible_and_scores_at_threshold():
    grade = OctGrade(fluid=Finding(False, 0.9, 0.5), lone_fluid=True)
    row = build_finding_row(list_finding_definitions(Kind.OCT)[0], grade)
    assert (row.status, row.score) == (FindingStatus.POSSIBLE, THRESHOLD_SCORE)
    assert row.is_flagged
