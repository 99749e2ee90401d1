"""Queries on what the site already holds of an archive's studies."""

from sqlalchemy import ColumnElement, delete, select

from maculink.archive.query import ArchivedStudy
from maculink.db.models.operations import BackfilledStudy
from maculink.db.models.studies import Instance, Study
from maculink.intake.spool import GRADABLE_CLASSES
from maculink.site import Site


def list_known_uids(site: Site, study_uid: str) -> set[str]:
    """Return the SOP Instance UIDs that have a row, with or without a file."""
    return _list_uids(site, study_uid)


def list_stored_uids(site: Site, study_uid: str) -> set[str]:
    """Return the SOP Instance UIDs that have a file."""
    return _list_uids(site, study_uid, Instance.file.is_not(None))


def list_removed_image_uids(site: Site, study_uid: str) -> set[str]:
    """Return the SOP Instance UIDs of the gradable instances whose files retention removed."""
    is_gradable = Instance.sop_class_uid.in_(GRADABLE_CLASSES)
    return _list_uids(site, study_uid, Instance.file.is_(None), is_gradable)


def is_withdrawn(site: Site, study_uid: str) -> bool:
    query = select(Study).where(
        Study.study_instance_uid == study_uid, Study.withdrawn_at.is_not(None)
    )
    with site.read() as session:
        return bool(session.scalar(select(query.exists())))


def is_backfilled(site: Site, study: ArchivedStudy) -> bool:
    """Return whether `study` was retrieved in full while it had its present instance count."""
    with site.read() as session:
        row = session.scalar(select(BackfilledStudy).filter_by(study_instance_uid=study.uid))
    return row is not None and row.instance_count == study.instance_count


def mark_backfilled(site: Site, study: ArchivedStudy) -> None:
    with site.write() as session:
        session.execute(delete(BackfilledStudy).filter_by(study_instance_uid=study.uid))
        session.add(
            BackfilledStudy(study_instance_uid=study.uid, instance_count=study.instance_count)
        )


def _list_uids(site: Site, study_uid: str, *conditions: ColumnElement[bool]) -> set[str]:
    query = (
        select(Instance.sop_instance_uid)
        .join(Study)
        .where(Study.study_instance_uid == study_uid, Study.withdrawn_at.is_(None), *conditions)
    )
    with site.read() as session:
        return set(session.scalars(query))
