"""The fast path of ingest: one more new instance of a study that is already receiving.

A volume sent as single B-scans takes it for all but the first. It uses two prebuilt statements,
where the general path builds six and loads the study.
"""

from sqlalchemy import bindparam, exists, insert, update
from sqlalchemy.orm import Session

from maculink.db.models.studies import Instance, Study, StudyState
from maculink.db.models.transfers import TransferFailure
from maculink.db.types import get_utc_now
from maculink.domain.identity import InstanceHeader
from maculink.domain.results import Urgency
from maculink.studies.patients import compute_identity_digest

# The conditions select exactly the case in which the general path would change nothing else.
_RECORD_ARRIVAL = (
    update(Study)
    .where(
        Study.key == bindparam("study_key"),
        Study.identity == bindparam("study_identity"),
        Study.state == StudyState.GRADING,
        Study.unreported_since.is_not(None),
        (Study.urgency == Urgency.REVIEW) | (Study.urgency == Urgency.URGENT),
        Study.is_open,
        ~Study.backfilled,
        Study.is_silent == bindparam("is_site_silent"),
        ~exists().where(Instance.sop_instance_uid == bindparam("instance_uid")),
        ~exists().where(TransferFailure.study_id == Study.id),
    )
    .values(revision=Study.revision + 1, last_arrival_at=bindparam("arrival_time"))
    .returning(Study.id)
)
_INSERT_INSTANCE = insert(Instance).returning(Instance.id)


def try_append_instance(
    session: Session, header: InstanceHeader, columns: dict[str, object], is_site_silent: bool
) -> tuple[int, int] | None:
    """Insert an instance with `columns`, and return the ids of its study and of itself.

    Returns None, and changes nothing, if the general path is required.
    """
    connection = session.connection()
    study_id = connection.scalar(
        _RECORD_ARRIVAL,
        {
            "study_key": compute_identity_digest(header.study.key),
            "study_identity": header.study,
            "is_site_silent": is_site_silent,
            "instance_uid": header.sop_instance_uid,
            "arrival_time": get_utc_now(),
        },
    )
    if study_id is None:
        return None
    values = columns | {"study_id": study_id}
    return study_id, connection.execute(_INSERT_INSTANCE, values).scalar_one()
