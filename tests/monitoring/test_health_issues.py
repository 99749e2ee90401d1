from datetime import timedelta

from maculink.db.models.studies import Delivery, Instance
from maculink.db.types import get_utc_now
from maculink.monitoring import health
from tests.support import factories
from tests.web.helpers import (
    insert_rows,
    register_processes,
    update_rows,
)


def test_banners_report_health_issues(make_site, monkeypatch):
    site = make_site(storage={"reserve_mb": 100})

    def get_banner_text():
        with site.read() as session:
            return " ".join(issue.text for issue in health.list_health_issues(site, session))

    assert "No grading worker" in get_banner_text()
    register_processes(site)
    study_id = factories.receive_instance(site, factories.make_study_identity()).study_id
    insert_rows(site, Delivery(study_id=study_id, destination="pacs"))
    assert get_banner_text() == ""
    update_rows(site, Delivery, created_at=get_utc_now() - timedelta(minutes=6))
    update_rows(site, Instance, received_at=get_utc_now() - timedelta(minutes=6))
    monkeypatch.setattr(type(site.data_directory), "get_free_bytes", lambda _: 150 * 2**20)
    for issue in ("pacs has stalled", "Grading is behind", "refused after 50 MB more"):
        assert issue in get_banner_text()
