"""Export of a report's DICOM objects as PNG and PDF files, which need no DICOM viewer."""

import io
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from pydicom import dcmread
from pydicom.pixels.utils import iter_pixels

from maculink.dicom.sop_classes import SECONDARY_CAPTURE_CLASSES
from maculink.reports.encapsulated_pdf import extract_pdf
from maculink.reports.sop_instance import SUMMARY_SERIES_INDEX, get_series_index


def save_report_images(contents: Iterable[bytes], output_directory: Path, stem: str) -> list[Path]:
    """Write `<stem>-summary-1.png`, `<stem>-heatmap-1.png` and so on, one for each frame.

    `contents` are the Part 10 files of one report, in any order.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    datasets = [dcmread(io.BytesIO(content)) for content in contents]
    captures = [item for item in datasets if item.SOPClassUID in SECONDARY_CAPTURE_CLASSES]
    counts: Counter[str] = Counter()
    paths = []
    for capture in sorted(captures, key=lambda item: (item.SeriesNumber, item.InstanceNumber)):
        role = "summary" if get_series_index(capture) == SUMMARY_SERIES_INDEX else "heatmap"
        for frame in iter_pixels(capture):
            counts[role] += 1
            paths.append(output_directory / f"{stem}-{role}-{counts[role]}.png")
            Image.fromarray(frame).save(paths[-1], compress_level=3)
    return paths


def save_report_pdf(contents: Iterable[bytes], path: Path) -> list[Path]:
    """Write the last Encapsulated PDF among `contents` to `path`. Return the paths written."""
    documents = [item for item in contents if "EncapsulatedDocument" in dcmread(io.BytesIO(item))]
    if not documents:
        return []
    path.write_bytes(extract_pdf(documents[-1]))
    return [path]
