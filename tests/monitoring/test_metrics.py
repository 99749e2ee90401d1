from dataclasses import replace
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from maculink.db.models.studies import Delivery, Grade, Instance
from maculink.db.types import get_utc_now
from maculink.domain.results import GradeStatus
from maculink.monitoring import metrics
from maculink_models.types import Kind
from tests.support import factories
from tests.support.factories import DEFAULT_PATIENT
from tests.web.helpers import (
    create_scanned_study,
    insert_rows,
    make_patient,
    update_rows,
)


def scrape_metrics(site):
    families = text_string_to_metric_families(metrics.render_metrics(site).decode())
    return {
        (sample.name.removeprefix("maculink_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def set_device_model(result, model):
    return replace(result, source=replace(result.source, model=model))


def test_metrics_reflect_tables_without_patient_data(any_site):
    site = any_site
    create_scanned_study(site, DEFAULT_PATIENT, fluid=True)
    create_scanned_study(site, make_patient(2))
    dark = factories.make_instance_result(Kind.FUNDUS, status=GradeStatus.UNGRADABLE, reason="dark")
    factories.create_graded_study(
        site, factories.make_study_identity(make_patient(3)), set_device_model(dark, 'Cam"era')
    )
    waiting = factories.receive_instance(site, factories.make_study_identity(make_patient(4)))
    update_rows(site, Instance, waiting.id, received_at=get_utc_now() - timedelta(hours=1))
    update_rows(site, Grade, 1, seconds=2.5)
    insert_rows(site, Delivery(study_id=1, destination="pacs"))
    samples = scrape_metrics(site)
    assert samples["queue_depth", "grade"] == samples["pending_deliveries", "pacs"] == 1
    assert samples["queue_age_seconds", "grade"] == pytest.approx(3600, abs=300)
    assert samples["stage_seconds", "1.0", "grade_oct"] == 2.5
    assert samples["urgent_ratio", "Maker Model"] == 0.5
    assert samples["ungradable_ratio", 'Maker Cam"era'] == 1
    assert samples["open_studies", "review"] == 2
    assert not any(text in repr(samples) for text in ("Anna", "P1", "CLINIC"))


def test_device_label_count_is_bounded(site, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_DEVICE_LABELS", 2)
    for number in range(5):
        scan = set_device_model(factories.make_line_scan(), f"{number}" * 100)
        factories.create_graded_study(
            site, factories.make_study_identity(make_patient(number)), scan
        )
    devices = {
        key[1]: count for key, count in scrape_metrics(site).items() if key[0] == "recent_studies"
    }
    assert (len(devices), devices["other"], max(map(len, devices))) == (3, 3, 64)
