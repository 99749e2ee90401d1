from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import update

from maculink.config.settings import Config
from maculink.db.models.studies import Alert, Study
from maculink.db.types import get_utc_now
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import GradeStatus
from maculink.domain.worklist import WorklistRank
from maculink.jobs.overdue_alerts import send_overdue_alerts
from maculink.studies.overdue import compute_overdue_cutoff
from maculink_models.types import Kind
from tests.support.factories import (
    create_graded_study,
    decide_study,
    list_alert_causes,
    load_rows,
    make_instance_result,
    make_line_scan,
    make_study_identity,
)


def test_unreviewed_urgent_study_alerts_again_when_overdue(any_site):
    create_graded_study(any_site, make_study_identity(), make_line_scan(fluid=True))
    create_graded_study(
        any_site, make_study_identity(PatientIdentity("P2")), make_line_scan(amd=True)
    )
    decide_study(
        any_site,
        create_graded_study(
            any_site, make_study_identity(PatientIdentity("P3")), make_line_scan(fluid=True)
        ),
    )
    send_overdue_alerts(any_site)
    assert list_alert_causes(any_site) == ["urgent", "urgent"]
    send_overdue_alerts(any_site, get_utc_now() + timedelta(days=4))
    assert list_alert_causes(any_site) == ["urgent", "urgent", "overdue"]


@pytest.mark.parametrize(("day", "since"), [(6, 5), (4, 1), (3, 1)])
def test_overdue_cutoff_skips_weekends(day, since):
    timestamp = datetime(2027, 1, day, 10, tzinfo=UTC)
    expected = datetime(2027, 1, since, 0 if day == 3 else 10, tzinfo=UTC)
    assert compute_overdue_cutoff(Config(timezone="UTC"), timestamp) == expected


def test_only_suspected_disease_review_alerts_when_overdue_and_only_once(site):
    unusable = make_instance_result(Kind.OCT, status=GradeStatus.UNGRADABLE, reason="blurred")
    create_graded_study(site, make_study_identity(PatientIdentity("P2")), unusable)
    study_id = create_graded_study(site, make_study_identity(), make_line_scan(amd=True, wet=True))
    assert [study.worklist_rank for study in load_rows(site, Study)] == [
        WorklistRank.TECHNICAL,
        WorklistRank.SUSPECTED_DISEASE,
    ]
    for day_count in (0, 4, 8):
        send_overdue_alerts(site, get_utc_now() + timedelta(days=day_count))
    assert [(a.study_id, a.cause) for a in load_rows(site, Alert)] == [(study_id, "overdue")]


def test_times_stored_under_fast_clock_do_not_suppress_overdue_alert(site):
    create_graded_study(site, make_study_identity(), make_line_scan(fluid=True))
    next_year = get_utc_now() + timedelta(days=365)
    with site.write() as session:
        session.execute(update(Study).values(waiting_since=next_year))
        session.execute(update(Alert).values(created_at=next_year))
    for _ in range(2):
        send_overdue_alerts(site)
    assert list_alert_causes(site) == ["urgent", "overdue"]
