from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest

from maculink import audit
from maculink.audit import AuditFilter
from maculink.db.models.studies import AuditEntry, Study
from tests.support import factories
from tests.web.helpers import insert_rows

ZONE = ZoneInfo("Asia/Tokyo")


def test_search_combines_actor_patient_and_local_dates(any_site):
    first, second = (
        factories.receive_instance(any_site, factories.make_study_identity()).study_id
        for _ in range(2)
    )
    entries = [
        ("zoë.lee", first, datetime(2026, 1, 11, 14, 59, tzinfo=UTC)),
        ("zoë.lee (token ehr)", second, datetime(2026, 1, 11, 15, tzinfo=UTC)),
        ("Root (command line)", None, datetime(2026, 1, 12, 14, 59, 59, tzinfo=UTC)),
        ("a_b", first, datetime(2026, 1, 12, 15, tzinfo=UTC)),
    ]
    insert_rows(
        any_site, *(AuditEntry(actor=a, action="view", study_id=s, at=t) for a, s, t in entries)
    )

    def search_ids(before_id=0, **criteria):
        with any_site.read() as session:
            rows = audit.search_audit_entries(session, AuditFilter(**criteria), ZONE, 3, before_id)
            return [row.id for row in rows]

    assert (search_ids(), search_ids(before_id=2)) == ([4, 3, 2], [1])
    assert (search_ids(actor=" OË.L"), search_ids(actor="root")) == ([2, 1], [3])
    assert (search_ids(actor="_"), search_ids(actor="%")) == ([4], [])
    assert search_ids(since=date(2026, 1, 12), until=date(2026, 1, 12)) == [3, 2]
    assert search_ids(since=date.min, until=date.max) == [4, 3, 2]
    assert search_ids(study_condition=Study.id == first) == [4, 1]
    assert search_ids(study_id=first, actor="lee") == [1]


@pytest.mark.parametrize(("actor", "expected_actor"), [("dr.lee", "dr.lee"), (None, "(unknown)")])
def test_repeated_refusal_is_recorded_once(site, actor, expected_actor):
    for _ in range(2):
        audit.record_refused_access(site, actor, "GET /audit")

    (entry,) = factories.load_rows(site, AuditEntry)
    assert (entry.actor, entry.action) == (expected_actor, "refused access")
