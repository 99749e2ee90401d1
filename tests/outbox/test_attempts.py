"""The order of deliveries, and retries after a destination's errors."""

from datetime import timedelta

import pytest
from sqlalchemy import insert

from maculink.config.settings import Config
from maculink.db.models.studies import Delivery
from maculink.db.types import get_utc_now
from maculink.delivery.store_scu import StoreScuClient
from maculink.domain.results import Urgency
from maculink.jobs import deliver as job
from maculink.jobs.deliver import run_delivery_job
from maculink.outbox import attempts
from maculink.site import Site
from tests.delivery.factories import (
    advance_retry_times,
    cancel_deliveries,
    get_single_delivery,
    get_study_state,
    list_deliveries,
    list_delivery_states,
    queue_alert,
    queue_report,
)
from tests.delivery.mock_servers import ABORT, MULTI_FRAME, SC, SR


def count_jobs(site):
    return len(site.queue.list_unfinished_jobs())


def test_reports_are_sent_by_priority_on_one_association(any_site, pacs):
    queue_report(any_site, "1.1", live=False, urgency=Urgency.URGENT, on_worklist=False)
    queue_report(any_site, "1.2")
    queue_report(any_site, "1.3")
    urgent = queue_report(any_site, "1.4", urgency=Urgency.URGENT)
    queue_report(any_site, "1.5", live=False, urgency=Urgency.URGENT)
    assert get_study_state(any_site, urgent) == "delivering"
    pacs.start()

    run_delivery_job(any_site, "pacs")

    assert pacs.stored_study_uids == ["1.4", "1.5", "1.2", "1.3", "1.1"]
    assert pacs.connection_count == 1
    assert list_delivery_states(any_site) == ["sent"] * 5
    assert get_study_state(any_site, urgent) == "done"


def test_delivery_is_pending_until_last_object_is_stored(site, pacs):
    queue_report(site)
    states = []
    pacs.start().respond = lambda _: states.append(get_single_delivery(site).state) or 0

    run_delivery_job(site, "pacs")

    assert states == ["pending"] * 3
    assert get_single_delivery(site).sent_at


def test_job_with_nothing_due_does_nothing(site, pacs):
    queue_report(site)
    run_delivery_job(site, "pacs")
    with site.write() as session:
        session.get_one(Delivery, 1).next_attempt_at = get_utc_now() + timedelta(seconds=19)
    queued = count_jobs(site)
    pacs.start()

    for _ in range(5):
        run_delivery_job(site, "pacs")

    assert (pacs.connection_count, count_jobs(site), queued) == (0, 2, 2)


def test_timed_out_run_queues_one_successor(site, pacs, monkeypatch):
    monkeypatch.setattr(job, "RUN_SECONDS", 1e-9)
    queue_report(site, "1.1"), queue_report(site, "1.2")
    pacs.start()

    run_delivery_job(site, "pacs")
    assert (list_delivery_states(site), count_jobs(site)) == (["sent", "pending"], 3)
    run_delivery_job(site, "pacs")
    assert (list_delivery_states(site), count_jobs(site)) == (["sent", "sent"], 3)


def test_report_cancelled_while_connecting_is_not_sent(site, pacs):
    study = queue_report(site)
    pacs.start().on_connection = lambda: cancel_deliveries(site, study)

    run_delivery_job(site, "pacs")

    assert (pacs.received_bytes, list_delivery_states(site)) == ([], ["cancelled"])


def test_report_cancelled_during_run_is_not_sent(site, pacs):
    queue_report(site, "1.1")
    second = queue_report(site, "1.2")
    pacs.start().respond = lambda _: cancel_deliveries(site, second) or 0

    run_delivery_job(site, "pacs")

    assert (pacs.stored_study_uids, list_delivery_states(site)) == (["1.1"], ["sent", "cancelled"])


