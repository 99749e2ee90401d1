"""Grading the single B-scans of a study in batches, with one job and one commit for many.

A B-scan gets no job of its own while another of its study waits: that one's job grades it, or
queues its successor. Both sides decide under the study's lock. The sweep covers a lost job.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import bindparam, exists, select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Instance, Study
from maculink.job_types import Job, JobPriority, JobType
from maculink.site import Site

_OPHTHALMIC_TOMOGRAPHY_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.5.4"
_MAX_BSCAN_BYTES = 2 << 20

_WAITING_BSCANS = (
    select(Instance.id)
    .where(
        Instance.study_id == bindparam("study_id"),
        Instance.grade_id.is_(None),
        Instance.sop_class_uid == _OPHTHALMIC_TOMOGRAPHY_CLASS,
        Instance.size_bytes <= _MAX_BSCAN_BYTES,
    )
    .order_by(Instance.id)
)
_FIRST_WAITING_BSCAN = _WAITING_BSCANS.limit(1)


def is_batchable(sop_class_uid: str, size_bytes: int) -> bool:
    """Return whether an instance is an OCT image of about one B-scan."""
    return sop_class_uid == _OPHTHALMIC_TOMOGRAPHY_CLASS and size_bytes <= _MAX_BSCAN_BYTES


def find_first_waiting_bscan(session: Session, study_id: int) -> int | None:
    """Return the id of the study's earliest batchable instance that has no grade."""
    return session.connection().scalar(_FIRST_WAITING_BSCAN, {"study_id": study_id})


def list_batch_instances(
    session: Session, study_id: int, excluded_ids: Collection[int], limit: int
) -> Sequence[Instance]:
    """Return up to `limit` ungraded batchable instances, or none if a job of the study has failed.

    After a failure each job grades one instance, so that the next crash identifies its cause.
    """
    has_failed = exists().where(Instance.study_id == study_id, Instance.failure_count > 0)
    waiting = _WAITING_BSCANS.with_only_columns(Instance).where(
        Instance.id.not_in(excluded_ids), ~has_failed.correlate(None)
    )
    return session.scalars(waiting.limit(limit), {"study_id": study_id}).all()


def enqueue_grade_job(site: Site, session: Session, study: Study, instance_id: int) -> None:
    """Queue the grading of an instance, behind live studies if its study is backfilled."""
    priority = JobPriority.NIGHTLY if study.backfilled else JobPriority.LIVE
    site.enqueue(session, Job(JobType.GRADE, str(instance_id), priority))
