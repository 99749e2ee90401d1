from datetime import timedelta

from maculink.db.models.studies import Delivery, DeliveryState, ReportFile, Study, StudyState
from maculink.db.types import get_utc_now
from maculink.jobs import retention
from tests.support import factories
from tests.support.job_runner import run_queued_jobs
from tests.web.helpers import update_rows


def test_retention_keeps_report_objects_that_no_destination_receives(make_site):
    pacs = {"name": "pacs", "host": "127.0.0.1", "port": 1, "ae_title": "PACS"}
    site = make_site(storage={"retention_days": 1}, destinations=[pacs | {"objects": ["pdf"]}])
    factories.create_graded_study(site, factories.make_study_identity(), factories.make_line_scan())
    run_queued_jobs(site)
    update_rows(site, Delivery, state=DeliveryState.SENT)
    update_rows(site, Study, state=StudyState.DONE, is_open=False, backfilled=True)

    retention.delete_expired_images(site, get_utc_now() + timedelta(days=2))

    files = factories.load_rows(site, ReportFile)
    assert [file.role for file in files if not file.file] == ["pdf"]
    assert {"sr", "summary"} <= {file.role for file in files if file.file}
