"""Loading a study's stored result. Nothing here triages."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.db.models.studies import Grade, Instance, Study
from maculink.domain.results import Acquisition, StudyResult
from maculink.domain.review import WAITING_REASON
from maculink.domain.stored_result import restore_result
from maculink.domain.summary import StudySummary
from maculink.studies.grades import load_current_grades, load_current_results
from maculink.studies.review import load_review


def load_study_result(session: Session, study: Study) -> StudyResult:
    """Return the machine's result as it was stored, without clinicians' decisions."""
    summary = study.summary or StudySummary(study.urgency, study.reason, concerns=(WAITING_REASON,))
    return restore_result(summary, load_acquisitions(session, study))


def load_effective_result(session: Session, study: Study) -> StudyResult:
    """Return the stored result with clinicians' decisions applied."""
    return restore_result(load_review(session, study).effective, load_acquisitions(session, study))


def load_acquisitions(session: Session, study: Study) -> Sequence[Acquisition]:
    """Return the acquisitions that `study.summary` was computed from."""
    if study.summary is None:
        return ()
    if study.acquisitions is None:  # release 0.1 stored only the grades
        return assemble_acquisitions(load_current_results(session, study.id))
    results = load_current_grades(session, study.id)
    grade_ids = {grade_id for stored in study.acquisitions for grade_id in stored.grade_ids}
    # An instance whose file was repaired has no current grade until it has been graded again.
    if not grade_ids <= results.keys():
        all_grades = select(Grade.id, Grade.result).join(Instance, Instance.id == Grade.instance_id)
        rows = session.execute(all_grades.where(Instance.study_id == study.id))
        results = {row.id: row.result for row in rows}
    return [stored.to_acquisition(results) for stored in study.acquisitions]
