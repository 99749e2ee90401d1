"""Queries for clinicians' labels."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.care import BlindRead
from maculink.db.models.studies import Study
from maculink.domain.reference_reads import LabelSource, ReferenceRead
from maculink.domain.results import Eye
from maculink.domain.review import get_latest_eye_decisions

type ReferenceReads = dict[Eye | None, ReferenceRead]


def load_reference_reads(session: Session, studies: Sequence[Study]) -> dict[int, ReferenceReads]:
    """Return each study's labels by study id: an eye's blind read, or else its latest decision.

    Load `Study.decisions` eagerly. A decision on images that have since changed is left out.
    """
    reads: dict[int, ReferenceReads] = defaultdict(dict)
    for study in studies:
        for decision in get_latest_eye_decisions(row.details for row in study.decisions).values():
            current = study.summary.get_eye(decision.eye) if study.summary else None
            reviewed = set(decision.reviewed_fingerprints or ())
            if current and (not reviewed or reviewed.issuperset(current.fingerprints or ())):
                reads[study.id][decision.eye] = ReferenceRead.from_decision(decision)
    study_ids = [study.id for study in studies]
    for read in session.scalars(select(BlindRead).where(BlindRead.study_id.in_(study_ids))):
        reads[read.study_id][read.eye] = ReferenceRead(
            LabelSource.BLIND_READ, read.urgency, read.findings
        )
    return reads
