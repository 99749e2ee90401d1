"""E2E files, HEYEX's database export of any number of series, parsed by eyepy.

An E2E file is a chain of chunks. Each chunk lists records ("folders") that are keyed by patient,
study, series and slice. The chain is followed here, because eyepy's own reader does not bound it.
"""

import math
import mmap
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from construct import ConstructError
from eyepy.core.utils import from_e2e_intensity
from eyepy.io.he import e2e_format
from eyepy.io.he.e2e_format import TypesEnum

from maculink.dicom.metadata import LATERALITY_CODES
from maculink.dicom.parser import MAX_ELEMENTS
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.imaging.heidelberg.series import (
    TRUNCATED_EXPORT,
    HeidelbergSeries,
    build_scan_line,
    to_dicom_date,
)
from maculink_models.arrays import Pixels
from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError
from maculink_models.images.limits import MAX_FRAME_PIXELS
from maculink_models.types import PixelSpacing

MM_PER_DEGREE = 0.2896
"""E2E states positions in degrees. This is HEYEX's scale for an eye of medium length."""

_FIELD_DEGREES = 30
_FIRST_CHUNK_OFFSET, _CHUNK_HEADER_BYTES, _RECORD_HEADER_BYTES = 88, 52, 60
_IMAGE_HEADER = struct.Struct("<4xL4x2L")
"""Image type, rows, columns."""
_LOCALIZER_IMAGE, _BSCAN_IMAGE = 0x02010201, 0x02200201
_CIRCLE_PATTERN = 2
_UNSET = -1


@dataclass(frozen=True)
class _Record:
    type_id: int
    slice_id: int
    content: memoryview

    def parse(self) -> Any:
        try:
            return e2e_format.datacontainer_format.parse(self.content).item
        except ConstructError, TypeError, ValueError, OverflowError:
            raise UnreadableImageError(TRUNCATED_EXPORT) from None

    def read_image_header(self) -> tuple[int, ...]:
        return _IMAGE_HEADER.unpack_from(self.content, _RECORD_HEADER_BYTES)


def list_e2e_series(path: Path) -> list[HeidelbergSeries]:
    """Return the OCT series of an E2E file. Raises `UnreadableImageError` if it is invalid."""
    records: defaultdict[tuple[int, int, int], list[_Record]] = defaultdict(list)
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        total_bytes = 0
        for entry in _iter_directory_entries(data):
            end = entry.start + _RECORD_HEADER_BYTES + entry.size
            total_bytes += entry.size
            if max(end, total_bytes) > len(data):
                raise UnreadableImageError(TRUNCATED_EXPORT)
            record = _Record(int(entry.type), entry.slice_id, memoryview(data)[entry.start : end])
            records[entry.patient_id, entry.study_id, entry.series_id].append(record)
        series = [
            _build_series(str(series_id), items, records.get((patient_id, _UNSET, _UNSET), []))
            for (patient_id, _, series_id), items in sorted(records.items())
        ]
    except ConstructError, struct.error, ValueError:
        raise UnreadableImageError(TRUNCATED_EXPORT) from None
    return [item for item in series if item]


def _iter_directory_entries(data: mmap.mmap) -> Iterator[Any]:
    if data[:4] != b"CMDb":
        raise UnreadableImageError(TRUNCATED_EXPORT)
    offset, entry_count = _FIRST_CHUNK_OFFSET, 0
    while True:
        header = e2e_format.header_format.parse(data[offset : offset + _CHUNK_HEADER_BYTES])
        entry_count += header.num_entries
        if entry_count > MAX_ELEMENTS:
            raise ImageTooLargeError(f"the export has over the limit of {MAX_ELEMENTS:,} records")
        start = offset + _CHUNK_HEADER_BYTES
        directory_format = e2e_format.folderheader_format[header.num_entries]
        entries = directory_format.parse(data[start : start + directory_format.sizeof()])
        # Entries of type 0 pad the last chunk.
        yield from (entry for entry in entries if int(entry.type))
        next_offset = entries[-1].start + _RECORD_HEADER_BYTES + entries[-1].size if entries else 0
        if next_offset <= offset or data[next_offset : next_offset + 3] != b"MDb":
            return
        offset = next_offset


def _build_series(
    series_id: str, records: list[_Record], patient_records: list[_Record]
) -> HeidelbergSeries | None:
    images = [record for record in records if record.type_id == TypesEnum.image]
    bscans = [image for image in images if image.read_image_header()[0] == _BSCAN_IMAGE]
    headers = {
        record.slice_id: record.parse()
        for record in records
        if record.type_id == TypesEnum.bscanmeta
    }
    if not bscans and not headers:
        return None
    shapes = {bscan.read_image_header()[1:] for bscan in bscans}
    declared_count = max((header.n_bscans for header in headers.values()), default=0)
    has_all_headers = all(bscan.slice_id in headers for bscan in bscans)
    if len(shapes) != 1 or len(bscans) < declared_count or not has_all_headers:
        raise UnreadableImageError(TRUNCATED_EXPORT)
    bscans.sort(key=lambda bscan: (headers[bscan.slice_id].aktImage, bscan.slice_id))
    ordered = [headers[bscan.slice_id] for bscan in bscans]
    first, (rows, columns) = ordered[0], shapes.pop()
    width_degrees = math.dist((first.start_x, first.start_y), (first.end_x, first.end_y))
    localizer = _read_localizer(images)
    degrees_per_pixel = _FIELD_DEGREES / (768 if localizer is None else localizer.shape[1])
    # The origin of the coordinates is the center of the localizer.
    coordinates = np.add(
        [(item.start_x, item.start_y, item.end_x, item.end_y) for item in ordered],
        _FIELD_DEGREES / 2,
    )
    laterality = _parse_first(records, TypesEnum.laterality)
    names = [
        _parse_first(records, key) for key in (TypesEnum.examined_structure, TypesEnum.scanpattern)
    ]
    return HeidelbergSeries(
        series_id=series_id,
        identity=_build_identity(patient_records, first.acquisitionTime),
        eye=LATERALITY_CODES.get(laterality.laterality.name) if laterality else None,
        shape=(len(bscans), rows, columns),
        spacing=PixelSpacing(first.scale_y, width_degrees * MM_PER_DEGREE / max(columns, 1)),
        lines=[build_scan_line(line, degrees_per_pixel) for line in coordinates.tolist()],
        is_circle=any(header.scan_pattern == _CIRCLE_PATTERN for header in ordered),
        read_bscans=partial(_read_bscans, bscans),
        localizer=localizer,
        region_description=" ".join(text for name in names if name for text in name.text),
    )


def _parse_first(records: list[_Record], type_id: int) -> Any:
    return next((record.parse() for record in records if record.type_id == type_id), None)


def _read_bscans(records: list[_Record]) -> Pixels:
    return np.stack([from_e2e_intensity(record.parse().data) for record in records])


def _read_localizer(images: list[_Record]) -> Pixels | None:
    for image in images:
        image_type, rows, columns = image.read_image_header()
        if image_type == _LOCALIZER_IMAGE and 0 < rows * columns <= MAX_FRAME_PIXELS:
            return np.asarray(image.parse().data)
    return None


def _build_identity(patient_records: list[_Record], iso_timestamp: str) -> StudyIdentity:
    patient = _parse_first(patient_records, TypesEnum.patient)
    identity = PatientIdentity()
    if patient:
        identity = PatientIdentity(
            patient.patient_id, name=f"{patient.surname}^{patient.firstname}"
        )
    return StudyIdentity("", identity, to_dicom_date(iso_timestamp))
