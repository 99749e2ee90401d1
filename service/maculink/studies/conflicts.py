"""Studies whose UIDs conflict. Each is `review` for as long as the other is not withdrawn."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session, aliased

from maculink.db.models.studies import Instance, Study
from maculink.db.study_state import lock_study
from maculink.site import Site
from maculink.studies import workflow

SHARED_STUDY_UID = "Another patient's images arrived under this study's UID"
SHARED_INSTANCE_UID = "One of this study's instance UIDs also arrived in another study"


def flag_conflict(
    site: Site, session: Session, study: Study, other_ids: Collection[int], conflict: str
) -> None:
    """Flag `study` and each of the other studies that is not withdrawn."""
    for other_id in sorted(other_ids):
        other = lock_study(session, other_id)
        if not other.withdrawn_at:
            study.conflict = study.conflict or conflict
            if not other.conflict:
                other.conflict = conflict
                workflow.update_study_triage(site, session, other)
                workflow.request_report(site, session, other)


def clear_conflicts(site: Site, session: Session, withdrawn: Study) -> None:
    """Clear the conflicts that the study `withdrawn` caused in other studies."""
    other_ids = {i for ids in _find_conflicting_ids(session, withdrawn).values() for i in ids}
    for other_id in sorted(other_ids):
        other = lock_study(session, other_id)
        remaining = _find_conflicting_ids(session, other)
        other.conflict = next((conflict for conflict, ids in remaining.items() if ids), None)
        workflow.update_triage_in_context(site, session, other)


def _find_conflicting_ids(session: Session, study: Study) -> dict[str, Collection[int]]:
    others = select(Study.id).where(Study.id != study.id, Study.withdrawn_at.is_(None))
    own = aliased(Instance)
    sharing_instance = (
        select(Instance.study_id)
        .join(own, own.sop_instance_uid == Instance.sop_instance_uid)
        .where(own.study_id == study.id)
    )
    conditions = {
        SHARED_STUDY_UID: Study.study_instance_uid == study.study_instance_uid,
        SHARED_INSTANCE_UID: Study.id.in_(sharing_instance),
    }
    return {key: session.scalars(others.where(value)).all() for key, value in conditions.items()}
