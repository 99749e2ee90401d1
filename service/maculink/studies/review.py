"""Loading clinicians' decisions, and applying them to a study."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Decision, Study
from maculink.db.study_state import has_ungraded_instances
from maculink.domain.results import EyeDecision
from maculink.domain.review import (
    WAITING_REASON,
    Review,
    StudyDecision,
    apply_decisions,
    get_latest_eye_decisions,
)
from maculink.domain.summary import StudySummary

_MAX_VISIT_LENGTH = timedelta(hours=25)


def get_latest_decision(session: Session, study: Study) -> Decision | None:
    """Return the study's latest decision row, if it has one."""
    decisions = select(Decision).where(Decision.study_id == study.id)
    return session.scalar(decisions.order_by(Decision.id.desc()).limit(1))


def load_decisions(session: Session, study_ids: Collection[int]) -> dict[int, list[StudyDecision]]:
    """Return each study's decisions, oldest first. A study without any maps to an empty list."""
    decisions = defaultdict(list)
    rows = select(Decision).where(Decision.study_id.in_(study_ids)).order_by(Decision.id)
    for row in session.scalars(rows):
        decisions[row.study_id].append(row.details)
    return decisions


def load_review(session: Session, study: Study) -> Review:
    """Return the study's stored result with decisions applied.

    It has a waiting reason exactly while an instance is missing from the stored result.
    """
    summary = study.summary or StudySummary(study.urgency, study.reason)
    if not study.summary or study.is_triage_pending or has_ungraded_instances(session, study.id):
        return review_summary(session, study, summary.add_reason(WAITING_REASON))
    return review_summary(session, study, summary.remove_reason(WAITING_REASON.code))


def review_summary(
    session: Session, study: Study, summary: StudySummary, *, for_report: bool = False
) -> Review:
    """Apply the decisions on `study` and on the rest of its visit to `summary`.

    With `for_report`, decisions of release 0.1 apply only once a newer decision follows them:
    they were made on the understanding that they leave the report unchanged.
    """
    decisions = load_decisions(session, [study.id])[study.id]
    if for_report and not any(decision.verifier for decision in decisions):
        decisions = []
    has_other_studies = any(reason.from_other_study for reason in summary.all_reasons)
    other_decisions = _load_other_decisions(session, study) if has_other_studies else ()
    return apply_decisions(summary, decisions, other_decisions)


def has_unreviewed_change(session: Session, study: Study) -> bool:
    """Return whether a closed study shows something that its reviewer did not see.

    A re-grade can find that in an old visit, and leave the study closed.
    """
    if study.withdrawn_at or (study.backfilled and not get_latest_decision(session, study)):
        return False
    return load_review(session, study).is_required


def _load_other_decisions(session: Session, study: Study) -> Sequence[EyeDecision]:
    # A decision covers reasons by the fingerprint of their images, so this range need not be exact.
    nearby = select(Study.id).where(
        Study.patient_id == study.patient_id,
        Study.id != study.id,
        Study.visited_at.between(
            study.visited_at - _MAX_VISIT_LENGTH, study.visited_at + _MAX_VISIT_LENGTH
        ),
    )
    by_study = load_decisions(session, session.scalars(nearby).all())
    return [eye for own in by_study.values() for eye in get_latest_eye_decisions(own).values()]
