from datetime import timedelta

import pytest
from sqlalchemy import update

from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.demo.scan_patterns import build_raster_lines
from maculink.studies import reports, visit
from maculink.studies.scheduling import is_report_due
from tests.studies.helpers import (
    list_report_summaries,
    make_slice,
    make_stub_report_file,
    run_report_jobs,
)
from tests.support.factories import (
    create_graded_study,
    load_study,
    make_line_scan,
    make_study_identity,
    receive_instance,
)


def shift_study_times(site, **offsets_seconds):
    values = {
        name: get_utc_now() + timedelta(seconds=offset) for name, offset in offsets_seconds.items()
    }
    with site.write() as session:
        session.execute(update(Study).values(**values))


@pytest.mark.parametrize(
    ("fluid", "wait_seconds", "urgency"), [(True, 31, "urgent"), (False, 400, "review")]
)
def test_study_that_never_becomes_quiet_gets_interim_report(
    make_site, fluid, wait_seconds, urgency
):
    site, identity = make_site(quiet_seconds=60), make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=fluid))
    shift_study_times(site, unreported_since=-wait_seconds / 2)
    run_report_jobs(site)
    assert list_report_summaries(site, study_id) == []
    shift_study_times(site, unreported_since=-wait_seconds)
    for _ in range(2):
        create_graded_study(site, identity, make_line_scan())
        run_report_jobs(site)
    (interim,) = list_report_summaries(site, study_id)
    assert (interim.urgency, interim.concerns[0].text) == (urgency, "Images are still arriving")
    shift_study_times(site, last_arrival_at=-61)
    run_report_jobs(site)
    _, final = list_report_summaries(site, study_id)
    assert (final.urgency, final.concerns) == ("urgent" if fluid else "none", ())
    assert load_study(site, study_id).state == "done"


def test_urgent_interim_report_is_published_despite_ungraded_arrivals(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    receive_instance(site, identity)
    shift_study_times(site, unreported_since=-31)
    source = reports.prepare_report(site, study_id)
    receive_instance(site, identity)
    for _ in range(2):
        reports.publish_report(site, source, [make_stub_report_file()], 0)
    assert [summary.urgency for summary in list_report_summaries(site, study_id)] == ["urgent"]


def test_report_is_due_after_clock_is_set_back(make_site):
    site = make_site(quiet_seconds=60)
    study_id = create_graded_study(site, make_study_identity(), make_line_scan())
    shift_study_times(site, last_arrival_at=3600, report_scheduled_at=3660)
    with site.read() as session:
        assert session.query(Study).filter(is_report_due(site.config)).count() == 1
    run_report_jobs(site)
    assert len(list_report_summaries(site, study_id)) == 1


def test_slow_sender_causes_constant_triage_and_report_job_counts(make_site, monkeypatch):
    site, triaged_counts, assemble = make_site(quiet_seconds=60), [], visit.assemble_acquisitions
    monkeypatch.setattr(
        visit,
        "assemble_acquisitions",
        lambda results: triaged_counts.append(len(results)) or assemble(results),
    )
    slices = [make_slice("1.2.3", line, False) for line in build_raster_lines(25)]
    study_id = create_graded_study(site, make_study_identity(), *slices)
    assert load_study(site, study_id).urgency == "review"
    assert [queued.job.task for queued in site.queue.list_unfinished_jobs()].count("report") == 1
    shift_study_times(site, last_arrival_at=-61)
    run_report_jobs(site)
    assert (triaged_counts, load_study(site, study_id).urgency) == ([1, 25], "none")