@pytest.mark.parametrize(
    ("status", "state"), [(0x0000, "sent"), (0xA700, "cancelled"), (0xC000, "cancelled")]
)
def test_report_cancelled_in_transit_records_its_outcome(site, pacs, status, state):
    study = queue_report(site)
    pacs.start().respond = lambda _: cancel_deliveries(site, study) or status

    run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == [state]


def test_one_failed_connection_defers_whole_backlog(any_site, pacs):
    queue_report(any_site)
    with any_site.write() as session:
        backlog = {"study_id": 1, "report_id": 1, "destination": "pacs", "priority": 2}
        session.execute(insert(Delivery), [backlog] * 4999)
        session.get_one(Delivery, 1).attempts = 100_000
    pacs.start(callers=["SOMEONE ELSE"])

    run_delivery_job(any_site, "pacs")
    queue_report(any_site, "1.2")
    run_delivery_job(any_site, "pacs")

    ((state, retry_time, error),) = {
        (r.state, r.next_attempt_at, r.last_error) for r in list_deliveries(any_site)
    }
    assert pacs.connection_count == 2
    assert state == "pending"
    assert get_utc_now() < retry_time <= get_utc_now() + timedelta(seconds=20)
    assert "rejected the association: Calling AE title not recognised" in error


def test_backoff_doubles_up_to_maximum():
    waits = [attempts.compute_backoff(count).total_seconds() for count in (1, 2, 3, 5, 6, 10**9)]
    assert waits == [1, 2, 4, 16, 20, 20]


def test_backlog_is_sent_after_outage(site, pacs):
    queue_report(site, "1.1"), queue_report(site, "1.2")
    run_delivery_job(site, "pacs")
    assert {row.last_error for row in list_deliveries(site)} == {
        f"Cannot connect to 127.0.0.1:{pacs.port}: Connection refused."
    }

    pacs.start()
    advance_retry_times(site)
    run_delivery_job(site, "pacs")

    assert pacs.stored_study_uids == ["1.1", "1.2"]
    assert {(row.state, row.last_error) for row in list_deliveries(site)} == {("sent", None)}


def test_full_pacs_defers_backlog_after_three_failures(site, pacs):
    for n in range(6):
        queue_report(site, f"1.{n}")
    pacs.start().respond = lambda _: 0xA700

    run_delivery_job(site, "pacs")

    assert len(pacs.received_bytes) == 3
    assert all("out of resources" in row.last_error for row in list_deliveries(site))
    assert list_delivery_states(site) == ["pending"] * 6


def test_aborting_reports_do_not_block_others(site, pacs):
    for n in range(4):
        queue_report(site, f"1.6.{n}", urgency=Urgency.URGENT)
    queue_report(site, "1.1", live=False)
    pacs.start().respond = lambda dataset: 0 if dataset.StudyInstanceUID == "1.1" else ABORT

    for _ in range(2):
        advance_retry_times(site)
        run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == ["pending"] * 4 + ["sent"]


def test_retry_sends_same_bytes(site, pacs):
    queue_report(site)
    pacs.start().respond = lambda _: 0xA700 if len(pacs.received_bytes) == 3 else 0

    run_delivery_job(site, "pacs")
    advance_retry_times(site)
    run_delivery_job(site, "pacs")

    assert pacs.received_bytes[:3] == pacs.received_bytes[3:]
    assert (get_single_delivery(site).state, get_single_delivery(site).attempts) == ("sent", 2)


def test_refusal_fails_study_until_retry(any_site, pacs):
    first, second = queue_report(any_site, "1.1"), queue_report(any_site, "1.2")
    pacs.start().respond = lambda dataset: 0xC000 if dataset.SOPClassUID == SR else 0
    run_delivery_job(any_site, "pacs")
    assert get_study_state(any_site, first) == "failed"

    pacs.respond = lambda _: 0
    queued = count_jobs(any_site)
    assert attempts.retry_failed_deliveries(any_site, second) == 1
    assert (get_study_state(any_site, second), count_jobs(any_site)) == ("delivering", queued + 1)
    run_delivery_job(any_site, "pacs")
    assert list_delivery_states(any_site) == ["failed", "sent"]

    assert attempts.retry_failed_deliveries(any_site) == 1
    run_delivery_job(any_site, "pacs")
    assert get_study_state(any_site, first) == "done"
    assert attempts.retry_failed_deliveries(any_site) == 0


