"""Files of whole-eye labels: a list of image paths, or the CSV that `maculink export` writes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from maculink.dicom.metadata import LATERALITY_CODES
from maculink.domain.findings import FINDING_LABELS
from maculink.domain.reference_reads import LabelSource, ReferenceRead
from maculink.domain.results import Eye, Urgency
from maculink.domain.summary import UNKNOWN_DEVICE, DeviceResult
from maculink.imaging.loader import ImageFileOptions
from maculink.quality.agreement import LabelledEye
from maculink.worklist.csv_export import EYE_BY_COLUMN_PREFIX
from maculink_models.training.csv_records import CsvRecord, ManifestError, read_csv_records
from maculink_models.training.manifest import parse_split
from maculink_models.types import Finding, Kind

EXPORT_KEY_COLUMN = "machine_urgency"
"""A column that only the export has."""

_HELD_OUT_SPLITS = {"test", "external"}
_EYE_SPELLINGS = LATERALITY_CODES | {eye.name: eye for eye in Eye}


@dataclass(frozen=True)
class EyeLabelRow:
    """Images of one eye, and the labels of that whole eye."""

    record: CsvRecord
    paths: Sequence[Path]
    """Files or directories."""
    patient: str
    visit: str
    eye: Eye | None
    """None: the images name it."""
    reference: ReferenceRead
    file_options: ImageFileOptions | None = None


def read_label_records(path: Path) -> tuple[list[str], list[CsvRecord]]:
    """Return the columns and rows of either type of file. Raises `ManifestError`."""
    header, records = read_csv_records(path, ("path", EXPORT_KEY_COLUMN))
    return header, list(records)


def parse_eye_label_rows(
    path: Path, records: Sequence[CsvRecord], splits: Sequence[str]
) -> list[EyeLabelRow]:
    """Parse the rows of `splits` in a list of image paths.

    With no `splits`, a file that has a `split` column gives `test` and `external`.
    Raises `ManifestError`.
    """
    if not records:
        raise ManifestError(f"{path} lists no images below its header.")
    columns = records[0].cells.keys()
    if not columns & {"urgency", *FINDING_LABELS}:
        raise ManifestError(f"{path} lacks a column named urgency, {', '.join(FINDING_LABELS)}.")
    if "split" in columns:
        selected = set(splits) or _HELD_OUT_SPLITS
        records = [record for record in records if parse_split(record) in selected]
        if not records:
            raise ManifestError(
                f"{path} has no row whose split is {' or '.join(sorted(selected))}."
            )
    return [_parse_eye_label_row(path.parent, record) for record in records]


def iter_exported_labels(
    records: Iterable[CsvRecord],
) -> Iterator[tuple[CsvRecord, str, ReferenceRead]]:
    """Iterate over the labelled eyes of an export as (row, column prefix, labels).

    Withdrawn studies are left out. Of several rows for an eye of a study, the last counts.
    """
    latest = {}
    for record in records:
        for prefix in () if record.get_label("withdrawn") else EYE_BY_COLUMN_PREFIX:
            reference = _parse_reference(record, f"{prefix}_label_")
            if reference.has_disease is not None and record.cells.get(f"{prefix}_urgency"):
                key = record.cells.get("study_instance_uid"), get_exported_patient(record), prefix
                latest[key] = record, prefix, reference
    return iter(latest.values())


def get_exported_patient(record: CsvRecord) -> str:
    """Return a key that is equal for one patient's rows of an export."""
    cells = record.cells
    identity = (cells.get(name, "") for name in ("patient_id", "issuer", "birth_date"))
    return (
        "|".join(identity)
        if cells.get("patient_id")
        else cells.get("study_instance_uid", record.location)
    )


def parse_exported_eye(record: CsvRecord, prefix: str, reference: ReferenceRead) -> LabelledEye:
    """Return the machine's result that an export's row holds for the eye `prefix`."""
    labels = {key: record.get_label(f"{prefix}_{key}") for key in FINDING_LABELS}
    presence = {key: bool(label) for key, label in labels.items() if label is not None}
    findings = {key: Finding(present, float(present)) for key, present in presence.items()}
    name = record.cells.get(f"{prefix}_devices") or UNKNOWN_DEVICE
    urgency = _parse_urgency(record, f"{prefix}_urgency")
    assert urgency
    return LabelledEye(
        get_exported_patient(record),
        EYE_BY_COLUMN_PREFIX[prefix],
        urgency,
        presence,
        (DeviceResult(None, name, bool(findings), findings, None),),
        reference,
    )


def _parse_eye_label_row(directory: Path, record: CsvRecord) -> EyeLabelRow:
    cells, path = record.cells, record.get_path(directory)
    if not cells["path"] or not path.exists():
        raise record.build_error(
            f"there is no file {cells['path']!r}. Paths start at the label file's directory."
        )
    eye_text = cells.get("eye", "")
    if eye_text and eye_text.upper() not in _EYE_SPELLINGS:
        raise record.build_error(f"eye is {eye_text!r}. Write R or L, or leave it blank.")
    eye = _EYE_SPELLINGS.get(eye_text.upper())
    kind_text, width_mm = cells.get("kind", "").casefold(), record.get_number("scan_width_mm")
    if kind_text and kind_text not in Kind:
        raise record.build_error(f"kind is {cells['kind']!r}. Write oct or fundus.")
    kind = Kind(kind_text) if kind_text else Kind.OCT if width_mm else None
    return EyeLabelRow(
        record,
        (path,),
        cells.get("patient", "").casefold() or f"unknown, {cells['path']}",
        cells.get("visit", ""),
        eye,
        _parse_reference(record, ""),
        ImageFileOptions(kind, eye, width_mm) if kind else None,
    )


def _parse_reference(record: CsvRecord, prefix: str) -> ReferenceRead:
    labels = {key: record.get_label(prefix + key) for key in FINDING_LABELS}
    findings = {key: bool(label) for key, label in labels.items() if label is not None}
    return ReferenceRead(LabelSource.FILE, _parse_urgency(record, f"{prefix}urgency"), findings)


def _parse_urgency(record: CsvRecord, column: str) -> Urgency | None:
    text = record.cells.get(column, "")
    if text and text.casefold() not in Urgency:
        raise record.build_error(f"{column} is {text!r}. Write {', '.join(Urgency)}, or blank.")
    return Urgency(text.casefold()) if text else None
