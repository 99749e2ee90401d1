"""A patient's earlier visits, for pages and reports."""

from collections.abc import Sequence
from datetime import date, timedelta
from zoneinfo import ZoneInfo

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.care import InjectionRecord
from maculink.db.models.studies import Study
from maculink.domain.history import EyeHistory, Injection, PreviousAcquisition, build_history_points
from maculink.domain.results import Eye
from maculink.domain.trend import EyeTrend
from maculink.studies.results import load_acquisitions
from maculink.studies.timeline import PatientTimeline


def list_earlier_studies(session: Session, study: Study, zone: ZoneInfo) -> Sequence[Study]:
    """Return the patient's studies of earlier days, newest first."""
    timeline = PatientTimeline(session, study, zone)
    visit_date = timeline.get_visit_date(study.visited_at)
    return timeline.load_studies(day for day in timeline.study_ids if day < visit_date)


def load_eye_histories(session: Session, study: Study, zone: ZoneInfo) -> dict[Eye, EyeHistory]:
    """Return the history of both eyes, up to and including the visit of `study`."""
    timeline = PatientTimeline(session, study, zone)
    visit_date = timeline.get_visit_date(study.visited_at)
    next_visit_date = min((day for day in timeline.study_ids if day > visit_date), default=date.max)
    injections = session.scalars(
        select(InjectionRecord)
        .where(InjectionRecord.study_id.in_(timeline.all_study_ids))
        # The page on which an injection was recorded shows it, whatever its date.
        .where(
            (InjectionRecord.injected_on < next_visit_date) | (InjectionRecord.study_id == study.id)
        )
        .order_by(InjectionRecord.injected_on, InjectionRecord.id)
    ).all()
    trends = {eye.eye: eye.trend for eye in study.summary.eyes} if study.summary else {}
    return {
        eye: EyeHistory(
            eye,
            build_history_points(timeline.list_scans(eye, visit_date + timedelta(days=1))),
            tuple(
                Injection(record.id, record.injected_on, record.drug, record.username)
                for record in injections
                if record.eye is eye
            ),
            eye in timeline.get_treated_eyes(date.max),
            _load_previous_acquisition(session, eye, trends.get(eye)),
        )
        for eye in Eye
    }


def _load_previous_acquisition(
    session: Session, eye: Eye, trend: EyeTrend | None
) -> PreviousAcquisition | None:
    if trend is None:
        return None
    previous_study = session.get_one(Study, trend.previous_study_id)
    scans = [
        scan
        for scan in load_acquisitions(session, previous_study)
        if scan.eye is eye and "fluid" in scan.findings
    ]
    # A summary of release 0.1 has no fingerprint; take the scan that is most likely the primary.
    scan = max(
        scans,
        key=lambda scan: (
            scan.fingerprint == trend.previous_fingerprint,
            scan.has_finding("fluid"),
            len(scan.bscans),
        ),
        default=None,
    )
    return PreviousAcquisition(previous_study.id, trend.previous_visit_date, scan) if scan else None
