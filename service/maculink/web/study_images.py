"""Reading a study's pixels and heatmaps in the web process."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import HTTPException

from maculink.db.models.studies import Instance
from maculink.domain.results import GradeStatus, InstanceResult
from maculink.imaging.pixel_data import read_frames
from maculink.site import Site
from maculink.studies.grades import load_heatmaps
from maculink.worklist.study_details import find_graded_instance
from maculink_models.arrays import Heatmaps, Pixels
from maculink_models.errors import MaculinkError


def is_displayable(result: InstanceResult) -> bool:
    """Return whether a grading worker has decoded the instance without crashing.

    Only such an instance is decoded here, because a decoder crash would end the web process.
    """
    was_decoded = result.status is GradeStatus.GRADED or result.source.pixel_digest is not None
    return was_decoded and result.status is not GradeStatus.FAILED


@dataclass(frozen=True)
class StudyImages:
    """The image source of one study. Its methods raise `HTTPException` 404 or 410."""

    site: Site
    study_id: int

    def read_frames(self, key: str, frames: Sequence[int]) -> Pixels:
        instance, result = self._get_graded_instance(key)
        if not is_displayable(result) or max(frames) >= result.source.frames:
            raise HTTPException(404, "This image cannot be shown here.")
        if instance.file is None:
            raise HTTPException(410, "This image is no longer kept here.")
        try:
            return read_frames(self.site.data_directory.get_path(instance.file), frames)
        except MaculinkError, OSError:
            raise HTTPException(410, "This image's file can no longer be read.") from None

    def read_heatmaps(self, key: str) -> Heatmaps:
        instance, _ = self._get_graded_instance(key)
        with self.site.read() as session:
            return load_heatmaps(session, instance.grade_id)

    def _get_graded_instance(self, key: str) -> tuple[Instance, InstanceResult]:
        with self.site.read() as session:
            instance = find_graded_instance(session, self.study_id, int(key))
            if instance is None or instance.grade is None:
                raise HTTPException(404, "There is no such image.")
            return instance, instance.grade.result
