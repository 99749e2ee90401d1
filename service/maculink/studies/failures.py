"""Jobs that crash or hang their worker. The last allowed failure becomes a visible result."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.operations import RegradeItem
from maculink.db.models.studies import Study
from maculink.db.study_state import lock_study, update_study_state
from maculink.domain.results import GradeStatus, InstanceMetadata, InstanceResult
from maculink.job_types import Job, JobType
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.alerts import send_settled_alerts
from maculink.studies.progress import lock_instance, record_first_grade

MAX_JOB_FAILURES = 3


def record_job_failure(site: Site, job: Job, cause: str) -> None:
    """Count a failure of `job`. `cause` is displayed, so it must hold no patient data."""
    with site.write() as session:
        if job.task is JobType.GRADE:
            _record_grading_failure(site, session, int(job.subject), cause)
        elif job.task is JobType.REPORT:
            _record_report_failure(site, session, int(job.subject), cause)
        elif job.task is JobType.REGRADE:
            item = session.get(RegradeItem, int(job.subject))
            if item and not item.outcome:  # the old grades remain, and the next run retries
                item.outcome, item.detail = "failed", cause


def retry_failed_reports(site: Site, study_id: int | None) -> int:
    """Queue the failed report of one study, or all if `study_id` is None. Returns their count."""
    failed = select(Study.id).where(Study.failure.is_not(None))
    with site.read() as session:
        study_ids = session.scalars(failed.filter_by(id=study_id) if study_id else failed).all()
    for failed_id in study_ids:
        with site.write() as session:
            workflow.request_report(site, session, lock_study(session, failed_id))
    return len(study_ids)


def _record_grading_failure(site: Site, session: Session, instance_id: int, cause: str) -> None:
    _, instance = lock_instance(session, instance_id)
    instance.failure_count += 1
    if instance.failure_count >= MAX_JOB_FAILURES:
        metadata = InstanceMetadata(instance.sop_class_uid, instance.sop_instance_uid)
        reason = f"set aside after {MAX_JOB_FAILURES} tries: {cause}"
        failure = InstanceResult(str(instance.id), metadata, GradeStatus.FAILED, reason)
        session.flush()
        record_first_grade(site, session, instance_id, failure, {})


def _record_report_failure(site: Site, session: Session, study_id: int, cause: str) -> None:
    study = lock_study(session, study_id)
    study.failure_count += 1
    if study.failure_count >= MAX_JOB_FAILURES and study.reported_revision < study.revision:
        study.failure = f"No report could be made in {MAX_JOB_FAILURES} tries: {cause}"
        study.reported_revision = study.revision
        if not study.withdrawn_at:
            workflow.update_study_triage(site, session, study)
            send_settled_alerts(site, session, study)
        update_study_state(session, study)
