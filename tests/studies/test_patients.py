from dataclasses import replace

import pytest

from maculink.db.models.studies import Study
from maculink.domain.identity import PatientIdentity
from tests.support.factories import (
    DEFAULT_PATIENT,
    create_graded_study,
    load_rows,
    make_line_scan,
    make_photograph,
    make_study_identity,
    receive_instance,
)


@pytest.mark.parametrize(
    ("first", "second", "linked"),
    [
        (DEFAULT_PATIENT, replace(DEFAULT_PATIENT, name="Married^Anna"), True),
        (DEFAULT_PATIENT, replace(DEFAULT_PATIENT, issuer="ELSEWHERE"), False),
        (DEFAULT_PATIENT, replace(DEFAULT_PATIENT, birth_date="19450303"), False),
        (replace(DEFAULT_PATIENT, id=""), replace(DEFAULT_PATIENT, id=""), False),
    ],
)
def test_patient_match_requires_id_issuer_and_birth_date(site, first, second, linked):
    receive_instance(site, make_study_identity(first))
    receive_instance(site, make_study_identity(second))
    first_study, second_study = load_rows(site, Study)
    assert (first_study.patient_id == second_study.patient_id) is linked


def test_contradicting_names_get_own_patient_records(any_site):
    for name in ("Ash^Anna", "Birch^Ben", "Cole^Cy") * 2:
        receive_instance(any_site, make_study_identity(PatientIdentity("0", name=name)))
    assert [study.patient_id for study in load_rows(any_site, Study)] == [1, 2, 3] * 2


def test_corrected_name_moves_study_to_its_patient(site):
    wrong, correct = (PatientIdentity("0", name=name) for name in ("Ash^Anna", "Birch^Ben"))
    create_graded_study(site, make_study_identity(wrong), make_photograph(wet=True))
    identity, scan = make_study_identity(wrong), make_line_scan()
    for patient in (wrong, correct):
        create_graded_study(site, replace(identity, patient=patient), scan)
    assert [(s.patient_id, s.urgency) for s in load_rows(site, Study)] == [
        (1, "urgent"),
        (2, "none"),
    ]
