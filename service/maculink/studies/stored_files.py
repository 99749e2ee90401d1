"""Queries on the files that studies reference, for retention and for finding orphaned files."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Select, exists, select
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.operations import RegradeItem
from maculink.db.models.studies import (
    DeliveryState,
    Instance,
    ReportFile,
    Study,
    StudyState,
)
from maculink.db.study_state import lock_study
from maculink.studies.review import has_unreviewed_change


def list_expired_studies(session: Session, cutoff: datetime) -> Sequence[int]:
    """Return the ids of delivered, reviewed studies with images, last added to before `cutoff`."""
    return session.scalars(_select_expired_studies(cutoff)).all()


def release_expired_files(
    session: Session, config: Config, study_id: int, cutoff: datetime
) -> set[str]:
    """If the study is still expired, clear its references to images and return the file names.

    The caller deletes the files after the commit.
    """
    study = lock_study(session, study_id)
    is_expired = session.scalar(_select_expired_studies(cutoff).where(Study.id == study_id))
    if not is_expired or has_unreviewed_change(session, study):
        return set()
    rows: list[Instance | ReportFile] = [*study.instances, *_list_delivered_images(config, study)]
    names = {row.file for row in rows if row.file}
    for row in rows:
        row.file = None
    session.flush()
    return names - find_referenced_files(session, list(names))


def find_referenced_files(session: Session, names: Sequence[str]) -> set[str]:
    """Return those of `names` that an instance or a report references."""
    return {
        name
        for column in (Instance.file, ReportFile.file)
        for name in session.scalars(select(column).where(column.in_(names)))
        if name
    }


def _select_expired_studies(cutoff: datetime) -> Select[int]:
    has_images = exists().where(Instance.study_id == Study.id, Instance.file.is_not(None))
    regrading_ids = select(RegradeItem.study_id).where(RegradeItem.outcome.is_(None))
    return select(Study.id).where(
        Study.last_arrival_at < cutoff,
        Study.state == StudyState.DONE,
        ~Study.is_open,
        Study.id.not_in(regrading_ids),
        has_images,
    )


def _list_delivered_images(config: Config, study: Study) -> list[ReportFile]:
    """Return the files, other than SRs, of the roles that a destination holds.

    The files of any other role are the only copies.
    """
    deliveries = study.reports[-1].deliveries if study.reports else []
    names = {
        delivery.destination for delivery in deliveries if delivery.state is DeliveryState.SENT
    }
    roles = {role for peer in config.destinations if peer.name in names for role in peer.objects}
    files = (file for report in study.reports for file in report.files)
    return [file for file in files if file.role in roles and file.role != "sr"]
