"""Keeps a restored site from reusing the study ids that were issued after its backup.

Alerts, HL7 results and links identify a study by its id, so a reused id would point to another
patient.
"""

from datetime import timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from maculink.db.models.operations import ReservedStudyId
from maculink.db.models.studies import Study

_MIN_SKIPPED_IDS = 1000
_MAX_SKIPPED_IDS = 100_000_000  # ids are 32-bit, and the clock may be wrong


def skip_study_ids(session: Session, backup_age: timedelta) -> None:
    """Make the next study skip one id for each second of `backup_age`, and at least 1,000.

    A later restore of the same backup then also skips the ids that followed this restore.
    """
    highest_ids = (session.scalar(select(func.max(t.id))) or 0 for t in (Study, ReservedStudyId))
    age_seconds = max(0, int(backup_age.total_seconds()))
    next_id = max(highest_ids) + min(_MIN_SKIPPED_IDS + age_seconds, _MAX_SKIPPED_IDS)
    session.execute(delete(ReservedStudyId))
    session.add(ReservedStudyId(id=next_id))


def claim_reserved_study_id(session: Session) -> int | None:
    """Return the id that a new study must take, or None to let the database choose."""
    study_id = session.scalar(delete(ReservedStudyId).returning(ReservedStudyId.id))
    # SQLite continues from the highest id by itself.
    if study_id and session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.setval(func.pg_get_serial_sequence("studies", "id"), study_id)))
    return study_id
