"""When a study's report job runs. One job is queued at a time, however many instances arrive."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.studies import Instance, Report, Study, StudyState
from maculink.db.study_state import has_ungraded_instances
from maculink.db.types import get_utc_now
from maculink.domain.report_rules import (
    MAX_CLOCK_SKEW_SECONDS,
    MAX_URGENT_WAIT_SECONDS,
    MAX_WAIT_SECONDS,
    compute_remaining_seconds,
    has_unreported_urgent_eye,
)
from maculink.domain.results import Urgency
from maculink.job_types import Job, JobPriority, JobType
from maculink.site import Site
from maculink.studies.review import load_review

_TIMER_SLACK_SECONDS = 0.01


@dataclass(frozen=True)
class ReportTiming:
    delay_seconds: float | None
    """Until the report is due. None: it waits for grading, which will schedule it."""
    is_interim: bool
    """Whether instances are still arriving or being graded."""


def get_remaining_quiet_seconds(config: Config, study: Study) -> float:
    """Return the time until the study has had no arrival for `quiet_seconds`."""
    return compute_remaining_seconds(study.last_arrival_at, config.quiet_seconds, get_utc_now())


def compute_report_timing(config: Config, session: Session, study: Study) -> ReportTiming:
    """A study is reported once it is graded and quiet, or after a maximum wait."""
    if study.withdrawn_at:
        return ReportTiming(0, is_interim=False)
    quiet_seconds = get_remaining_quiet_seconds(config, study)
    is_grading = has_ungraded_instances(session, study.id)
    delays = [] if is_grading else [quiet_seconds]
    is_interim = is_grading or quiet_seconds > 0
    if is_interim and study.unreported_since and not study.backfilled:
        since, now = study.unreported_since, get_utc_now()
        if _has_unreported_urgent_eye(session, study):
            delays.append(compute_remaining_seconds(since, MAX_URGENT_WAIT_SECONDS, now))
        elif not is_grading:
            max_wait_seconds = MAX_WAIT_SECONDS + config.quiet_seconds
            delays.append(compute_remaining_seconds(since, max_wait_seconds, now))
    return ReportTiming(min(delays, default=None), is_interim)


def schedule_report(site: Site, session: Session, study: Study, *, nightly: bool = False) -> None:
    """Queue the study's report job, unless one is queued that runs soon enough.

    A job that runs too early schedules the next.
    """
    delay_seconds = compute_report_timing(site.config, session, study).delay_seconds
    if delay_seconds is None:
        return
    delay_seconds += _TIMER_SLACK_SECONDS if delay_seconds else 0
    now = get_utc_now()
    due_at = now + timedelta(seconds=delay_seconds)
    if study.report_scheduled_at and now < study.report_scheduled_at <= due_at:
        return
    study.report_scheduled_at = due_at
    priority = JobPriority.NIGHTLY_REPORT if nightly or study.backfilled else JobPriority.REPORT
    site.enqueue(session, Job(JobType.REPORT, str(study.id), priority, delay_seconds))


def is_report_due(config: Config) -> ColumnElement[bool]:
    """Return the SQL condition for studies that must have a report job on the queue now."""
    now = get_utc_now()
    is_grading = exists().where(Instance.study_id == Study.id, Instance.grade_id.is_(None))
    is_quiet = ~Study.last_arrival_at.between(
        now - timedelta(seconds=config.quiet_seconds),
        now + timedelta(seconds=MAX_CLOCK_SKEW_SECONDS),
    )
    is_due = (
        Study.withdrawn_at.is_not(None)
        | (is_quiet & ~is_grading)
        | (Study.report_scheduled_at <= now)
    )
    return (Study.state == StudyState.GRADING) & (Study.reported_revision < Study.revision) & is_due


def _has_unreported_urgent_eye(session: Session, study: Study) -> bool:
    if study.urgency is not Urgency.URGENT:
        return False
    reports = select(Report.summary).where(Report.study_id == study.id)
    reported = session.scalar(reports.order_by(Report.version.desc()).limit(1))
    return has_unreported_urgent_eye(load_review(session, study).effective, reported)
