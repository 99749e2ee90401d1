"""The database side of the report job: what a report is built from, and storing the result."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.studies import DeliveryState, Report, ReportFile, Study, StudyState
from maculink.db.study_state import lock_study, update_study_state
from maculink.db.types import get_utc_now
from maculink.domain.history import EyeHistory
from maculink.domain.report_rules import is_report_outdated
from maculink.domain.results import Eye, StudyResult
from maculink.domain.review import ARRIVING_REASON
from maculink.domain.stored_result import restore_result
from maculink.domain.summary import StudySummary
from maculink.outbox.enqueue import enqueue_report
from maculink.reports.types import EncodedReportFile, ReportVersion, SopReference
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.alerts import send_settled_alerts
from maculink.studies.history import load_eye_histories
from maculink.studies.results import load_acquisitions
from maculink.studies.review import review_summary
from maculink.studies.scheduling import compute_report_timing, schedule_report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportContent:
    result: StudyResult
    """With clinicians' decisions applied."""
    version: ReportVersion
    histories: Mapping[Eye, EyeHistory]
    earlier_files: Sequence[ReportFile]
    """The files of the study's earlier reports, oldest first."""

    @property
    def reusable_files(self) -> dict[str, ReportFile]:
        """The earlier images that are still stored, by content key."""
        return {
            file.content_key: file for file in self.earlier_files if file.content_key and file.file
        }


@dataclass(frozen=True)
class ReportInput:
    """A study as the report job read it."""

    study: Study
    summary: StudySummary
    instance_count: int
    is_interim: bool
    content: ReportContent | None
    """None if the current report still holds."""


def prepare_report(site: Site, study_id: int) -> ReportInput | None:
    """Return what the report job works from, or None if no report is due now.

    This performs a deferred triage, and schedules the next job if this one ran too early.
    """
    with site.read() as session:
        study = session.get_one(Study, study_id)
        if study.reported_revision >= study.revision or _awaits_retraction(session, study):
            return None
        timing = compute_report_timing(site.config, session, study)
        if timing.delay_seconds == 0 and (study.withdrawn_at or not _needs_triage(study)):
            return _load_report_input(site, session, study, timing.is_interim)
    with site.write() as session:
        study = lock_study(session, study_id)
        timing = compute_report_timing(site.config, session, study)
        if timing.delay_seconds != 0:
            study.report_scheduled_at = None
            schedule_report(site, session, study)
            return None
        if _needs_triage(study) and not study.withdrawn_at:
            workflow.update_study_triage(site, session, study)
        return _load_report_input(site, session, study, timing.is_interim)


def publish_report(
    site: Site, source: ReportInput, files: Sequence[EncodedReportFile], seconds: float
) -> None:
    """Make `files` the current report and queue it, unless the study has changed meanwhile.

    With no `files`, this records that the current report still holds.
    """
    new_files = [file for file in files if not file.is_reused]
    names = site.data_directory.write_files("reports", (file.content for file in new_files))
    new_names, reusable = iter(names), source.content.reusable_files if source.content else {}
    rows = [
        ReportFile(
            role=file.role,
            file=reusable[file.content_key or ""].file if file.is_reused else next(new_names),
            content_key=file.content_key,
            **vars(file.reference),
        )
        for file in files
    ]
    with site.begin_file_transaction(names) as session:
        study = lock_study(session, source.study.id)
        is_published = _can_publish(study, source)
        if is_published:
            if rows:
                _add_report(site, session, study, source, rows, seconds)
            _mark_reported(site, session, study, source)
    if not is_published:
        for name in names:
            site.data_directory.delete_file(name)
    elif source.content:
        fields = {
            "study": study.id,
            "version": source.content.version.version,
            "urgency": source.summary.urgency,
            "seconds": round(seconds, 3),
        }
        log.info("Made a report", extra=fields)


def get_reference(file: ReportFile) -> SopReference:
    """Return the UIDs of a stored report file."""
    return SopReference(file.sop_class_uid, file.sop_instance_uid, file.series_instance_uid)


def _needs_triage(study: Study) -> bool:
    return study.is_triage_pending or study.summary is None


