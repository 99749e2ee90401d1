"""Accuracy of an OCT bundle on the public `test` and `external` scans, through `maculink grade`.

Each B-scan is written as a DICOM line scan with its own scale. Shares are weighted by patient, and
a rejected scan counts as wrong. The manifest needs the columns that `labels/oct_merge.py` adds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maculink_models.arrays import Pixels
from maculink_models.oct.training.labels import LABELS, derive_labels
from maculink_models.oct.training.masks import FLUID_VALUES, load_mask
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import ManifestRow, read_manifest
from maculink_models.training.split_metrics import MaskCase, compute_mask_metrics
from maculink_models.types import PixelSpacing

type Result = Mapping[str, Any]
type Case = tuple[ManifestRow, Result]

_MANUFACTURERS = {"Spectralis": "Heidelberg Engineering", "Cirrus": "Carl Zeiss Meditec"}
_OTHER_DISEASES = ("ERM", "LH", "MH", "RAO", "RVO", "VMT", "CSR")


def write_opt(
    path: Path, bscans: Pixels, spacing: PixelSpacing, device: str = "Spectralis", **options: Any
) -> None:
    """Write (n, rows, columns) B-scans as one OPT instance of a study of their own."""
    from maculink.demo import datasets

    width_mm = spacing.lateral_mm * bscans.shape[-1]
    opt = datasets.build_spectralis_opt(
        bscans, datasets.create_study(), width_mm=width_mm, **options
    )
    measures = opt.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.PixelSpacing = [round(spacing.axial_mm, 6), round(spacing.lateral_mm, 6)]
    opt.Manufacturer, opt.ManufacturerModelName = _MANUFACTURERS.get(device, device), device
    datasets.save_dataset(opt, path)


def grade_directory(directory: Path, bundle: str, *options: str) -> dict[str, Result]:
    """Run `maculink grade`, and return its JSON lines by file stem."""
    command = [
        sys.executable,
        "-m",
        "maculink",
        "grade",
        str(directory),
        "--json",
        "--bundle",
        bundle,
    ]
    lines = subprocess.check_output([*command, *options], text=True).splitlines()
    return {Path(result["path"]).stem: result for result in map(json.loads, lines)}


def has_finding(result: Result, *names: str) -> bool:
    """Return whether any of `names` is present, or any finding at all if none is named."""
    findings = result["findings"]
    return any(findings[name]["present"] for name in names or findings if name in findings)


def _print_share(title: str, cases: Iterable[Case], is_counted: Callable[[Result], bool]) -> None:
    by_patient = defaultdict(list)
    for row, result in cases:
        by_patient[row.patient].append(is_counted(result))
    if by_patient:
        share = np.mean([np.mean(values) for values in by_patient.values()])
        scan_count = sum(map(len, by_patient.values()))
        print(f"{title}: {share:.1%} ({scan_count} scans, {len(by_patient)} patients)")


def _print_findings(cases: Sequence[Case], reference: Sequence[Case]) -> None:
    def print_by_source(
        title: str,
        labels: Sequence[str],
        is_counted: Callable[[Result], bool],
        sources: Sequence[str] = (),
    ) -> None:
        selected = [
            case
            for case in cases
            if case[0].cells["label"] in labels
            and (not sources or case[0].cells["source"] in sources)
        ]
        _print_share(title, selected, is_counted)
        for source in sorted({row.cells["source"] for row, _ in selected}):
            _print_share(
                f"  {source}",
                (case for case in selected if case[0].cells["source"] == source),
                is_counted,
            )

    def is_false_positive(result: Result, *names: str) -> bool:
        return result["status"] != "graded" or has_finding(result, *names)

    def has_fluid(result: Result) -> bool:
        return has_finding(result, "fluid")

    makes = ("kermany", "octdl", "octid", "duke_farsiu2014")
    dry = [
        case
        for case in cases
        if (case[0].cells["source"], case[0].cells["label"])
        in {("octdl", "DRUSEN"), ("duke_farsiu2014", "AMD")}
    ]
    _print_share(
        "Fluid in drusen-only eyes (OCTDL, Farsiu)",
        dry,
        lambda result: is_false_positive(result, "fluid"),
    )
    print_by_source(
        "Fluid in drusen", ["DRUSEN"], lambda result: is_false_positive(result, "fluid")
    )
    print_by_source("Fluid in DME", ["DME"], has_fluid)
    print_by_source(
        "Fluid in eyes without DME", ["NO_DME"], lambda result: is_false_positive(result, "fluid")
    )
    for name, splits in (("val and test", ("val", "test")), ("test", ("test",))):
        selected = [
            (derive_labels(row).get("fluid"), (row, result))
            for row, result in reference
            if row.split in splits
        ]
        _print_share(
            f"CNV reference, {name}: sensitivity",
            (case for truth, case in selected if truth == 1),
            has_fluid,
        )
        _print_share(
            f"CNV reference, {name}: specificity",
            (case for truth, case in selected if truth == 0),
            lambda result: not is_false_positive(result, "fluid"),
        )
    print_by_source(
        "CNV with fluid or wet_amd", ["CNV"], lambda result: has_finding(result, "fluid", "wet_amd")
    )
    print_by_source(
        "AMD found",
        ["CNV", "CNV_SUSPECTED", "DRUSEN", "AMD"],
        lambda result: has_finding(result, "amd"),
        makes,
    )
    print_by_source("Normal with any finding", ["NORMAL"], is_false_positive)
    print_by_source(
        "Other disease flagged",
        _OTHER_DISEASES,
        lambda result: has_finding(result, "fluid", "wet_amd", "other_disease"),
    )
    print_by_source(
        "CNV with a measurement", ["CNV"], lambda result: bool(result.get("measurements"))
    )


def _print_mask_metrics(rows: Sequence[ManifestRow], directory: Path) -> None:
    cases = []
    for index, row in enumerate(rows):
        if row.mask_path:
            pixels, spacing = ImageLoader().load_bscan(row)
            truth = np.isin(np.asarray(load_mask(row, pixels.shape)), FLUID_VALUES)
            path = directory / f"{index}.tif"
            predicted = np.isin(np.asarray(Image.open(path)) if path.exists() else 0, FLUID_VALUES)
            regions = (truth, predicted, truth & predicted)
            cases.append(
                MaskCase(
                    *(region.sum() * spacing.axial_mm * spacing.lateral_mm for region in regions)
                )
            )
    if cases:
        print("Fluid masks:", compute_mask_metrics(cases))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.oct_accuracy", description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--bundle", default="oct-default")
    options = parser.parse_args()

    def is_reference(row: ManifestRow) -> bool:
        return row.split != "train" and (row.labels["irf"], row.labels["srf"]) != (None, None)

    held_out = ("test", "external")
    rows = [
        row
        for row in read_manifest(options.manifest, LABELS)
        if row.split in held_out or is_reference(row)
    ]
    with tempfile.TemporaryDirectory() as scans, tempfile.TemporaryDirectory() as masks:
        for index, row in enumerate(rows):
            pixels, spacing = ImageLoader().load_bscan(row)
            # Noor's scans were cropped to the retina. The device gives 496 rows.
            padding = max(496 - len(pixels), 0) * (row.cells["source"] == "noor_rasti2018")
            pixels = np.pad(pixels, ((padding // 2, padding - padding // 2), (0, 0)))
            write_opt(Path(scans) / f"{index}.dcm", pixels[None], spacing, row.cells["device"])
        results = grade_directory(Path(scans), options.bundle, "--masks", masks)
        cases = [(row, results[str(index)]) for index, row in enumerate(rows)]
        _print_findings(
            [case for case in cases if case[0].split in held_out],
            [case for case in cases if is_reference(case[0])],
        )
        _print_mask_metrics(rows, Path(masks))


if __name__ == "__main__":
    main()
