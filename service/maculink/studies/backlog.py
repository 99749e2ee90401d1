"""Queries for the grading and reporting work that is still to be done."""

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.operations import RegradeItem
from maculink.db.models.studies import Instance, Study
from maculink.job_types import Job, JobPriority, JobType
from maculink.studies.scheduling import is_report_due

_SCAN_LIMIT = 500
"""The jobs examined at each priority. A lost job further back is found when it moves up."""


def select_ungraded_instances() -> Select[int]:
    """Select the ids of instances that await their first grade, joined to their studies."""
    query = select(Instance.id).join(Study, Study.id == Instance.study_id)
    return query.where(Instance.grade_id.is_(None), Study.withdrawn_at.is_(None))


def list_due_jobs(session: Session, config: Config) -> list[Job]:
    """Return the grading, report and re-grade jobs that should be on the queue now."""
    ungraded = select_ungraded_instances().order_by(Instance.id)
    unreported = select(Study.id).where(is_report_due(config))
    unfinished_items = select(RegradeItem.id).where(RegradeItem.outcome.is_(None))
    queries = (
        (JobType.REPORT, JobPriority.REPORT, unreported.where(~Study.backfilled)),
        (JobType.GRADE, JobPriority.LIVE, ungraded.where(~Study.backfilled)),
        (JobType.REPORT, JobPriority.NIGHTLY_REPORT, unreported.where(Study.backfilled)),
        (JobType.GRADE, JobPriority.NIGHTLY, ungraded.where(Study.backfilled)),
        (JobType.REGRADE, JobPriority.NIGHTLY, unfinished_items.order_by(RegradeItem.id)),
    )
    return [
        Job(job_type, str(subject), priority)
        for job_type, priority, query in queries
        for subject in session.scalars(query.limit(_SCAN_LIMIT))
    ]
