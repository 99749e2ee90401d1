"""Whole-eye evaluation, through the service's own reading, assembly and triage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from maculink.dicom.header import read_header
from maculink.dicom.metadata import extract_metadata
from maculink.dicom.parser import is_dicom, parse_file
from maculink.domain.results import Acquisition, Eye, GradeStatus
from maculink.domain.summary import EyeSummary
from maculink.domain.triage import triage_single_eye
from maculink.grading.batch import grade_files
from maculink.grading.graders import Graders
from maculink.grading.input_files import find_files
from maculink.imaging.loader import ImageFileOptions
from maculink.quality import queries
from maculink.quality.agreement import Agreement, LabelledEye
from maculink.quality.eye_labels import EyeLabelRow, get_exported_patient, iter_exported_labels
from maculink.site import Site
from maculink.worklist.csv_export import EYE_BY_COLUMN_PREFIX
from maculink_models.images.errors import UnreadableImageError
from maculink_models.training.csv_records import CsvRecord
from maculink_models.types import Kind

type LocatedEye = tuple[str, LabelledEye]
"""An eye, after the location of its first row in the label file."""


def has_whole_eye_rows(directory: Path, records: Iterable[CsvRecord]) -> bool:
    """Return whether a row names a directory, or a DICOM volume with no `frame`."""
    paths = (record.get_path(directory) for record in records if not record.cells.get("frame"))
    return any(path.is_dir() or _count_frames(path) > 1 for path in paths)


def locate_exported_images(site: Site, records: Sequence[CsvRecord]) -> list[EyeLabelRow]:
    """Return the labelled eyes of an export with the paths of their images in `site`.

    Raises `ManifestError` if the site lacks a study's images.
    """
    rows = []
    for record, prefix, reference in iter_exported_labels(records):
        uid = record.cells.get("study_instance_uid", "")
        paths = queries.find_image_paths(site, uid, record.cells.get("patient_id", ""))
        if not paths:
            raise record.build_error(
                f"the site in {site.data_directory.root} holds no images of this study. Give its "
                "--config, or leave out --bundle to score the exported results."
            )
        eye, patient = EYE_BY_COLUMN_PREFIX[prefix], get_exported_patient(record)
        if eye:
            rows.append(EyeLabelRow(record, paths, patient, uid, eye, reference))
    return rows


def iter_graded_eyes(
    rows: Sequence[EyeLabelRow], graders: Graders, on_row_graded: Callable[[], None]
) -> Iterator[LocatedEye]:
    """Grade and triage each eye. Rows of one patient, visit and eye are triaged together.

    Raises `ManifestError` if an eye's rows disagree, or if a row's eye is ambiguous.
    """
    visits: dict[tuple[str, str], list[EyeLabelRow]] = defaultdict(list)
    for row in rows:
        visits[row.patient, row.visit].append(row)
    for visit_rows in visits.values():
        eyes: dict[object, list[tuple[EyeLabelRow, list[Acquisition]]]] = defaultdict(list)
        for row, study_date, acquisitions in _grade_rows(visit_rows, graders):
            eye, acquisitions = _select_eye(row, acquisitions)
            # An image of unknown laterality cannot be joined with another row.
            eyes[(eye, study_date) if eye else row.record.location].append((row, acquisitions))
            on_row_graded()
        yield from map(_triage_rows, eyes.values())


def format_figures(
    eyes: Sequence[LocatedEye], agreements: Sequence[Agreement], models: dict[str, str]
) -> dict[str, object]:
    """Return the content of figures.json. `models` maps bundle names to versions."""
    return {
        "models": models,
        "eyes": len(eyes),
        "patients": len({eye.patient for _, eye in eyes}),
        "agreement": [asdict(agreement) for agreement in agreements],
        "misses": [
            {
                "row": location,
                "eye": eye.eye,
                "urgency": eye.urgency,
                "label_urgency": eye.reference.urgency,
                "missed_findings": eye.missed_findings,
            }
            for location, eye in eyes
            if eye.is_miss
        ],
    }


def _grade_rows(
    rows: Sequence[EyeLabelRow], graders: Graders
) -> Iterator[tuple[EyeLabelRow, str, list[Acquisition]]]:
    """Yield each row with its study date and acquisitions, which may span several rows."""
    row_files = [find_files(row.paths) for row in rows]
    files_by_options: dict[ImageFileOptions | None, dict[Path, None]] = defaultdict(dict)
    for row, files in zip(rows, row_files, strict=True):
        files_by_options[row.file_options] |= dict.fromkeys(files)
    acquisitions: dict[tuple[object, Path], list[Acquisition]] = defaultdict(list)
    for options, paths in files_by_options.items():
        for result in grade_files(list(paths), graders, file_options=options):
            acquisitions[options, result.path].append(result.acquisition)
    for row, files in zip(rows, row_files, strict=True):
        graded = [a for file in files for a in acquisitions[row.file_options, file]]
        yield row, "" if row.visit else _read_study_date(files[0]), graded


def _read_study_date(path: Path) -> str:
    try:
        return read_header(path).study.date
    except UnreadableImageError:
        return ""


def _select_eye(
    row: EyeLabelRow, acquisitions: Sequence[Acquisition]
) -> tuple[Eye | None, list[Acquisition]]:
    """Return the row's eye and its acquisitions: a directory may hold the other eye too."""
    if not row.file_options and not any(a.kind or a.metadata.sop_class_uid for a in acquisitions):
        raise row.record.build_error(
            f"this is not DICOM. For image files, write {' or '.join(Kind)} in a column kind."
        )
    imaged_eyes = {a.eye for a in acquisitions if a.eye and a.status is not GradeStatus.SKIPPED}
    if len(imaged_eyes) > 1 and not row.eye:
        raise row.record.build_error("the images show both eyes. Write R or L in a column eye.")
    if imaged_eyes and row.eye and row.eye not in imaged_eyes:
        raise row.record.build_error(f"eye is {row.eye}, but the images show the other eye.")
    eye = row.eye or next(iter(imaged_eyes), None)
    return eye, [a for a in acquisitions if a.eye in (eye, None)] or list(acquisitions)


def _triage_rows(rows: Sequence[tuple[EyeLabelRow, Sequence[Acquisition]]]) -> LocatedEye:
    first = rows[0][0]
    for row, _ in rows:
        if row.reference != first.reference:
            raise row.record.build_error(
                f"this eye has other labels at {first.record.location}. Label a whole eye alike "
                "in all its rows, or tell its visits apart in a column visit."
            )
    distinct = {id(a): a for _, acquisitions in rows for a in acquisitions}
    summary = EyeSummary.from_result(triage_single_eye(list(distinct.values())))
    return first.record.location, LabelledEye.from_summary(first.patient, summary, first.reference)


def _count_frames(path: Path) -> int:
    try:
        return extract_metadata(parse_file(path)).frames if is_dicom(path) else 1
    except UnreadableImageError, OSError:
        return 1  # The evaluation by image reports the error with its row.
