"""Grading one instance. Live intake, `grade`, the demo and re-grading all use this module."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from maculink.dicom.metadata import get_default_spacing
from maculink.dicom.sop_classes import SECONDARY_CAPTURE_CLASSES
from maculink.domain.results import GradeStatus, InstanceResult, ModelVersion
from maculink.grading.warm_up import generate_warmup_bscan, load_sample_photograph
from maculink.imaging.color_space import COLOR_SPACE_ERROR, has_retinal_colors
from maculink.imaging.loader import LoadedImage, RejectedImage, load_image
from maculink_models.arrays import Heatmaps
from maculink_models.fundus.grader import FundusGrader
from maculink_models.fundus.quality import RejectionReason
from maculink_models.oct.grader import OctGrader
from maculink_models.runtime.bundle import Bundle
from maculink_models.types import FundusGrade, Kind, get_findings

type GradedInstance = tuple[InstanceResult, Heatmaps]

_NOT_PHOTOGRAPH_REASONS = (
    RejectionReason.SCREENSHOT,
    RejectionReason.NOT_RETINA,
    RejectionReason.GREY,
)


class InstanceGrader(Protocol):
    """Grades the instances of one modality with one bundle. Implementations are thread-safe."""

    def grade(self, image: LoadedImage, key: str) -> GradedInstance:
        """Return the result of `image`, identified by `key`, and its heatmaps."""

    def warm_up(self) -> None:
        """Run one inference on a sample image."""


class OctInstanceGrader:
    """Grades each B-scan of an instance. `acquisitions.assembly` aggregates the grades."""

    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        self._bundle = bundle
        self._grader = OctGrader(bundle, device, threads)

    def grade(self, image: LoadedImage, key: str) -> GradedInstance:
        metadata = image.metadata
        assert metadata.spacing
        bscans, heatmaps = self._grader.grade(image.pixels, metadata.spacing)
        reason = bscans[0].unusable if all(bscan.unusable for bscan in bscans) else None
        result = _build_result(key, image, self._bundle, reason)
        is_checked = self._bundle.is_checked_on(metadata.manufacturer, metadata.model)
        return replace(result, bscans=bscans, device_checked=is_checked), heatmaps

    def warm_up(self) -> None:
        bscans = generate_warmup_bscan()
        self._grader.grade(bscans, get_default_spacing(bscans.shape[-1]))


class FundusInstanceGrader:
    """Grades one color photograph."""

    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        self._bundle = bundle
        self._grader = FundusGrader(bundle, device, threads)

    def grade(self, image: LoadedImage, key: str) -> GradedInstance:
        grade, heatmaps = self._grader.grade(image.pixels[0])
        # Secondary Capture holds both photographs and screenshots; only the pixels differ.
        is_capture = image.metadata.sop_class_uid in SECONDARY_CAPTURE_CLASSES
        if is_capture and grade.unusable in _NOT_PHOTOGRAPH_REASONS:
            metadata = replace(image.metadata, kind=None)
            return InstanceResult(key, metadata, GradeStatus.SKIPPED, grade.unusable), {}
        if not has_retinal_colors(image.pixels[0]):
            grade, heatmaps = FundusGrade(unusable=COLOR_SPACE_ERROR), {}
        result = _build_result(key, image, self._bundle, grade.unusable)
        return replace(result, photograph=grade), heatmaps

    def warm_up(self) -> None:
        self._grader.grade(load_sample_photograph())


_GRADER_FACTORIES: dict[Kind, Callable[[Bundle, str, int | None], InstanceGrader]] = {
    Kind.OCT: OctInstanceGrader,
    Kind.FUNDUS: FundusInstanceGrader,
}


class Graders:
    """The grader of each modality, loaded on first use. Thread-safe."""

    def __init__(
        self, bundles: Mapping[Kind, Bundle], device: str = "cpu", threads: int | None = None
    ) -> None:
        self.bundles = dict(bundles)
        self._device, self._threads = device, threads
        self._locks = {kind: threading.Lock() for kind in self.bundles}
        self._graders: dict[Kind, InstanceGrader] = {}

    def get_grader(self, kind: Kind) -> InstanceGrader:
        """Return the grader for `kind`. Raises `KeyError` if there is no bundle of that kind."""
        with self._locks[kind]:
            if kind not in self._graders:
                factory = _GRADER_FACTORIES[kind]
                self._graders[kind] = factory(self.bundles[kind], self._device, self._threads)
            return self._graders[kind]

    def warm_up(self) -> None:
        """Load and run every model, so that a defective bundle or device fails at start-up."""
        for kind in self.bundles:
            self.get_grader(kind).warm_up()


def grade_file(
    path: Path, key: str, graders: Graders, *, secondary_capture: bool = False
) -> GradedInstance:
    """Load and grade the DICOM file at `path`.

    An invalid file gives a failed or skipped result. Only errors of the model or its device are
    raised.
    """
    return grade_image(load_image(path, secondary_capture=secondary_capture), key, graders)


def grade_image(image: LoadedImage | RejectedImage, key: str, graders: Graders) -> GradedInstance:
    """Return the result of `image`, identified by `key`, and its heatmaps."""
    metadata = image.metadata
    if isinstance(image, RejectedImage):
        return InstanceResult(key, metadata, image.status, image.reason), {}
    if metadata.kind is None or metadata.kind not in graders.bundles:
        reason = f"there is no {metadata.kind} model"
        return InstanceResult(key, metadata, GradeStatus.FAILED, reason), {}
    result, heatmaps = graders.get_grader(metadata.kind).grade(image, key)
    # Half precision can overflow, and a NaN would pass no threshold and so read as "not found".
    if not _has_finite_probabilities(result):
        return InstanceResult(key, metadata, GradeStatus.FAILED, "the model gave no number"), {}
    return result, heatmaps


def _build_result(
    key: str, image: LoadedImage, bundle: Bundle, unusable_reason: str | None
) -> InstanceResult:
    status = GradeStatus.UNGRADABLE if unusable_reason else GradeStatus.GRADED
    model = ModelVersion(bundle.name, bundle.version)
    return InstanceResult(key, image.metadata, status, unusable_reason, model)


def _has_finite_probabilities(result: InstanceResult) -> bool:
    return all(
        math.isfinite(finding.probability)
        for grade in (*result.bscans, result.photograph)
        if grade
        for finding in get_findings(grade).values()
    )
