"""Recording an instance that is on disk, together with its grading job, in one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Instance, Study
from maculink.db.models.transfers import TransferFailure
from maculink.db.study_state import lock_study
from maculink.dicom.digest import is_file_intact
from maculink.domain.identity import InstanceHeader
from maculink.domain.results import GradeStatus
from maculink.job_types import Job, JobPriority, JobType
from maculink.outbox.enqueue import is_withheld
from maculink.site import Site
from maculink.studies import batches, registry, workflow
from maculink.studies.append import try_append_instance
from maculink.studies.conflicts import SHARED_INSTANCE_UID, flag_conflict
from maculink.studies.release import release_locked_study
from maculink.studies.withdrawal import log_ignored_resend


@dataclass(frozen=True)
class ReceivedInstance:
    header: InstanceHeader
    file: str
    """The name that `DataDirectory.move_into_storage` returned."""
    digest: str
    """The output of `compute_dataset_digest`."""
    size_bytes: int
    sender: str
    secondary_capture: bool = False
    retrieved: bool = False
    """Retrieved from the archive, not sent by a device."""


class IngestOutcome(Enum):
    NEW = auto()
    RESTORED = auto()
    """A known instance whose file was damaged, lost, or removed by retention."""
    KNOWN = auto()
    """A resend of an intact or a withdrawn instance. The new file has been deleted."""


def ingest_instance(site: Site, received: ReceivedInstance) -> IngestOutcome:
    """Commit `received`. When this returns, the sender may be told Success.

    Raises:
        DatabaseUnavailableError: Nothing was recorded.
    """
    with site.begin_file_transaction([received.file]) as session:
        outcome, unused_file = _record_instance(site, session, received)
    if unused_file:
        site.data_directory.delete_file(unused_file)
    return outcome


def _record_instance(
    site: Site, session: Session, received: ReceivedInstance
) -> tuple[IngestOutcome, str | None]:
    """Return the outcome, and the file that no row names any more."""
    header = received.header
    registry.lock_identifiers(session, header)
    columns: dict[str, object] = {
        "sop_class_uid": header.sop_class_uid,
        "sop_instance_uid": header.sop_instance_uid,
        "digest": received.digest,
        "file": received.file,
        "size_bytes": received.size_bytes,
        "sender": received.sender,
        "secondary_capture": received.secondary_capture,
    }
    if ids := try_append_instance(session, header, columns, site.config.mode == "silent"):
        study_id, instance_id = ids
        if not (
            batches.is_batchable(header.sop_class_uid, received.size_bytes)
            and batches.find_first_waiting_bscan(session, study_id) != instance_id
        ):
            site.enqueue(session, Job(JobType.GRADE, str(instance_id), JobPriority.LIVE))
        return IngestOutcome.NEW, None

    same_uid = session.scalars(
        select(Instance).where(Instance.sop_instance_uid == header.sop_instance_uid)
    ).all()
    known_study_ids = {instance.study_id for instance in same_uid}
    study = registry.find_study(session, header.study, known_study_ids)
    if originals := _find_originals(session, received, study, same_uid):
        current = [i for i in originals if not session.get_one(Study, i.study_id).withdrawn_at]
        if len(current) == 1:
            return _record_resend(site, session, current[0], received)
        if not current:
            log_ignored_resend(originals[0].study_id)
        return IngestOutcome.KNOWN, received.file

    if study:
        registry.correct_identity(site, session, study, header.study, study.id in known_study_ids)
        session.execute(
            delete(TransferFailure)
            .filter_by(study_id=study.id, sop_instance_uid=header.sop_instance_uid)
            .execution_options(synchronize_session=False)
        )
    else:
        study = registry.create_study(site, session, header.study, received.retrieved)
    flag_conflict(site, session, study, known_study_ids - {study.id}, SHARED_INSTANCE_UID)
    instance = Instance(study_id=study.id, **columns)
    session.add(instance)
    study.backfilled = study.backfilled and received.retrieved
    study.is_silent = study.is_silent or site.config.mode == "silent"
    _enqueue_grading(site, session, study, instance)
    return IngestOutcome.NEW, None


def _find_originals(
    session: Session, received: ReceivedInstance, study: Study | None, same_uid: Sequence[Instance]
) -> list[Instance]:
    """Return the stored instances of which `received` is a copy, in any study."""
    identical = [instance for instance in same_uid if instance.digest == received.digest]
    own = [instance for instance in same_uid if study and instance.study_id == study.id]
    if not received.retrieved:
        withdrawn = [i for i in identical if session.get_one(Study, i.study_id).withdrawn_at]
        return [instance for instance in identical if instance in own] or withdrawn
    # An archive may have transcoded the instance, or corrected the patient's details.
    study_uid = received.header.study.study_instance_uid
    return (
        [instance for instance in own if instance in identical]
        or own
        or [
            i
            for i in same_uid
            if session.get_one(Study, i.study_id).study_instance_uid == study_uid
        ]
    )


def _record_resend(
    site: Site, session: Session, instance: Instance, received: ReceivedInstance
) -> tuple[IngestOutcome, str | None]:
    """Replace the stored file if it is missing, is damaged, or could not be graded."""
    study = lock_study(session, instance.study_id)
    session.refresh(instance)
    if study.backfilled and not received.retrieved:
        _make_live(site, session, study, received.sender)
    old_file = instance.file
    path = site.data_directory.get_path(old_file) if old_file else None
    is_present = path is not None and path.exists()
    is_damaged = path is not None and is_present and not is_file_intact(path, instance.digest)
    # The digest omits the file meta information, and damage there shows only as a failed grade.
    has_failed = instance.grade is not None and instance.grade.status is GradeStatus.FAILED
    if is_present and not is_damaged and (received.retrieved or not has_failed):
        return IngestOutcome.KNOWN, received.file
    instance.file, instance.digest = received.file, received.digest
    instance.size_bytes = received.size_bytes
    if instance.grade_id and (has_failed or (is_damaged and not received.retrieved)):
        instance.grade_id, instance.failure_count = None, 0
        study.is_triage_pending = True
        _enqueue_grading(site, session, study, instance)
    return IngestOutcome.RESTORED, old_file


def _make_live(site: Site, session: Session, study: Study, sender: str) -> None:
    """A device has sent what a backfill had already retrieved, so it expects the result."""
    study.is_silent = study.is_silent or site.config.mode == "silent"
    if not study.is_silent and is_withheld(session, study):
        release_locked_study(site, session, study, sender)
    study.backfilled = False
    if study.summary:
        workflow.update_study_triage(site, session, study)


def _enqueue_grading(site: Site, session: Session, study: Study, instance: Instance) -> None:
    workflow.mark_awaiting_grading(study)
    session.flush()
    batches.enqueue_grade_job(site, session, study, instance.id)
