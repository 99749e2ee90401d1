"""Which of a report's objects a destination gets."""

import pytest

from maculink.config.settings import REPORT_OBJECTS
from maculink.db.models.studies import ReportFile
from maculink.jobs.deliver import run_delivery_job
from tests.delivery.factories import (
    CLASSES_BY_ROLE,
    get_single_delivery,
    list_delivery_states,
    queue_report,
)
from tests.delivery.mock_servers import MULTI_FRAME, SC, SR
from tests.support.factories import load_rows

ALL_CLASSES = list(CLASSES_BY_ROLE.values())
PDF, SEGMENTATION = CLASSES_BY_ROLE["pdf"], CLASSES_BY_ROLE["segmentation"]


def test_all_objects_are_sent_by_default_with_the_sr_first(site, pacs):
    queue_report(site, roles=REPORT_OBJECTS[::-1])
    pacs.start(ALL_CLASSES)

    run_delivery_job(site, "pacs")

    assert pacs.stored_classes == [SR, SC, PDF, MULTI_FRAME, SEGMENTATION]


@pytest.mark.parametrize(
    ("objects", "roles", "retraction", "expected_classes"),
    [
        (["pdf", "summary"], REPORT_OBJECTS, False, [SC, PDF]),
        (["segmentation"], ["sr", "summary"], False, []),
        (["pdf"], ["sr", "summary", "pdf"], True, [PDF]),
        (["heatmap"], ["sr", "summary"], True, [SR, SC]),
    ],
)
def test_objects_setting_selects_the_files(
    make_site, pacs, objects, roles, retraction, expected_classes
):
    site = make_site(destinations=[pacs.to_settings(objects=objects)])
    queue_report(site, roles=roles, retraction=retraction)
    pacs.start(ALL_CLASSES)

    run_delivery_job(site, "pacs")

    assert (pacs.stored_classes, list_delivery_states(site)) == (expected_classes, ["sent"])


@pytest.mark.parametrize(
    ("classes", "status", "expected_state"),
    [
        ((SR, SC, MULTI_FRAME), 0, "sent"),
        (ALL_CLASSES, 0x0122, "sent"),
        (ALL_CLASSES, 0xC000, "failed"),
        (ALL_CLASSES, 0xA700, "pending"),
    ],
)
def test_only_an_unsupported_class_excuses_pdf_and_segmentation(
    site, pacs, classes, status, expected_state
):
    queue_report(site, roles=REPORT_OBJECTS)
    pacs.start(classes).respond = lambda dataset: (
        status if dataset.SOPClassUID in (PDF, SEGMENTATION) else 0
    )

    run_delivery_job(site, "pacs")

    assert get_single_delivery(site).state == expected_state


def test_destination_that_accepts_none_of_its_objects_fails(make_site, pacs):
    site = make_site(destinations=[pacs.to_settings(objects=["pdf"])])
    queue_report(site, roles=REPORT_OBJECTS)
    pacs.start()

    run_delivery_job(site, "pacs")

    row = get_single_delivery(site)
    assert row.state == "failed"
    assert "does not accept Encapsulated PDF Storage" in row.last_error


@pytest.mark.parametrize(
    ("is_first_sent", "expected_classes"),
    [(True, [SR, MULTI_FRAME, SR]), (False, [SR, MULTI_FRAME])],
)
def test_unchanged_image_is_sent_once(site, pacs, is_first_sent, expected_classes):
    study_id = queue_report(site, roles=["sr", "heatmap"])
    pacs.start()
    if is_first_sent:
        run_delivery_job(site, "pacs")
    heatmap = load_rows(site, ReportFile)[1]
    columns = ("role", "file", "sop_class_uid", "sop_instance_uid", "series_instance_uid")
    reused = ReportFile(**{column: getattr(heatmap, column) for column in columns})
    queue_report(site, study_id=study_id, roles=["sr"], reused_files=[reused])

    run_delivery_job(site, "pacs")

    assert pacs.stored_classes == expected_classes
