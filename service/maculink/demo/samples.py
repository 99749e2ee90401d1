"""The studies that the demo sends. Every patient is fictitious."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import zip_longest
from pathlib import Path

import numpy as np
from pydicom import Dataset

from maculink.demo import datasets, synthetic_oct
from maculink.demo.scan_patterns import build_radial_lines, build_raster_lines
from maculink.dicom.metadata import LATERALITY_CODES, has_retinal_scale
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye, ScanLine, Urgency
from maculink.grading.warm_up import load_sample_photograph
from maculink.imaging.training_images import read_training_image
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import BINARY_GRADES, ManifestRow, read_manifest
from maculink_models.types import PixelSpacing

LATEST_VISIT_DATE = date(2026, 1, 12)

_LABELS = ("amd", "fluid", "wet_amd", "other_disease")
_RASTER_LINES = build_raster_lines(25)
_TREATED_VISITS = (
    (24, 1.0, "fluid at referral", Urgency.URGENT),
    (20, 0.8, "less fluid after one injection", Urgency.REVIEW),
    (16, 0.6, "less again after two", Urgency.REVIEW),
    (12, 0.0, "dry after three", Urgency.ROUTINE),
    (0, 0.7, "fluid again after a 12-week interval", Urgency.URGENT),
)
"""Weeks before the latest visit, the relative amount of fluid, a description, and the urgency."""


@dataclass(frozen=True)
class SampleStudy:
    identity: StudyIdentity
    description: str
    datasets: tuple[Dataset, ...]
    expected_urgency: Urgency | None = None
    """What the sample was generated to show. Only tests use it."""
    visit_index: int = 0
    """A study is sent after those with a lower index have been reported and treated."""
    injected_eye: Eye | None = None
    """After this visit, a clinician acknowledges the study and injects this eye."""


def build_sample_studies() -> list[SampleStudy]:
    """Return studies with each urgency, a patient's earlier visit before the later one."""
    anna = PatientIdentity("SAMPLE-1", "DEMO", "Sample^Anna", "19450302", "F")
    bjorn = PatientIdentity("SAMPLE-2", "DEMO", "Sample^Björn", "19381127", "M")
    clara = PatientIdentity("SAMPLE-3", "DEMO", "Sample^Clara", "19560819", "F")
    david = PatientIdentity("SAMPLE-4", "DEMO", "Sample^David", "19610405", "M")
    earlier = _create_study(anna, weeks_earlier=26)
    later, partial, normal, photographed = map(_create_study, (anna, bjorn, clara, david))
    _, partial_volume = _build_scan(partial, Eye.LEFT, "normal", 3, _RASTER_LINES[:10])
    return [
        SampleStudy(
            earlier,
            "Synthetic OCT volume with drusen, right eye",
            _build_scan(earlier, Eye.RIGHT, "drusen", seed=1),
            Urgency.ROUTINE,
        ),
        SampleStudy(
            later,
            "Six months later: fluid in the right eye and drusen in the left",
            _build_scan(later, Eye.RIGHT, "fluid", seed=1)
            + _build_scan(later, Eye.LEFT, "drusen", seed=2),
            Urgency.URGENT,
        ),
        SampleStudy(
            partial,
            "Synthetic OCT volume of which only 10 B-scans in 25 arrive, left eye",
            tuple(datasets.split_into_instances(partial_volume)),
            Urgency.REVIEW,
        ),
        SampleStudy(
            normal,
            "Synthetic radial OCT with no lesion, right eye",
            _build_scan(normal, Eye.RIGHT, "normal", seed=4, lines=build_radial_lines(6)),
            Urgency.NONE,
        ),
        SampleStudy(
            photographed,
            "A public-domain photograph of a left retina",
            (datasets.build_photograph(load_sample_photograph(), photographed, Eye.LEFT),),
            Urgency.NONE,
        ),
    ]


