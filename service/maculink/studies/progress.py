"""Recording the first grade of an instance."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Delivery, DeliveryState, Instance, Study, StudyState
from maculink.db.study_state import has_ungraded_instances, lock_study
from maculink.db.types import get_utc_now
from maculink.domain.results import GradeStatus, InstanceResult
from maculink.domain.review import find_unreviewed_urgent_eyes
from maculink.site import Site
from maculink.studies import batches, workflow
from maculink.studies.grades import add_grade
from maculink.studies.review import review_summary
from maculink.studies.scheduling import get_remaining_quiet_seconds
from maculink.studies.withdrawal import discard_withdrawn_duplicates
from maculink_models.arrays import Heatmaps


@dataclass(frozen=True)
class FirstGrade:
    instance_id: int
    result: InstanceResult
    heatmaps: Heatmaps
    seconds: float = 0
    file: str | None = None
    """The file that was graded. The grade is dropped if a resend has replaced it since."""


def record_first_grade(
    site: Site, session: Session, instance_id: int, result: InstanceResult, heatmaps: Heatmaps
) -> None:
    """Record one grade, as `record_first_grades` does."""
    record_first_grades(site, session, [FirstGrade(instance_id, result, heatmaps)])


def record_first_grades(site: Site, session: Session, grades: Sequence[FirstGrade]) -> None:
    """Store grades of one study's instances, triage the study, and schedule its next jobs.

    An instance that has a grade or whose study is withdrawn is skipped, so a job may run twice.
    """
    study, first_instance = lock_instance(session, grades[0].instance_id)
    if study.withdrawn_at:
        return
    by_id = {grade.instance_id: grade for grade in grades}
    ungraded = select(Instance).where(Instance.id.in_(by_id), Instance.grade_id.is_(None))
    stored = [
        (instance, grade)
        for instance in session.scalars(ungraded.order_by(Instance.id)).all()
        if (grade := by_id[instance.id]).file in (None, instance.file)
    ]
    for instance, grade in stored:
        add_grade(session, instance, grade.result, grade.heatmaps, grade.seconds)
    results = {instance: grade.result for instance, grade in stored}
    has_discarded = discard_withdrawn_duplicates(site, session, study, results)
    if not stored or study.withdrawn_at:
        return
    if not has_discarded and _can_defer_triage(site, session, study, results.values()):
        study.is_triage_pending = True
    else:
        workflow.update_study_triage(site, session, study)
    workflow.request_report(site, session, study)
    if batches.is_batchable(first_instance.sop_class_uid, first_instance.size_bytes) and (
        next_id := batches.find_first_waiting_bscan(session, study.id)
    ):
        batches.enqueue_grade_job(site, session, study, next_id)


def lock_instance(session: Session, instance_id: int) -> tuple[Study, Instance]:
    """Lock the study of an instance, and return the current rows of both."""
    study_id = session.scalars(select(Instance.study_id).where(Instance.id == instance_id)).one()
    study = lock_study(session, study_id)
    return study, session.get_one(Instance, instance_id, populate_existing=True)


def has_pending_work(session: Session) -> bool:
    """Return whether anything is still to be graded, reported, or sent for the first time."""
    grading = select(Study.id).where(Study.state == StudyState.GRADING)
    untried = select(Delivery.id).where(
        Delivery.state == DeliveryState.PENDING,
        Delivery.attempts == 0,
        Delivery.next_attempt_at <= get_utc_now(),
    )
    return bool(session.scalar(select(grading.exists() | untried.exists())))


def _can_defer_triage(
    site: Site, session: Session, study: Study, results: Collection[InstanceResult]
) -> bool:
    """Whether triage can wait for the report job.

    Triaging a volume after each of its B-scans would take quadratic time. The first image of an
    eye is triaged at once, and so is fluid in an eye that is not already waiting as urgent.
    """
    summary = study.summary
    if summary is None or any(result.photograph or len(result.bscans) > 1 for result in results):
        return False
    eyes = {result.source.eye for result in results if result.status is not GradeStatus.SKIPPED}
    if not all(summary.get_eye(eye) for eye in eyes):
        return False
    wet_eyes = {r.source.eye for r in results for b in r.bscans if b.fluid and b.fluid.present}
    if wet_eyes and not wet_eyes <= find_unreviewed_urgent_eyes(
        review_summary(session, study, summary)
    ):
        return False
    is_arriving = get_remaining_quiet_seconds(site.config, study) > 0
    return is_arriving or has_ungraded_instances(session, study.id)
