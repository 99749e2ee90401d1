"""Queries for the studies and counts of a period."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from sqlalchemy import Select, exists, func, select
from sqlalchemy.orm import InstrumentedAttribute, selectinload

from maculink.db.models.care import BlindRead
from maculink.db.models.studies import Decision, Grade, Instance, Study
from maculink.domain.results import GradeStatus
from maculink.quality.agreement import format_with_modality
from maculink.site import Site
from maculink.studies.reference_reads import ReferenceReads, load_reference_reads
from maculink.worklist.filters import build_visit_date_conditions

_BATCH_SIZE = 500


def iter_labelled_studies(
    site: Site, since: date | None, until: date | None
) -> Iterator[tuple[Study, ReferenceReads]]:
    """Yield the period's studies that have a decision or a blind read, in order of arrival.

    Withdrawn studies are left out. `Study.decisions` is loaded.
    """
    id_query = _select_labelled(Study.id, site, since, until)
    with site.read() as session:
        study_ids = sorted(session.scalars(id_query))
    query = select(Study).options(selectinload(Study.decisions)).order_by(Study.id)
    for start in range(0, len(study_ids), _BATCH_SIZE):
        with site.read() as session:
            batch_ids = study_ids[start : start + _BATCH_SIZE]
            studies = session.scalars(query.where(Study.id.in_(batch_ids))).all()
            reads = load_reference_reads(session, studies)
        yield from ((study, reads[study.id]) for study in studies)


def limit_period(site: Site, since: date, until: date, max_study_count: int) -> date:
    """Return `since`, or the later date from which about `max_study_count` studies are labelled."""
    query = _select_labelled(Study.visited_at, site, since, until).order_by(Study.visited_at.desc())
    with site.read() as session:
        visited_at = session.scalar(query.offset(max_study_count - 1).limit(1))
    return visited_at.astimezone(site.config.zone).date() if visited_at else since


def count_studies(site: Site, since: date, until: date) -> int:
    """Count the period's studies that are not withdrawn."""
    period = build_visit_date_conditions(since, until, site.config.zone)
    with site.read() as session:
        query = select(func.count()).where(Study.withdrawn_at.is_(None), *period)
        return session.scalar(query) or 0


def count_grade_statuses(site: Site, since: date, until: date) -> dict[str, Counter[GradeStatus]]:
    """Count the period's instances by device and status, without skipped ones."""
    columns = Grade.kind, Grade.device, Grade.status
    query = (
        select(*columns, func.count())
        .select_from(Study)
        .join(Instance, Instance.study_id == Study.id)
        .join(Grade, Grade.id == Instance.grade_id)
        .where(Study.withdrawn_at.is_(None), Grade.status != GradeStatus.SKIPPED)
        .where(*build_visit_date_conditions(since, until, site.config.zone))
        .group_by(*columns)
    )
    counts: dict[str, Counter[GradeStatus]] = defaultdict(Counter)
    with site.read() as session:
        for kind, device, status, count in session.execute(query):
            counts[format_with_modality(kind, device)][status] += count
    return dict(sorted(counts.items()))


def find_image_paths(site: Site, study_instance_uid: str, patient_id: str) -> list[Path]:
    """Return the stored files of a study. `patient_id` chooses between studies that share a UID."""
    query = select(Study).where(
        Study.study_instance_uid == study_instance_uid, Study.withdrawn_at.is_(None)
    )
    with site.read() as session:
        studies = session.scalars(query).all()
        return [
            site.data_directory.get_path(instance.file)
            for study in studies
            if len(studies) == 1 or study.identity.patient.id == patient_id
            for instance in study.instances
            if instance.file
        ]


def _select_labelled[T](
    column: InstrumentedAttribute[T], site: Site, since: date | None, until: date | None
) -> Select[T]:
    has_blind_read = exists().where(BlindRead.study_id == Study.id)
    return select(column).where(
        Study.withdrawn_at.is_(None),
        exists().where(Decision.study_id == Study.id) | has_blind_read,
        *build_visit_date_conditions(since, until, site.config.zone),
    )