def build_treated_eye_studies() -> list[SampleStudy]:
    """Return five visits of one eye under anti-VEGF treatment, oldest first."""
    erik = PatientIdentity("SAMPLE-5", "DEMO", "Sample^Erik", "19420614", "M")
    samples = []
    for index, (weeks_earlier, fluid_scale, description, urgency) in enumerate(_TREATED_VISITS):
        study = _create_study(erik, weeks_earlier)
        samples.append(
            SampleStudy(
                study,
                f"Treated right eye, visit {index + 1} of {len(_TREATED_VISITS)}: {description}",
                _build_scan(study, Eye.RIGHT, "fluid", seed=5, fluid_scale=fluid_scale),
                urgency,
                visit_index=index,
                injected_eye=Eye.RIGHT if weeks_earlier else None,
            )
        )
    return samples


def build_manifest_studies(manifest: Path, limit: int = 8) -> list[SampleStudy]:
    """Return a study for each of `limit` images, from the `test` split if there is one.

    The images alternate between the manifest's combinations of labels.
    """
    rows = read_manifest(manifest, dict.fromkeys(_LABELS, BINARY_GRADES))
    rows_by_labels: dict[tuple[int | None, ...], list[ManifestRow]] = {}
    for row in [row for row in rows if row.split == "test"] or rows:
        rows_by_labels.setdefault(tuple(row.labels.values()), []).append(row)
    interleaved = [row for group in zip_longest(*rows_by_labels.values()) for row in group if row]
    return list(_iter_row_studies(interleaved[:limit]))


def _iter_row_studies(rows: list[ManifestRow]) -> Iterator[SampleStudy]:
    loader = ImageLoader(read_training_image)
    for number, row in enumerate(rows, 1):
        study = _create_study(PatientIdentity(f"IMAGE-{number}", "DEMO", f"Image^{number}"))
        laterality = row.cells.get("eye", "").upper()
        if (eye := LATERALITY_CODES.get(laterality or "R")) is None:
            raise row.build_error(f"eye is {row.cells['eye']!r}. Write R or L, or leave it blank.")
        if "fluid" in row.cells or "scan_width_mm" in row.cells:
            bscan, spacing = loader.load_bscan(row)
            width_mm = spacing.lateral_mm * bscan.shape[1]
            dataset = datasets.build_spectralis_opt(bscan, study, eye, width_mm=width_mm)
            if row.cells.get("axial_mm"):
                _set_scanner(dataset, row.cells.get("device", ""), spacing.axial_mm)
        else:
            photograph = loader.load_photograph(row)
            dataset = datasets.build_photograph(photograph, study, eye, lossless=True)
        present = ", ".join(name for name, label in row.labels.items() if label)
        absent = "labelled: no finding" if 0 in row.labels.values() else "not labelled"
        labels = f"labelled: {present}" if present else absent
        note = "" if laterality else ", sent as a right eye"
        yield SampleStudy(study, f"{row.path.name} ({labels}){note}", (dataset,))


def _set_scanner(opt: Dataset, device: str, axial_mm: float) -> None:
    """Replace the Spectralis header values of `opt` with those of a manifest row."""
    [measures] = opt.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    measures.PixelSpacing = [round(axial_mm, 6), measures.PixelSpacing[1]]
    if "spectralis" not in device.casefold() and not has_retinal_scale(PixelSpacing(axial_mm, 0)):
        opt.Manufacturer = opt.ManufacturerModelName = device


def _create_study(patient: PatientIdentity, weeks_earlier: int = 0) -> StudyIdentity:
    visit_date = LATEST_VISIT_DATE - timedelta(weeks=weeks_earlier)
    return datasets.create_study(patient, f"{visit_date:%Y%m%d}")


def _build_scan(
    study: StudyIdentity,
    eye: Eye,
    condition: synthetic_oct.Condition,
    seed: int,
    lines: Sequence[ScanLine] = _RASTER_LINES,
    fluid_scale: float = 1,
) -> tuple[Dataset, ...]:
    """Return the localizer and the OPT instance of a synthetic scan."""
    is_left = eye is Eye.LEFT
    bscans = synthetic_oct.generate_volume(
        condition, seed=seed, lines=lines, fluid_scale=fluid_scale
    )
    bscans = np.flip(bscans, axis=2) if is_left else bscans
    infrared = synthetic_oct.generate_localizer(seed, is_left=is_left)
    localizer = datasets.build_spectralis_localizer(infrared, study, eye)
    scan = datasets.build_spectralis_opt(bscans, study, eye, lines=lines, localizer=localizer)
    return localizer, scan
