"""Which stored results are out of date: by bundle, by code version, or by a changed setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from sqlalchemy import ColumnElement, Select, and_, func, or_, select
from sqlalchemy.orm import Session

from maculink.code_version import get_grading_version, get_triage_version
from maculink.config.settings import Config
from maculink.db.models.studies import Grade, Instance, Study
from maculink.dicom.sop_classes import SECONDARY_CAPTURE_CLASSES
from maculink.domain.results import GradeStatus
from maculink_models.types import Kind


@dataclass(frozen=True)
class GradingConfiguration:
    """What a stored grade must have been made with, besides the current code, to be up to date."""

    bundle_versions: Mapping[Kind, str]
    secondary_capture: Mapping[str, bool]
    """The setting by AE title. Instances of a sender that is no longer listed keep theirs."""
    can_retrieve: bool
    """Whether an instance whose file retention removed can be retrieved again."""

    @classmethod
    def from_config(cls, config: Config, bundle_versions: Mapping[Kind, str]) -> Self:
        secondary_capture: dict[str, bool] = {}
        for peer in (*config.senders, config.archive):
            # An instance records only the AE title, so one enabled entry applies to all of them.
            if peer and not secondary_capture.get(peer.ae_title):
                secondary_capture[peer.ae_title] = peer.secondary_capture
        return cls(bundle_versions, secondary_capture, config.archive is not None)


def select_stale_studies(configuration: GradingConfiguration) -> Select[int]:
    """Select the ids of out-of-date studies, newest first, since those matter most clinically."""
    has_stale_instance = (
        select(Instance.id)
        .join(Grade, Instance.grade_id == Grade.id)
        .where(Instance.study_id == Study.id, _build_stale_condition(configuration))
        .exists()
    )
    has_stale_triage = and_(
        Study.summary.is_not(None), Study.triage_version.is_distinct_from(get_triage_version())
    )
    is_stale = or_(has_stale_triage, Study.failure.is_not(None), has_stale_instance)
    return select(Study.id).where(Study.withdrawn_at.is_(None), is_stale).order_by(Study.id.desc())


def count_stale_studies(session: Session, configuration: GradingConfiguration) -> int:
    """Return the number of out-of-date studies. This reads the whole archive."""
    stale = select_stale_studies(configuration).order_by(None).subquery()
    return session.scalars(select(func.count()).select_from(stale)).one()


def list_stale_instances(
    session: Session, configuration: GradingConfiguration, study_id: int
) -> Sequence[Instance]:
    """Return a study's out-of-date instances, detached, with the current `secondary_capture`."""
    instances = session.scalars(
        select(Instance)
        .join(Grade, Instance.grade_id == Grade.id)
        .where(Instance.study_id == study_id, _build_stale_condition(configuration))
    ).all()
    for instance in instances:
        session.expunge(instance)
        instance.secondary_capture = configuration.secondary_capture.get(
            instance.sender, instance.secondary_capture
        )
    return instances


def _build_stale_condition(configuration: GradingConfiguration) -> ColumnElement[bool]:
    """Return the condition on an instance that is joined to its current grade."""
    has_file = Instance.file.is_not(None)
    is_stale = or_(
        Grade.status == GradeStatus.FAILED,
        # New code alone is no reason to retrieve a skipped instance, such as a PDF.
        and_(
            Grade.code_version.is_distinct_from(get_grading_version()),
            or_(has_file, Grade.status != GradeStatus.SKIPPED),
        ),
        *(
            and_(Grade.kind == kind, Grade.bundle_version != version)
            for kind, version in configuration.bundle_versions.items()
        ),
        *(
            and_(
                Instance.sender == ae_title,
                Instance.secondary_capture != is_enabled,
                Instance.sop_class_uid.in_([str(uid) for uid in SECONDARY_CAPTURE_CLASSES]),
            )
            for ae_title, is_enabled in configuration.secondary_capture.items()
        ),
    )
    return is_stale if configuration.can_retrieve else and_(is_stale, has_file)
