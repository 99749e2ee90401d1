"""The CSV manifest that lists labelled images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from maculink_models.training.csv_records import (
    BINARY_GRADES,
    CsvRecord,
    ManifestError,
    read_csv_records,
)
from maculink_models.types import Kind

__all__ = [
    "BINARY_GRADES",
    "SPLITS",
    "ManifestError",
    "ManifestRow",
    "parse_split",
    "read_manifest",
    "select_split",
]

SPLITS = ("train", "val", "test", "external")
_SPLIT_SPELLINGS = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}


@dataclass(frozen=True, kw_only=True)
class ManifestRow(CsvRecord):
    """One labelled image."""

    path: Path
    patient: str
    """Never blank: a row with no patient counts as a patient of its own."""
    split: str
    labels: Mapping[str, int | None]
    """None is unknown, not 0."""
    mask_path: Path | None = None


def read_manifest(
    path: Path, labels: Mapping[str, range], kind: Kind | None = None
) -> list[ManifestRow]:
    """Read and check a manifest. `labels` gives the grades that each label column may hold.

    A label column that is absent is unknown in every row, but at least one must be present. Rows
    whose `kind` cell names another modality than `kind` are left out. Raises `ManifestError`,
    which names the row, for an invalid cell, a missing file, or a patient in two splits.
    """
    header, records = read_csv_records(path)
    missing = [name for name in ("patient", "split") if name not in header]
    if not any(name in header for name in labels):
        missing.append(" or ".join(labels))
    if missing:
        raise ManifestError(f"{path} lacks a column named {', and one named '.join(missing)}.")
    other_kinds = [other.value for other in Kind if kind and other is not kind]
    rows = [
        _parse_row(path, record, labels)
        for record in records
        if record.cells.get("kind", "").casefold() not in other_kinds
    ]
    if not rows:
        raise ManifestError(f"{path} lists no {f'{kind} ' if kind else ''}images below its header.")
    _reject_split_leakage(rows)
    return rows


def select_split(rows: Sequence[ManifestRow], split: str) -> list[ManifestRow]:
    """Return the rows of `split`. Raises `ManifestError` if there are none."""
    selected = [row for row in rows if row.split == split]
    if not selected:
        present = ", ".join(sorted({row.split for row in rows}))
        raise ManifestError(f"The manifest has no row whose split is {split}, only {present}.")
    return selected


def parse_split(record: CsvRecord) -> str:
    """Return the split of `record`. Raises `ManifestError` unless it is one of `SPLITS`."""
    text = record.cells["split"]
    split = _SPLIT_SPELLINGS.get(text.casefold(), text.casefold())
    if split not in SPLITS:
        raise record.build_error(f"split is {text!r}. Use {', '.join(SPLITS)}.")
    return split


def _parse_row(manifest: Path, record: CsvRecord, labels: Mapping[str, range]) -> ManifestRow:
    split, path, cells = parse_split(record), record.get_path(manifest.parent), record.cells
    if not path.is_file():
        raise record.build_error(
            f"there is no file {cells['path']!r}. Paths start at the manifest's directory."
        )
    return ManifestRow(
        record.location,
        cells,
        path=path,
        patient=cells["patient"].casefold() or f"unknown, {cells['path']}",
        split=split,
        labels={name: record.get_label(name, scale) for name, scale in labels.items()},
        mask_path=record.get_path(manifest.parent, "mask") if cells.get("mask") else None,
    )


def _reject_split_leakage(rows: Sequence[ManifestRow]) -> None:
    patients: dict[str, ManifestRow] = {}
    files: dict[Path, ManifestRow] = {}
    for row in rows:
        for subject, first in (
            ("file", files.setdefault(row.path.resolve(), row)),
            ("patient", patients.setdefault(row.patient, row)),
        ):
            if first.split != row.split:
                raise row.build_error(
                    f"this {subject} is in {row.split} here and in {first.split} at "
                    f"{first.location.rpartition(', ')[2]}. Keep each patient in one split, or the "
                    "metrics will be too optimistic."
                )
