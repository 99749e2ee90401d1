"""Thickness, false fluid and repeatability of an OCT bundle on volumes, through `maculink grade`.

The two real volumes have no fluid. Repeatability is therefore measured on synthetic wet volumes,
and on stacks of one patient's real B-scans, for which halving the B-scans is not meaningful.
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.oct_accuracy import grade_directory, has_finding, write_opt
from maculink.demo import synthetic_oct
from maculink.demo.scan_patterns import MM_PER_PIXEL, build_raster_lines
from maculink.domain.results import Eye, ScanLine
from maculink_models.arrays import Pixels
from maculink_models.oct.preprocessing import remove_white_border
from maculink_models.oct.training.labels import LABELS
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import read_manifest
from maculink_models.types import SPECTRALIS_AXIAL_MM, PixelSpacing

_SUBFIELDS = {
    "C0": "central",
    **{
        f"{side[0].upper()}{index}": f"{ring}_{side}"
        for index, ring in enumerate(("inner", "outer"), 1)
        for side in ("nasal", "superior", "temporal", "inferior")
    },
}
_SPACING = PixelSpacing(SPECTRALIS_AXIAL_MM, 5.9 / 512)
_STACK_SIZE, _STACK_STEP_MM = 8, 0.25
_PERTURBATIONS: dict[str, Callable[[Pixels], np.ndarray]] = {
    "unchanged": lambda volume: volume,
    "mirrored": lambda volume: volume[:, :, ::-1],
    "gain 0.8": lambda volume: volume * 0.8,
    "gain 1.2": lambda volume: volume * 1.2,
    "noise 10": lambda volume: volume + np.random.default_rng(0).normal(0, 10, volume.shape),
    "half the B-scans": lambda volume: volume[::2],
}


def _read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def print_thickness(manifest: Path, reference: Path, bundle: str) -> None:
    """Compare the ETDRS grid with the device's, and look for fluid at every 1st to 4th B-scan."""
    volumes = defaultdict(list)
    for row in _read_rows(manifest):
        volumes[row["volume"]].append(row)
    with tempfile.TemporaryDirectory() as directory:
        for name, rows in volumes.items():
            pixels = np.stack(
                [np.asarray(Image.open(manifest.parent / row["path"]).convert("L")) for row in rows]
            )
            spacing = PixelSpacing(float(rows[0]["scale_y_mm"]), float(rows[0]["scale_x_mm"]))
            lines = [
                ScanLine(
                    *(
                        (
                            float(row[f"{end}_y"]) / MM_PER_PIXEL,
                            float(row[f"{end}_x"]) / MM_PER_PIXEL,
                        )
                        for end in ("start", "end")
                    )
                )
                for row in rows
            ]
            for subset in (
                slice(start, None, step) for step in range(1, 5) for start in range(step)
            ):
                path = Path(directory) / f"{name}-{subset.start}-{subset.step}.dcm"
                write_opt(
                    path, pixels[subset], spacing, eye=Eye(rows[0]["eye"]), lines=lines[subset]
                )
        results = grade_directory(Path(directory), bundle)
    for name, result in results.items():
        findings = [key for key in result["findings"] if has_finding(result, key)]
        print(f"{name}: {result['urgency']}, {findings}")
    errors = np.array(
        [
            [
                results[f"{row['volume']}-0-1"]["measurements"]["thickness_um"][key]
                - int(row[column])
                for column, key in _SUBFIELDS.items()
            ]
            for row in _read_rows(reference)
        ]
    )
    print(f"Thickness errors in µm for {list(_SUBFIELDS)}:\n{errors}")
    absolute = np.abs(errors)
    print(f"Mean absolute {absolute.mean():.1f}, worst {absolute.max()}, bias {errors.mean():+.1f}")


def _iter_wet_volumes(manifest: Path) -> Iterator[tuple[str, Pixels, float]]:
    """Yield each volume's name, its B-scans and its height in mm."""
    for seed in range(2):
        yield f"synthetic {seed}", synthetic_oct.generate_volume("fluid", 49, seed), 5.9
    stacks = defaultdict(list)
    for row in read_manifest(manifest, LABELS):
        if (
            row.split == "test"
            and row.cells["source"] == "kermany"
            and row.cells["label"] in ("CNV", "DME")
        ):
            pixels, _ = ImageLoader().load_bscan(row)
            if pixels.shape == (496, 512):
                stacks[row.patient].append(remove_white_border(pixels))
    for patient, bscans in stacks.items():
        if len(bscans) >= _STACK_SIZE:
            yield patient, np.stack(bscans[:_STACK_SIZE]), _STACK_STEP_MM * (_STACK_SIZE - 1)


def print_repeatability(manifest: Path, bundle: str) -> None:
    """Print each volume's IRF plus SRF under every perturbation. None is a withheld volume."""
    names = []
    with tempfile.TemporaryDirectory() as directory:
        for name, volume, height_mm in _iter_wet_volumes(manifest):
            names.append(name)
            for index, perturb in enumerate(_PERTURBATIONS.values()):
                pixels = perturb(volume).clip(0, 255).astype(np.uint8)
                if len(pixels) >= _STACK_SIZE:
                    lines = build_raster_lines(len(pixels), 5.9, height_mm)
                    write_opt(
                        Path(directory) / f"{name}-{index}.dcm", pixels, _SPACING, lines=lines
                    )
        results = grade_directory(Path(directory), bundle)
    print(f"Fluid in nL for {list(_PERTURBATIONS)}")
    agreements = []
    for name in names:
        measured = [
            result["measurements"]
            for index in range(len(_PERTURBATIONS))
            if (result := results.get(f"{name}-{index}"))
        ]
        first, *others = totals = [
            values and round(values["irf_nl"] + values["srf_nl"], 1) for values in measured
        ]
        print(f"{name}: {totals}")
        agreements += [
            abs(other - first) <= max(0.1 * first, 5)
            for other in others
            if first and other is not None
        ]
    print(f"{sum(agreements)} of {len(agreements)} repeats are within 10% or 5 nL")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.oct_volumes", description=__doc__)
    parser.add_argument("manifest", type=Path, help="the manifest of B-scans")
    parser.add_argument("volumes", type=Path, help="a CSV file with a row for each frame")
    parser.add_argument("thickness", type=Path, help="a CSV file with the device's own grid")
    parser.add_argument("--bundle", default="oct-default")
    options = parser.parse_args()
    print_thickness(options.volumes, options.thickness, options.bundle)
    print_repeatability(options.manifest, options.bundle)


if __name__ == "__main__":
    main()
