"""A study's result as it is stored: its summary, and its acquisitions without their grades.

Pages and reports restore this. They do not assemble and triage again, since newer code could
then contradict the worklist and the PACS.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from maculink.domain.results import (
    Acquisition,
    BScan,
    EyeResult,
    GradeStatus,
    InstanceResult,
    StudyResult,
)
from maculink.domain.summary import StudySummary


@dataclass(frozen=True)
class StoredAcquisition:
    """An acquisition that refers to the grades of its instances by id."""

    acquisition: Acquisition
    """With empty `instances` and `bscans`."""
    grade_ids: tuple[int, ...]
    bscans: tuple[tuple[int, int], ...]
    """The grade id and the frame index of each B-scan."""

    @classmethod
    def from_acquisition(cls, acquisition: Acquisition, grade_ids: Mapping[str, int]) -> Self:
        """`grade_ids` maps each `InstanceResult.key` to the id of its grade."""
        return cls(
            replace(acquisition, instances=(), bscans=()),
            tuple(grade_ids[instance.key] for instance in acquisition.instances),
            tuple((grade_ids[bscan.instance.key], bscan.frame) for bscan in acquisition.bscans),
        )

    def to_acquisition(self, results: Mapping[int, InstanceResult]) -> Acquisition:
        """`results` maps each grade id to its result."""
        return replace(
            self.acquisition,
            instances=tuple(results[grade_id] for grade_id in self.grade_ids),
            bscans=tuple(BScan(results[grade_id], frame) for grade_id, frame in self.bscans),
        )


def restore_result(summary: StudySummary, acquisitions: Sequence[Acquisition]) -> StudyResult:
    """Return the result that `summary` summarises, given the study's `acquisitions`."""
    acquisitions = [_withhold_contradicted_step(a, summary) for a in acquisitions]
    eyes = tuple(
        EyeResult(
            eye.eye,
            eye.concerns,
            tuple(
                a
                for a in acquisitions
                if a.eye is eye.eye and (eye.eye or a.status is not GradeStatus.SKIPPED)
            ),
            eye.scan,
            eye.trend,
            eye.is_under_treatment,
            eye.is_fluid_known,
            eye.decision,
        )
        for eye in summary.eyes
    )
    return StudyResult(
        eyes, tuple(acquisitions), summary.concerns, summary.verifier, summary.verified_at
    )


def _withhold_contradicted_step(acquisition: Acquisition, summary: StudySummary) -> Acquisition:
    """A decision removes a step from the summary, and so from the photographs that gave it."""
    eye, grade = summary.get_eye(acquisition.eye), acquisition.photograph
    if not (eye and eye.decision and eye.areds_step is None and grade and grade.areds):
        return acquisition
    grade = replace(grade, areds=None, no_step="a clinician corrected a finding")
    return replace(acquisition, photograph=grade)