def test_destinations_are_retried_independently(make_site, pacs):
    site = make_site(
        destinations=[
            pacs.to_settings(name="wrong", tls={}, timeout_seconds=0.2),
            pacs.to_settings(),
        ]
    )
    queue_report(site)
    pacs.start()

    run_delivery_job(site, "wrong"), run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == ["pending", "sent"]


def test_removed_destination_fails_its_deliveries(site):
    study = queue_report(site)
    changed = Site(Config(data_dir=site.config.data_dir))

    run_delivery_job(changed, "pacs")
    changed.close()

    assert "no longer has 'pacs'" in get_single_delivery(site).last_error
    assert get_study_state(site, study) == "failed"


def test_alert_is_not_sent_to_pacs_with_same_name(make_site, pacs):
    site = make_site(alerts=[{"name": "pacs", "host": "127.0.0.1", "port": pacs.port}])
    queue_alert(site)
    changed = Site(Config(data_dir=site.config.data_dir, destinations=[pacs.start().to_settings()]))

    run_delivery_job(changed, "pacs")
    changed.close()

    assert (get_single_delivery(site).state, pacs.received_bytes) == ("failed", [])


def test_missing_file_fails_only_its_report(site, pacs):
    queue_report(site, "1.1"), queue_report(site, "1.2")
    attempts.get_next_delivery(site, "pacs").files[0].unlink()
    pacs.start()

    run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == ["failed", "sent"]
    assert "is missing or damaged" in list_deliveries(site)[0].last_error


def test_unexpected_error_is_retried_without_its_text(site, pacs, monkeypatch):
    def fail(*_):
        raise ValueError("cannot encode Müller")

    monkeypatch.setattr(StoreScuClient, "send_report", fail)
    queue_report(site)
    pacs.start()

    run_delivery_job(site, "pacs")

    assert get_single_delivery(site).state == "pending"
    assert (
        get_single_delivery(site).last_error
        == "Sending stopped on an unexpected error: ValueError."
    )


def test_corrected_report_waits_for_the_retraction(any_site, pacs):
    queue_report(any_site, "1.1", roles=["summary"], retraction=True)
    queue_report(any_site, "1.2", roles=["heatmap"])
    run_delivery_job(any_site, "pacs")
    queue_report(any_site, "1.1", roles=["sr"], urgency=Urgency.URGENT)
    pacs.start()

    run_delivery_job(any_site, "pacs")  # the retraction is still in its backoff, unless time passed
    advance_retry_times(any_site)
    run_delivery_job(any_site, "pacs")

    assert pacs.stored_classes == [SC, SR, MULTI_FRAME]


def test_retraction_that_keeps_failing_holds_back_only_its_study(site, pacs):
    queue_report(site, "1.1", roles=["summary"], retraction=True)
    queue_report(site, "1.1", roles=["sr"], urgency=Urgency.URGENT)
    queue_report(site, "1.2", roles=["sr"])
    pacs.start().respond = lambda dataset: 0xA700 if dataset.SOPClassUID == SC else 0

    run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == ["pending", "pending", "sent"]


@pytest.mark.parametrize("commitment_uid", [None, "2.25.1"])
def test_delivery_is_due_after_the_clock_is_set_back(site, pacs, commitment_uid):
    queue_report(site)
    with site.write() as session:
        row = session.get_one(Delivery, 1)
        row.next_attempt_at = get_utc_now() + timedelta(hours=1)
        row.commitment_uid = commitment_uid
    with site.read() as session:
        assert attempts.list_due_destinations(session) == {"pacs"}
    pacs.start()

    run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == ["sent"]
