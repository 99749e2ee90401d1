"""The shipped engines against float32 PyTorch: their agreement and, on a GPU, their speed.

This needs `maculink_models` alone, so it also runs on a training machine.
"""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from benchmarks.chen_baseline import build_eager_fundus_baseline
from benchmarks.motozawa_baseline import build_eager_baseline, extract_volume_crops
from benchmarks.photograph import create_large_photograph
from benchmarks.timing import measure_median_seconds, print_measurement, print_ratio
from maculink_models.arrays import Outputs, Pixels
from maculink_models.fundus.grader import FundusGrader
from maculink_models.fundus.training import evaluation as fundus_evaluation
from maculink_models.oct.grader import OctGrader
from maculink_models.oct.training import evaluation as oct_evaluation
from maculink_models.runtime.bundle import Bundle, open_default_bundle
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import ManifestRow, read_manifest, select_split
from maculink_models.types import BScanGrade, FundusGrade, Kind, get_findings

_IMAGES = ImageLoader()


class Float32Engine:
    """The reference engine: eager PyTorch, with the signature of `open_engine`."""

    def __init__(
        self,
        bundle: Bundle,
        graph: str,
        device: str,
        _threads: int | None,
        load: Callable[[Bundle], nn.Module],
    ) -> None:
        self._network, self._device = load(bundle).get_submodule(graph).to(device), device
        self._output_names = bundle.manifest["graphs"][graph]["outputs"]

    def run(self, images: Pixels) -> Outputs:
        with torch.no_grad():
            outputs = self._network(torch.tensor(images, device=self._device).float())
        arrays = (output.cpu().numpy() for output in outputs)
        return dict(zip(self._output_names, arrays, strict=True))


def grade_bscans(rows: Sequence[ManifestRow], device: str) -> list[BScanGrade]:
    grader = OctGrader(open_default_bundle(Kind.OCT), device)
    scans = map(_IMAGES.load_bscan, rows)
    return [grader.grade(pixels[None], spacing)[0][0] for pixels, spacing in scans]


def grade_photographs(rows: Sequence[ManifestRow], device: str) -> list[FundusGrade]:
    grader = FundusGrader(open_default_bundle(Kind.FUNDUS), device)
    return [grader.grade(_IMAGES.load_photograph(row))[0] for row in rows]


def compare_engines[Grade: (BScanGrade, FundusGrade)](
    grade_images: Callable[[], list[Grade]], urgent_finding: str
) -> list[tuple[Grade, Grade]]:
    """Print how often the findings agree, and return each (shipped, float32) pair of grades."""
    shipped = grade_images()
    with (
        patch("maculink_models.oct.predictors.segmentation.open_engine", Float32Engine),
        patch("maculink_models.fundus.grader.open_engine", Float32Engine),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        pairs = list(zip(shipped, grade_images(), strict=True))
    keys = [tuple(map(_get_present_findings, pair)) for pair in pairs]
    same_count = sum(fast == reference for fast, reference in keys)
    lost_count = sum(urgent_finding in reference - fast for fast, reference in keys)
    print(
        f"{same_count} of {len(pairs)} graded as in float32; {urgent_finding} lost in {lost_count}"
    )
    return pairs


def benchmark_gpu(rows: Sequence[ManifestRow], device: str) -> None:
    """Time a volume and a photograph. The eager baseline keeps PyTorch's default, TF32."""
    scans = [scan for scan in map(_IMAGES.load_bscan, rows) if scan[0].shape == (496, 512)]
    volume = np.stack([scans[index % len(scans)][0] for index in range(49)])
    spacing = scans[0][1]
    grade_volume = partial(OctGrader(open_default_bundle(Kind.OCT), device).grade, volume, spacing)
    run_eager = build_eager_baseline(device)

    seconds = measure_median_seconds(grade_volume)
    network_seconds = measure_median_seconds(
        partial(run_eager, extract_volume_crops(volume, spacing))
    )
    whole_seconds = measure_median_seconds(lambda: run_eager(extract_volume_crops(volume, spacing)))
    print_ratio("A volume", seconds, "the eager networks alone", network_seconds)
    print_ratio("A volume", seconds, "eager, with its cropping", whole_seconds)
    with ThreadPoolExecutor(4) as pool:
        seconds = measure_median_seconds(lambda: list(pool.map(lambda _: grade_volume(), range(8))))
    print_measurement("Four volumes at a time", 8 / seconds, "volumes a second")

    photograph = create_large_photograph()
    grader = FundusGrader(open_default_bundle(Kind.FUNDUS), device)
    seconds = measure_median_seconds(partial(grader.grade, photograph))
    eager_seconds = measure_median_seconds(partial(build_eager_fundus_baseline(device), photograph))
    print_ratio("A photograph", seconds, "eager", eager_seconds)


def _get_present_findings(grade: BScanGrade | FundusGrade) -> set[str]:
    return {key for key, finding in get_findings(grade).items() if finding.present}


def _get_fluid_area(grade: BScanGrade) -> float:
    return grade.areas.irf_mm2 + grade.areas.srf_mm2 if grade.areas else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("oct", type=Path, help="a manifest with a test split")
    parser.add_argument("fundus", type=Path, help="a manifest with a test split")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    bscans = select_split(read_manifest(options.oct, oct_evaluation.LABELS), "test")
    photographs = select_split(read_manifest(options.fundus, fundus_evaluation.LABELS), "test")
    pairs = compare_engines(partial(grade_bscans, bscans, options.device), "fluid")
    areas = np.array([list(map(_get_fluid_area, pair)) for pair in pairs])
    error = abs(areas[:, 0] - areas[:, 1]).sum() / areas[:, 1].sum()
    print_measurement("Absolute error of the fluid area, over all B-scans", 100 * error, "%")
    compare_engines(partial(grade_photographs, photographs, options.device), "wet_amd")
    if options.device != "cpu":
        benchmark_gpu(bscans, options.device)


if __name__ == "__main__":
    main()
