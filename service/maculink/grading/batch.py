"""Grading files without a service, through the same steps as the service."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.dicom.header import read_header
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import Acquisition, GradeStatus, InstanceResult, Urgency
from maculink.domain.triage import triage_single_eye, triage_study
from maculink.grading.graders import Graders, grade_image
from maculink.grading.mask_files import MaskWriter
from maculink.imaging.bscan_export import Region
from maculink.imaging.heidelberg.loader import (
    ExportedScan,
    detect_export_format,
    iter_exported_scans,
)
from maculink.imaging.loader import ImageFileOptions, LoadedImage, RejectedImage, load_image
from maculink.imaging.pixel_data import read_frames
from maculink_models.arrays import Heatmaps, Pixels
from maculink_models.errors import MaculinkError
from maculink_models.images.errors import UnreadableImageError
from maculink_models.runtime.engine import count_usable_cores
from maculink_models.types import Kind

_MAX_CONCURRENT_FILES = 8


@dataclass(frozen=True)
class FileResult:
    """The result of the acquisition that a file holds, or is a part of."""

    path: Path
    acquisition: Acquisition
    urgency: Urgency | None
    """None for a skipped file."""
    explanation: str
    series_id: str | None = None
    """Set if the file holds several scans."""
    mask_path: Path | None = None

    def to_json(self) -> dict[str, object]:
        """Return the object that `maculink grade --json` prints."""
        acquisition = self.acquisition
        grade = acquisition.oct
        optional = {"series": self.series_id, "mask": self.mask_path and str(self.mask_path)}
        return {
            "path": str(self.path),
            "kind": acquisition.kind,
            "eye": acquisition.eye,
            "status": acquisition.status,
            "reason": acquisition.reason,
            "urgency": self.urgency,
            "areds_step": acquisition.areds_step,
            "findings": {
                key: {"present": finding.present, "probability": round(finding.probability, 4)}
                for key, finding in acquisition.findings.items()
            },
            "measurements": asdict(grade.measurements) if grade and grade.measurements else None,
            "measurement_withheld_reason": grade and grade.measurement_withheld_reason,
            "urgency_reason": self.explanation if self.urgency else None,
        } | {key: value for key, value in optional.items() if value is not None}


@dataclass
class _GradedInput:
    """One graded image of an input file."""

    file_index: int
    path: Path
    result: InstanceResult
    heatmaps: Heatmaps
    pixels: Pixels | None = None
    """Kept for the report where `read_frames` would not return the graded pixels."""
    region: Region | None = None
    is_laterality_optional: bool = False
    """An image file has no header that could state its eye."""
    identity: StudyIdentity | None = None
    localizer: LoadedImage | None = None
    series_id: str | None = None


def grade_files(
    files: Sequence[Path],
    graders: Graders,
    *,
    file_options: ImageFileOptions | None = None,
    output_directory: Path | None = None,
    mask_directory: Path | None = None,
    on_graded: Callable[[], None] = lambda: None,
) -> Iterator[FileResult]:
    """Yield a result for each of `files` in order, or one for each scan of an E2E or XML export.

    A study stays in memory only until its last file is graded.

    Args:
        files: As `find_files` returns them.
        graders: The models to grade with.
        file_options: What the JPEG, PNG and TIFF files show.
        output_directory: Where to write the DICOM report of each study.
        mask_directory: Where to write the segmentation masks of each OCT input.
        on_graded: Called after each file.
    """
    mask_writer = (
        MaskWriter(mask_directory, files, graders.bundles[Kind.OCT]) if mask_directory else None
    )
    identities = [_read_study_identity(path) for path in files]
    study_keys = [item.key if item else index for index, item in enumerate(identities)]
    remaining_counts = Counter(study_keys)
    open_studies: defaultdict[Hashable, list[_GradedInput]] = defaultdict(list)
    finished: dict[int, list[FileResult]] = {}
    next_index = 0
    for index, inputs in enumerate(_iter_graded_files(files, graders, file_options)):
        on_graded()
        for item in inputs:
            item.identity = item.identity or identities[index]
            if not output_directory:
                item.pixels = None
                item.heatmaps = item.heatmaps if mask_writer else {}
        key = study_keys[index]
        open_studies[key] += inputs
        remaining_counts[key] -= 1
        if remaining_counts[key]:
            continue
        inputs = open_studies.pop(key)
        # The scans of an export may be of different patients.
        studies = [inputs] if identities[index] else [[item] for item in inputs]
        for study in map(_BatchStudy, studies):
            for file_index, file_result in study.iter_file_results(mask_writer):
                finished.setdefault(file_index, []).append(file_result)
            if output_directory:
                study.write_report(output_directory)
        while next_index in finished:
            yield from finished.pop(next_index)
            next_index += 1


class _BatchStudy:
    """The graded inputs of one study. It is also the `ImageProvider` of the study's report."""

    def __init__(self, inputs: Sequence[_GradedInput]) -> None:
        self._inputs = {item.result.key: item for item in inputs}
        self._results = [item.result for item in inputs]
        self._pixels = {key: item.pixels for key, item in self._inputs.items()}
        for item in inputs:
            if item.localizer:
                key, metadata = f"{item.result.key}-localizer", item.localizer.metadata
                self._results.append(
                    InstanceResult(key, metadata, GradeStatus.SKIPPED, "a localizer")
                )
                self._pixels[key] = item.localizer.pixels

    def read_frames(self, key: str, frames: Sequence[int]) -> Pixels:
        pixels = self._pixels[key]
        return (
            read_frames(self._inputs[key].path, frames) if pixels is None else pixels[list(frames)]
        )

    def read_heatmaps(self, key: str) -> Heatmaps:
        return self._inputs[key].heatmaps

    def iter_file_results(self, mask_writer: MaskWriter | None) -> Iterator[tuple[int, FileResult]]:
        """Yield the index of each input's file and its result, after writing its masks."""
        skipped = [result for result in self._results if result.status is GradeStatus.SKIPPED]
        # Without its UID, an edited copy of another file is not dropped as a duplicate.
        others = [
            replace(result, source=replace(result.source, sop_instance_uid=""))
            for result in self._results
            if result.status is not GradeStatus.SKIPPED
        ]
        acquisitions = [
            *(item for item in assemble_acquisitions(others + skipped) if not _is_skipped(item)),
            *(
                assemble_acquisitions([result])[0]
                for result in skipped
                if result.key in self._inputs
            ),
        ]
        for acquisition in acquisitions:
            inputs = [self._inputs[result.key] for result in acquisition.instances]
            file_result = _triage_acquisition(acquisition, inputs[0])
            for item in inputs:
                mask_path = _write_masks(mask_writer, item, acquisition) if mask_writer else None
                yield (
                    item.file_index,
                    replace(file_result, path=item.path, mask_path=mask_path),
                )

    def write_report(self, output_directory: Path) -> None:
        from maculink.reports.builder import build_report
        from maculink.reports.types import ReportVersion

        if all(result.status is GradeStatus.SKIPPED for result in self._results):
            return
        first = next(iter(self._inputs.values()))
        result = triage_study(assemble_acquisitions(self._results))
        version = ReportVersion(1, datetime.now().astimezone())
        for file in build_report(first.identity or StudyIdentity(""), result, self, version):
            name = f"{first.path.stem[:40]}-{file.role}-{file.reference.sop_instance_uid[-10:]}.dcm"
            (output_directory / name).write_bytes(file.content)


