"""Re-grading one stored study. Its previous grades stay current until all new ones are stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from maculink.db.models.operations import RegradeItem, SummaryChange
from maculink.db.models.studies import Alert, AlertCause, Delivery, Instance, Study
from maculink.db.study_state import has_ungraded_instances, lock_study
from maculink.domain.results import GradeStatus, InstanceResult
from maculink.domain.summary import StudySummary
from maculink.grading.graders import Graders
from maculink.grading.stored_instances import grade_stored_instance
from maculink.regrade.outcomes import classify_item
from maculink.regrade.runs import enqueue_items
from maculink.regrade.staleness import GradingConfiguration, list_stale_instances
from maculink.site import Site
from maculink.studies import grades, workflow
from maculink.studies.failures import MAX_JOB_FAILURES
from maculink_models.arrays import Heatmaps
from maculink_models.errors import MaculinkError

type _NewGrade = tuple[Instance, InstanceResult, Heatmaps, float]


@dataclass(frozen=True)
class _StudySnapshot:
    summary: StudySummary
    is_open: bool
    alert_delivery_count: int


def build_configuration(site: Site, graders: Graders) -> GradingConfiguration:
    """Return the configuration under which `graders` would grade at `site`."""
    versions = {kind: bundle.version for kind, bundle in graders.bundles.items()}
    return GradingConfiguration.from_config(site.config, versions)


def regrade_study(site: Site, graders: Graders, item_id: int) -> None:
    """Run the job of one `RegradeItem`: grade the stale instances, and triage the study again."""
    configuration = build_configuration(site, graders)
    with site.read() as session:
        item = session.get(RegradeItem, item_id)
        if item is None or item.outcome:
            return
        study = session.get_one(Study, item.study_id)
        has_removed_files = any(instance.file is None for instance in study.instances)
        stale = list_stale_instances(session, configuration, study.id)
    error_message = None
    if stale and has_removed_files and not study.withdrawn_at:
        error_message = _retrieve_study(site, study)
        # Instances that are still missing are listed too, so that the item reports them.
        configuration = replace(configuration, can_retrieve=True)
        with site.read() as session:
            stale = list_stale_instances(session, configuration, study.id)
    # An instance that has crashed workers goes last, so that it cannot block the others.
    reliable = [instance for instance in stale if instance.failure_count < MAX_JOB_FAILURES]
    unreliable = [instance for instance in stale if instance.failure_count >= MAX_JOB_FAILURES]
    for batch in (reliable, unreliable) if reliable and unreliable else (stale,):
        new_grades = [
            (instance, *grade_stored_instance(site, graders, instance))
            for instance in batch
            if instance.file
        ]
        if len(new_grades) < len(batch):
            error_message = error_message or "the archive no longer holds its images"
        _commit_grades(site, item_id, study.id, new_grades, error_message)


def _retrieve_study(site: Site, study: Study) -> str | None:
    """Retrieve the study's removed files from the archive. Return an error message, or None."""
    if site.config.archive is None:
        return "retention removed its images, and no [archive] is set"
    from maculink.archive.backfill import fetch_study

    try:
        fetch_study(site, study.study_instance_uid)
    except MaculinkError as error:
        return str(error)
    return None


def _commit_grades(
    site: Site,
    item_id: int,
    study_id: int,
    new_grades: Sequence[_NewGrade],
    error_message: str | None,
) -> None:
    with site.write() as session:
        study = lock_study(session, study_id)
        item = session.get(RegradeItem, item_id, with_for_update=True)
        if item is None:  # The run has ended.
            return
        if study.withdrawn_at or study.summary is None or has_ungraded_instances(session, study_id):
            session.delete(item)
            return
        before = _take_snapshots(session, study)
        item.detail = _add_grades(session, new_grades) or error_message
        workflow.update_study_triage(site, session, study, workflow.TriageTrigger.REGRADE)
        workflow.request_report(site, session, study, nightly=True)
        # Triage also changes the other studies of the visit, and later visits.
        for other_id, after in _take_snapshots(session, study).items():
            if other_id in before:
                _record_change(site, session, item.run_id, other_id, before[other_id], after)
        item.outcome = classify_item(item).value


def _add_grades(session: Session, new_grades: Sequence[_NewGrade]) -> str | None:
    """Store the grades, but never replace one with a failure. Return the last failure's reason."""
    failure_reason = None
    for graded_instance, result, heatmaps, seconds in new_grades:
        instance = session.get_one(Instance, graded_instance.id)
        if result.status is GradeStatus.FAILED:
            failure_reason = result.reason
        elif instance.grade_id == graded_instance.grade_id:
            grades.add_grade(session, instance, result, heatmaps, seconds)
            instance.failure_count = 0
            instance.secondary_capture = graded_instance.secondary_capture
    return failure_reason


def _take_snapshots(session: Session, study: Study) -> dict[int, _StudySnapshot]:
    """Return the state of each graded study of the patient, by id."""
    alert_delivery_count = (
        select(func.count())
        .select_from(Delivery)
        .join(Alert, Alert.id == Delivery.alert_id)
        .where(Delivery.study_id == Study.id)
        .where(Alert.cause.in_([AlertCause.URGENT, AlertCause.RAISED]))
        .scalar_subquery()
    )
    query = select(Study.id, Study.summary, Study.is_open, alert_delivery_count)
    rows = session.execute(query.where(Study.patient_id == study.patient_id))
    return {
        study_id: _StudySnapshot(summary, is_open, count)
        for study_id, summary, is_open, count in rows
        if summary
    }


def _record_change(
    site: Site,
    session: Session,
    run_id: int,
    study_id: int,
    before: _StudySnapshot,
    after: _StudySnapshot,
) -> None:
    """Add the difference to the study's item, which is queued now if the run has none yet."""
    is_reopened = after.is_open and not before.is_open
    is_alerted = after.alert_delivery_count > before.alert_delivery_count
    if not (is_reopened or is_alerted or before.summary.change_key != after.summary.change_key):
        return
    item = session.scalar(select(RegradeItem).filter_by(run_id=run_id, study_id=study_id))
    item = item or enqueue_items(site, session, run_id, [study_id])[0]
    item.change = SummaryChange(
        item.change.before if item.change else before.summary, after.summary
    )
    item.is_reopened, item.is_alerted = (
        item.is_reopened or is_reopened,
        item.is_alerted or is_alerted,
    )
    if item.outcome:
        item.outcome = classify_item(item).value
