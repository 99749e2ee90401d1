from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest

from maculink.db.models.studies import Study
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.studies.withdrawal import withdraw_study
from tests.studies.helpers import list_report_summaries, run_report_jobs
from tests.support.factories import (
    create_graded_study,
    decide_study,
    generate_uid,
    load_rows,
    load_study,
    make_line_scan,
    make_study_identity,
    receive_instance,
)


def test_shared_study_uid_flags_both_patients(any_site):
    identity = make_study_identity()
    first = create_graded_study(any_site, identity, make_line_scan())
    assert load_study(any_site, first).urgency == "none"
    second = create_graded_study(
        any_site, replace(identity, patient=PatientIdentity("P2")), make_line_scan()
    )
    assert first != second
    for flagged in load_rows(any_site, Study):
        assert flagged.urgency == "review"
        assert "Another patient's images" in flagged.reason


def test_shared_instance_uid_flags_both_studies(site):
    scan = make_line_scan()
    create_graded_study(site, make_study_identity(), scan)
    create_graded_study(site, make_study_identity(PatientIdentity("P2")), scan)
    assert [s.urgency for s in load_rows(site, Study)] == ["review", "review"]


@pytest.mark.parametrize("shared", ["study", "instance"])
def test_concurrent_conflicting_arrivals_are_all_flagged(any_site, shared):
    arriving = Barrier(2)

    def send_instances(patient_id):
        for number in range(5):
            arriving.wait()
            study_uid, instance_uid = (
                f"1.{number}" if kind == shared else generate_uid()
                for kind in ("study", "instance")
            )
            receive_instance(
                any_site, StudyIdentity(study_uid, PatientIdentity(patient_id)), instance_uid
            )

    with ThreadPoolExecutor(2) as devices:
        list(devices.map(send_instances, "AB"))
    assert [bool(study.conflict) for study in load_rows(any_site, Study)] == [True] * 10


@pytest.mark.parametrize("shared", ["study", "instance"])
def test_conflict_clears_when_every_other_study_is_withdrawn(any_site, shared):
    study_uid, scan = generate_uid(), make_line_scan()
    for patient_id in "ABC":
        identity = StudyIdentity(
            study_uid if shared == "study" else generate_uid(), PatientIdentity(patient_id)
        )
        create_graded_study(any_site, identity, scan if shared == "instance" else make_line_scan())
    decide_study(any_site, 1)
    for study_id, urgency in ((2, "review"), (3, "none")):
        withdraw_study(any_site, study_id, "clerk", "wrong patient")
        run_report_jobs(any_site)
        assert (
            load_study(any_site, 1).urgency
            == list_report_summaries(any_site, 1)[-1].urgency
            == urgency
        )


def test_two_names_with_placeholder_id_under_one_uid_are_two_flagged_studies(site):
    for name in ("Ash^Anna", "Birch^Ben") * 2:
        receive_instance(site, StudyIdentity("1.2.3", PatientIdentity("0", name=name)))
    assert [(s.patient_id, bool(s.conflict)) for s in load_rows(site, Study)] == [
        (1, True),
        (2, True),
    ]