def _load_report_input(site: Site, session: Session, study: Study, is_interim: bool) -> ReportInput:
    summary = study.summary or StudySummary(study.urgency, study.reason)
    summary = summary.add_reason(ARRIVING_REASON) if is_interim else summary
    summary = review_summary(session, study, summary, for_report=True).effective
    instance_count, content = len(study.instances), None
    if _is_report_required(study, summary, instance_count):
        content = ReportContent(
            restore_result(summary, load_acquisitions(session, study)),
            _get_next_version(site, session, study),
            load_eye_histories(session, study, site.config.zone),
            [file for report in study.reports for file in report.files],
        )
    return ReportInput(study, summary, instance_count, is_interim, content)


def _is_report_required(study: Study, summary: StudySummary, instance_count: int) -> bool:
    if study.withdrawn_at:
        return bool(study.reports) and not study.reports[-1].retraction
    if not study.reports:
        return True
    current = study.reports[-1]
    return current.instance_count != instance_count or is_report_outdated(current.summary, summary)


def _get_next_version(site: Site, session: Session, study: Study) -> ReportVersion:
    """Corrected scans under a withdrawn study's UID continue from its retraction in the PACS."""
    earlier = study.reports or [
        report for other in _list_withdrawn_predecessors(session, study) for report in other.reports
    ]
    created_at = get_utc_now().astimezone(site.config.zone)
    if not earlier:
        return ReportVersion(1, created_at, None)
    newest_first = sorted(earlier, key=lambda report: -report.version)
    # A report that a PACS never received has replaced nothing there.
    replaced = []
    for report in newest_first:
        replaced += [get_reference(file) for file in report.files if file.role == "sr"]
        if all(delivery.state is DeliveryState.SENT for delivery in report.deliveries):
            break
    return ReportVersion(newest_first[0].version + 1, created_at, replaced[0], tuple(replaced[1:]))


def _awaits_retraction(session: Session, study: Study) -> bool:
    """A retraction that followed the corrected report would appear to withdraw that too."""
    return not study.withdrawn_at and any(
        other.state is StudyState.GRADING for other in _list_withdrawn_predecessors(session, study)
    )


def _list_withdrawn_predecessors(session: Session, study: Study) -> list[Study]:
    same_uid = select(Study).where(
        Study.study_instance_uid == study.study_instance_uid, Study.withdrawn_at.is_not(None)
    )
    return [
        other for other in session.scalars(same_uid) if other.identity.key == study.identity.key
    ]


def _can_publish(study: Study, source: ReportInput) -> bool:
    """An interim report is published despite later arrivals, or it might never be."""
    read = source.study
    if study.reported_revision != read.reported_revision or study.withdrawn_at != read.withdrawn_at:
        return False
    if source.is_interim:
        return study.unreported_since == read.unreported_since
    return study.revision == read.revision


def _add_report(
    site: Site,
    session: Session,
    study: Study,
    source: ReportInput,
    files: list[ReportFile],
    seconds: float,
) -> None:
    assert source.content is not None
    previous = study.reports[-1] if study.reports else None
    report = Report(
        study_id=study.id,
        version=source.content.version.version,
        created_at=source.content.version.created_at,
        retraction=study.withdrawn_at is not None,
        summary=source.summary,
        instance_count=source.instance_count,
        seconds=seconds,
        files=files,
    )
    session.add(report)
    session.flush()
    # New images and decisions are delivered before the reports of a re-grade.
    is_news = (
        previous is None
        or previous.instance_count != report.instance_count
        or [eye.decision for eye in previous.summary.eyes]
        != [eye.decision for eye in report.summary.eyes]
    )
    enqueue_report(
        site, session, study, report, report.retraction or (is_news and not study.backfilled)
    )


def _mark_reported(site: Site, session: Session, study: Study, source: ReportInput) -> None:
    study.failure_count, study.report_scheduled_at = 0, None
    if source.is_interim:
        study.unreported_since = get_utc_now()
        schedule_report(site, session, study)
    else:
        study.reported_revision, study.unreported_since = study.revision, None
    if not study.withdrawn_at:
        send_settled_alerts(site, session, study)
    update_study_state(session, study)