def _is_skipped(acquisition: Acquisition) -> bool:
    return acquisition.status is GradeStatus.SKIPPED


def _triage_acquisition(acquisition: Acquisition, item: _GradedInput) -> FileResult:
    if _is_skipped(acquisition):
        return FileResult(item.path, acquisition, None, acquisition.reason or "", item.series_id)
    if item.is_laterality_optional:
        eye = triage_single_eye([acquisition])
    else:
        [eye] = triage_study([acquisition]).eyes
    explanation = acquisition.reason or eye.reason
    return FileResult(item.path, eye.acquisitions[0], eye.urgency, explanation, item.series_id)


def _iter_graded_files(
    files: Sequence[Path], graders: Graders, file_options: ImageFileOptions | None
) -> Iterator[list[_GradedInput]]:
    """Grade one more file at a time than there are cores, so that decoding overlaps inference."""
    worker_count = min(count_usable_cores() + 1, _MAX_CONCURRENT_FILES)
    with ThreadPoolExecutor(worker_count) as pool:
        pending: deque[Future[list[_GradedInput]]] = deque()
        for index, path in enumerate(files):
            pending.append(pool.submit(_grade_input_file, index, path, graders, file_options))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _grade_input_file(
    index: int, path: Path, graders: Graders, file_options: ImageFileOptions | None
) -> list[_GradedInput]:
    export_format = detect_export_format(path)
    if export_format:
        scans = iter_exported_scans(path, export_format)
    else:
        accepts_captures = file_options is not None and file_options.kind is Kind.FUNDUS
        image = load_image(path, secondary_capture=accepts_captures, file_options=file_options)
        scans = iter([ExportedScan(image)])
    inputs = []
    for number, scan in enumerate(scans):
        image = scan.image
        item = _GradedInput(index, path, *_grade_or_fail(image, f"{index}.{number}", graders))
        item.identity, item.localizer, item.series_id = (
            scan.identity,
            scan.localizer,
            scan.series_id,
        )
        if isinstance(image, LoadedImage) and not image.metadata.sop_class_uid:
            item.pixels, item.region = image.pixels, image.region
            item.is_laterality_optional = not export_format
        inputs.append(item)
    if len(inputs) == 1:
        inputs[0].series_id = None
    return inputs


def _grade_or_fail(
    image: LoadedImage | RejectedImage, key: str, graders: Graders
) -> tuple[InstanceResult, Heatmaps]:
    try:
        return grade_image(image, key, graders)
    except MaculinkError:
        raise
    except Exception as error:  # One file must not abort the remaining ones.
        reason = f"the model could not be run on it ({type(error).__name__})"
        return InstanceResult(key, image.metadata, GradeStatus.FAILED, reason), {}


def _read_study_identity(path: Path) -> StudyIdentity | None:
    try:
        return read_header(path).study
    except UnreadableImageError, OSError:
        return None


def _write_masks(writer: MaskWriter, item: _GradedInput, acquisition: Acquisition) -> Path | None:
    if not item.result.bscans:
        return None
    # The series ID comes from the file, so only its letters and digits go into a file name.
    series_id = "".join(filter(str.isalnum, item.series_id or ""))[:20]
    stem = f"{item.path.stem}-{series_id}" if series_id else item.path.stem
    has_fluid = acquisition.has_finding("fluid") or bool(
        acquisition.oct and acquisition.oct.lone_fluid
    )
    return writer.write_masks(stem, item.result, item.heatmaps, item.region, has_fluid)
