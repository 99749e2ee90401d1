"""Which messages are queued for whom: channel filters, silent mode and release."""

import pytest
from sqlalchemy import update

from maculink.db.models.studies import (
    Alert,
    AlertCause,
    AuditEntry,
    Delivery,
    DeliveryState,
    Report,
    Study,
)
from maculink.domain.decisions import DecisionRejectedError
from maculink.domain.results import Eye, Urgency
from maculink.domain.summary import StudySummary
from maculink.jobs.deliver import run_delivery_job
from maculink.jobs.report import run_report_job
from maculink.site import Site
from maculink.studies.release import release_study
from maculink.studies.withdrawal import withdraw_study
from tests.delivery.factories import (
    add_study,
    get_study_state,
    list_deliveries,
    list_delivery_states,
    queue_alert,
    queue_report,
)
from tests.support.factories import (
    create_graded_study,
    load_rows,
    make_line_scan,
    make_study_identity,
    receive_instance,
)

SUMMARY = StudySummary(Urgency.URGENT, "As given.")
VERIFIED_SUMMARY = StudySummary(Urgency.URGENT, "As given.", verifier="ada")


def make_channel(name, **settings):
    return {"name": name, "host": "127.0.0.1", "port": 2575} | settings


def list_messages(site):
    """Return (channel name, cause) for each queued alert."""
    causes = {alert.id: alert.cause for alert in load_rows(site, Alert)}
    return [
        (row.destination, causes[row.alert_id]) for row in list_deliveries(site) if row.alert_id
    ]


def create_study(site, **columns):
    with site.write() as session:
        study = add_study(session)
        for name, value in columns.items():
            setattr(study, name, value)
        return study.id


def test_channels_are_filtered_by_cause(make_site):
    site = make_site(
        alerts=[
            make_channel("default"),
            make_channel("late", causes=["overdue"]),
            make_channel("record", causes=["decision"]),
            make_channel("all results", causes=["result"]),
        ]
    )
    study_id = queue_alert(site, summary=SUMMARY)
    queue_report(site, study_id=study_id)
    queue_alert(site, AlertCause.OVERDUE, SUMMARY, study_id=study_id)
    queue_report(site, study_id=study_id, summary=VERIFIED_SUMMARY)
    queue_report(site, study_id=study_id, retraction=True)

    assert list_messages(site) == [
        ("default", "urgent"),
        ("all results", "result"),
        ("default", "overdue"),
        ("late", "overdue"),
        ("record", "decision"),
        ("all results", "decision"),
    ]


def test_channels_are_filtered_by_sender(make_site):
    site = make_site(
        alerts=[
            make_channel("ours", senders=["DEVICE", "CAMERA"]),
            make_channel("theirs", senders=["OTHER"]),
        ]
    )
    study_id = receive_instance(site, make_study_identity()).study_id
    for cause in (AlertCause.URGENT, AlertCause.WITHDRAWN):
        queue_alert(site, cause, SUMMARY, study_id=study_id)

    assert list_messages(site) == [("ours", "urgent"), ("ours", "withdrawn")]


@pytest.mark.parametrize("cause", [AlertCause.CORRECTED, AlertCause.WITHDRAWN])
def test_follow_up_reaches_every_channel_that_had_a_message(make_site, cause):
    site = make_site(
        alerts=[make_channel("pager", causes=["urgent"]), make_channel("late", causes=["overdue"])]
    )
    queue_alert(site, cause, SUMMARY, study_id=queue_alert(site, summary=SUMMARY))

    assert list_messages(site) == [("pager", "urgent"), ("pager", cause)]


def test_correction_cancels_a_failed_alert(make_site):
    site = make_site(alerts=[make_channel("pager")])
    study_id = queue_alert(site, summary=SUMMARY)
    with site.write() as session:
        session.execute(update(Delivery).values(state=DeliveryState.FAILED))

    queue_alert(site, AlertCause.CORRECTED, SUMMARY, study_id=study_id)

    assert list_delivery_states(site) == ["cancelled", "pending"]


@pytest.mark.parametrize("flag", ["is_silent", "backfilled"])
def test_withheld_study_sends_nothing_until_released(make_site, any_database, pacs, flag):
    site = make_site(
        destinations=[pacs.to_settings()],
        alerts=[make_channel("ehr", causes=[cause.value for cause in AlertCause])],
        **any_database,
    )
    study_id = create_study(site, urgency=Urgency.URGENT, summary=SUMMARY, **{flag: True})
    for cause in AlertCause:
        queue_alert(site, cause, SUMMARY, study_id=study_id)
    queue_report(site, study_id=study_id)
    queue_report(site, study_id=study_id, roles=["sr"])
    assert (list_deliveries(site), load_rows(site, Alert)) == ([], [])
    assert get_study_state(site, study_id) == "done"

    release_study(site, study_id, "admin")
    pacs.start()
    run_delivery_job(site, "pacs")

    assert len(pacs.stored_datasets) == 1
    assert list_messages(site) == [("ehr", "urgent"), ("ehr", "result")]
    assert [(entry.actor, entry.action) for entry in load_rows(site, AuditEntry)] == [
        ("admin", "release")
    ]
    with pytest.raises(DecisionRejectedError, match="not withheld"):
        release_study(site, study_id, "admin")


def test_backfilled_study_that_was_already_sent_gets_its_corrections(site):
    study_id = queue_report(site)
    with site.write() as session:
        session.get_one(Study, study_id).backfilled = True

    queue_report(site, study_id=study_id, retraction=True)

    assert list_delivery_states(site) == ["cancelled", "pending"]


def test_silent_site_sends_only_released_studies(site, pacs):
    queue_report(site, "1.1")
    silent_site = Site(site.config.model_copy(update={"mode": "silent"}))
    study_id = queue_report(silent_site, "1.2", study_id=create_study(site, is_silent=True))
    pacs.start()
    run_delivery_job(silent_site, "pacs")
    assert pacs.connection_count == 0

    release_study(silent_site, study_id, "admin")
    run_delivery_job(silent_site, "pacs")
    silent_site.close()
    assert pacs.stored_study_uids == ["1.2"]

    run_delivery_job(site, "pacs")
    assert pacs.stored_study_uids == ["1.2", "1.1"]


def test_study_graded_in_silent_mode_stays_unsent_after_going_live(make_site, pacs):
    site = make_site(mode="silent", destinations=[pacs.to_settings()], alerts=[make_channel("ehr")])
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    run_report_job(site, study_id)
    assert get_study_state(site, study_id) == "done"

    live_site = Site(site.config.model_copy(update={"mode": "live"}))
    create_graded_study(live_site, identity, make_line_scan(Eye.LEFT, fluid=True))
    run_report_job(live_site, study_id)
    withdraw_study(live_site, study_id, "admin", "wrong patient")
    run_report_job(live_site, study_id)
    live_site.close()

    assert (list_deliveries(site), get_study_state(site, study_id)) == ([], "done")
    assert len(load_rows(site, Report)) == 3
