from dataclasses import replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from maculink.domain.identity import (
    PatientIdentity,
    StudyIdentity,
    compute_visit_time,
    merge_identity,
)

NOW = datetime(2026, 6, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("patient_id", "birth_date", "first", "second", "expected"),
    [
        ("0", "", "Ash^Anna", "Birch^Ben", True),
        ("4711", "", "Ash^Anna", "Ash^Ben", True),
        ("4711", "00000000", "Ash^Anna", "Ash^Ben", True),
        ("UNKNOWN", "19000101", "Ash^Anna", "Ash^Ben", True),
        ("0", "", "Ash^Anna", "", True),
        ("4711", "19450302", "Ash^Anna^M", "Birch^Ben^M", True),
        ("4711", "19450302", "Ash^Anna", "Birch^Anna", False),
        ("4711", "19450302", "Ash^Anna", "", False),
        ("0", "", "MÜLLER^ANNA^^", "Anna Muller", False),
    ],
)
def test_name_contradiction(patient_id, birth_date, first, second, expected):
    patient = PatientIdentity(patient_id, "", first, birth_date)
    other = replace(patient, name=second)
    assert patient.contradicts(other) is other.contradicts(patient) is expected


@pytest.mark.parametrize(("sex", "expected"), [("M", True), ("O", False), ("", False)])
def test_sex_contradiction(sex, expected):
    assert PatientIdentity("1", sex="F").contradicts(PatientIdentity("1", sex=sex)) is expected


@pytest.mark.parametrize(
    ("patient_id", "name", "expected"),
    [("0", "", False), ("anon", "Anonymous^^", False), ("0", "Ash", True), (" ", "Ash", False)],
)
def test_placeholder_id_needs_real_name(patient_id, name, expected):
    assert PatientIdentity(patient_id, name=name).is_linkable is expected


def test_only_resend_changes_description_and_empty_values_change_nothing():
    stored = StudyIdentity(
        "1", PatientIdentity(name="Ash"), accession_number="A", description="OCT"
    )
    received = StudyIdentity("1", description="Photograph")
    assert merge_identity(stored, received, is_resend=False) == stored
    assert merge_identity(stored, received, is_resend=True) == replace(
        stored, description="Photograph"
    )


@pytest.mark.parametrize(
    ("day", "time", "offset", "expected"),
    [
        ("20260301", "2330", "", datetime(2026, 3, 1, 22, 30, tzinfo=UTC)),
        ("20260301", "23:30:00.5", "-0500", datetime(2026, 3, 2, 4, 30, tzinfo=UTC)),
        ("20260301", "2330", "+9999", datetime(2026, 3, 1, 22, 30, tzinfo=UTC)),
        ("2026-03-01", "", "+0900", datetime(2026, 2, 28, 23, tzinfo=UTC)),
        ("20260301", "2561", "", datetime(2026, 2, 28, 23, tzinfo=UTC)),
        ("20260610", "", "", NOW),
        ("99991231", "", "", NOW),
        ("00000000", "", "", NOW),
    ],
)
def test_visit_time(day, time, offset, expected):
    identity = StudyIdentity("1", date=day, time=time, timezone_offset=offset)
    assert compute_visit_time(identity, ZoneInfo("Europe/Berlin"), NOW) == expected
