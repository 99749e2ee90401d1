"""Gathering the inputs of triage for all studies of one visit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.code_version import get_triage_version
from maculink.db.models.studies import Study
from maculink.db.models.transfers import TransferFailure
from maculink.db.study_state import has_ungraded_instances
from maculink.domain.results import (
    Acquisition,
    Eye,
    InstanceResult,
    StudyResult,
    TriageReason,
    Urgency,
)
from maculink.domain.review import WAITING_REASON, build_retained_reason
from maculink.domain.scans import mark_if_interrupted
from maculink.domain.stored_result import StoredAcquisition
from maculink.domain.summary import StudySummary
from maculink.domain.triage import VisitContext, triage_study
from maculink.studies.grades import load_current_grades
from maculink.studies.timeline import PatientTimeline


@dataclass(frozen=True)
class StudyImages:
    """One study's input to triage."""

    study: Study
    acquisitions: Sequence[Acquisition]
    grade_ids: Mapping[str, int]
    """By `InstanceResult.key`."""
    transfer_failures: Sequence[TransferFailure]


def load_visit_images(
    session: Session,
    timeline: PatientTimeline,
    study: Study,
    replacements: Mapping[str, InstanceResult] | None = None,
) -> list[StudyImages]:
    """Return the images of `study`, unless it is withdrawn, then those of the rest of its visit.

    `replacements` stands in for current grades of `study`, by `InstanceResult.key`.
    """
    others = timeline.load_studies([timeline.get_visit_date(study.visited_at)])
    images = [] if study.withdrawn_at else [_load_images(session, study, replacements or {})]
    return images + [
        _load_images(session, other, None)
        for other in others
        if other is not study and other.summary
    ]


def triage_within_visit(
    session: Session, timeline: PatientTimeline, own: StudyImages, visit: Sequence[StudyImages]
) -> StudyResult:
    """Triage one study of `visit`. Nothing is stored."""
    study = own.study
    visit_date = timeline.get_visit_date(study.visited_at)
    # A study with a UID conflict may hold another patient's images, so it is triaged alone.
    others = [
        images
        for images in visit
        if images is not own and not (study.conflict or images.study.conflict)
    ]
    scanned_eyes = {a.eye for images in (own, *others) for a in images.acquisitions if a.oct}
    context = VisitContext(
        visit_date,
        [acquisition for images in others for acquisition in images.acquisitions],
        {eye: timeline.list_baseline_scans(eye, visit_date) for eye in Eye if eye in scanned_eyes},
        frozenset() if study.conflict else timeline.get_treated_eyes(visit_date),
        any(images.transfer_failures for images in (own, *others)),
    )
    return triage_study(own.acquisitions, _list_study_reasons(session, own), context)


def store_result(images: StudyImages, result: StudyResult) -> None:
    """Make `result` the stored result of `images.study`."""
    study = images.study
    study.summary = StudySummary.from_result(result)
    study.acquisitions = tuple(
        StoredAcquisition.from_acquisition(acquisition, images.grade_ids)
        for acquisition in result.acquisitions
    )
    study.triage_version, study.is_triage_pending = get_triage_version(), False


def preview_study_summary(
    session: Session, study: Study, zone: ZoneInfo, replacements: Mapping[str, InstanceResult]
) -> StudySummary:
    """Return the machine's summary that `study` would have with other grades. Nothing is stored.

    `replacements` stands in for current grades, by `InstanceResult.key`.
    """
    timeline = PatientTimeline(session, study, zone)
    visit = load_visit_images(session, timeline, study, replacements)
    return StudySummary.from_result(triage_within_visit(session, timeline, visit[0], visit))


def _load_images(
    session: Session, study: Study, replacements: Mapping[str, InstanceResult] | None
) -> StudyImages:
    """With `replacements=None`, reuse the stored acquisitions if they are up to date."""
    grades = load_current_grades(session, study.id)
    failures = session.scalars(
        select(TransferFailure).filter_by(study_id=study.id).order_by(TransferFailure.id)
    ).all()
    is_current = study.triage_version == get_triage_version() and not study.is_triage_pending
    if replacements is None and is_current and study.acquisitions:
        # Triage decides again whether to withhold the AREDS step.
        acquisitions = [
            replace(acquisition, photograph=acquisition.instances[0].photograph)
            for acquisition in (stored.to_acquisition(grades) for stored in study.acquisitions)
        ]
    else:
        results = [(replacements or {}).get(result.key, result) for result in grades.values()]
        series_uids = {failure.series_instance_uid for failure in failures}
        acquisitions = [mark_if_interrupted(a, series_uids) for a in assemble_acquisitions(results)]
    grade_ids = {result.key: grade_id for grade_id, result in grades.items()}
    return StudyImages(study, acquisitions, grade_ids, failures)


def _list_study_reasons(session: Session, images: StudyImages) -> list[TriageReason]:
    study = images.study
    reasons = [WAITING_REASON] if has_ungraded_instances(session, study.id) else []
    if study.conflict:
        reasons.append(TriageReason(Urgency.REVIEW, "conflict", study.conflict))
    if study.failure:
        reasons.append(TriageReason(Urgency.REVIEW, "no_report", study.failure))
    if images.transfer_failures:
        # Its time stands for a fingerprint, so that a decision covers no later failure.
        latest = images.transfer_failures[-1]
        occurred_at = latest.occurred_at.isoformat()
        reasons.append(
            TriageReason(Urgency.REVIEW, "incomplete_transfer", latest.reason, occurred_at)
        )
    if study.retained_urgent_reason:
        reasons.append(build_retained_reason(study.retained_urgent_reason))
    return reasons
