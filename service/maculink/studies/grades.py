"""Storing and loading the grades of instances."""

import io
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.code_version import get_grading_version
from maculink.db.models.studies import Grade, Instance, Study
from maculink.domain.results import InstanceResult
from maculink_models.arrays import Heatmaps


def add_grade(
    session: Session,
    instance: Instance,
    result: InstanceResult,
    heatmaps: Heatmaps,
    seconds: float = 0,
) -> None:
    """Make `result` the instance's current grade. Earlier grades are kept."""
    grade = Grade(
        instance_id=instance.id,
        status=result.status,
        kind=result.source.kind,
        bundle=result.model.bundle if result.model else None,
        bundle_version=result.model.version if result.model else None,
        code_version=get_grading_version(),
        device=f"{result.source.manufacturer} {result.source.model}".strip(),
        seconds=seconds,
        result=result,
        heatmaps=_encode_heatmaps(heatmaps) if heatmaps else None,
    )
    session.add(grade)
    session.flush()
    instance.grade_id = grade.id


def load_current_grades(session: Session, study_id: int) -> dict[int, InstanceResult]:
    """Return the current result of each graded instance by grade id, in order of arrival."""
    rows = session.execute(
        select(Grade.id, Grade.result)
        .join(Instance, Instance.grade_id == Grade.id)
        .where(Instance.study_id == study_id)
        .order_by(Instance.id)
    )
    return {row.id: row.result for row in rows}


def load_current_results(session: Session, study_id: int) -> Sequence[InstanceResult]:
    """Return the current result of each graded instance, in order of arrival."""
    return list(load_current_grades(session, study_id).values())


def load_instance(session: Session, instance_id: int) -> Instance:
    """Return an instance. Raises `NoResultFound` if there is none with this id."""
    return session.get_one(Instance, instance_id)


def find_gradable_instance(session: Session, instance_id: int) -> Instance | None:
    """Return the instance if it waits to be graded and its study is not withdrawn."""
    return session.scalar(
        select(Instance)
        .join(Study)
        .where(
            Instance.id == instance_id, Instance.grade_id.is_(None), Study.withdrawn_at.is_(None)
        )
    )


def load_heatmaps(session: Session, grade_id: int | None) -> Heatmaps:
    """Return the heatmaps and masks of a grade, by key. Empty if it has none."""
    import numpy as np  # slow to import, and the listener never needs it

    encoded = session.scalar(select(Grade.heatmaps).where(Grade.id == grade_id))
    return dict(np.load(io.BytesIO(encoded))) if encoded else {}


def _encode_heatmaps(heatmaps: Heatmaps) -> bytes:
    import numpy as np

    encoded = io.BytesIO()
    np.savez_compressed(encoded, allow_pickle=False, **heatmaps)
    return encoded.getvalue()
