"""Pixels to findings, masks and measurements, against the papers' pipelines and a U-Net."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pydicom import Dataset

from benchmarks.chen_baseline import build_eager_fundus_baseline
from benchmarks.inputs import Inputs
from benchmarks.motozawa_baseline import build_eager_baseline, extract_volume_crops
from benchmarks.timing import (
    measure_median_seconds,
    measure_seconds,
    print_measurement,
    print_ratio,
)
from benchmarks.unet_baseline import build_unet_baseline
from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.demo.datasets import save_dataset
from maculink.dicom.metadata import get_default_spacing
from maculink.domain.results import Acquisition
from maculink.grading.graders import Graders, grade_image
from maculink.imaging.loader import load_image
from maculink_models.runtime.bundle import open_default_bundle
from maculink_models.types import Kind


def benchmark_grading(inputs: Inputs, directory: Path) -> None:
    """Time the service's grading of decoded pixels."""
    graders = Graders({kind: open_default_bundle(kind) for kind in Kind})

    def prepare_grading(dataset: Dataset) -> Callable[[], list[Acquisition]]:
        image = load_image(save_dataset(dataset, directory / "image.dcm"))
        return lambda: list(assemble_acquisitions([grade_image(image, "0", graders)[0]]))

    grade_volume = prepare_grading(inputs.create_scan())
    (acquisition,) = grade_volume()
    assert acquisition.oct
    print(f"Measurements: {acquisition.oct.measurement_withheld_reason or 'given'}")
    seconds = measure_median_seconds(grade_volume, runs=9)
    crops = extract_volume_crops(inputs.volume, get_default_spacing(inputs.volume.shape[2]))
    eager_seconds = measure_median_seconds(partial(build_eager_baseline(), crops), runs=3)
    print_ratio("A volume", seconds, "the paper's networks, eager", eager_seconds)
    segment_bscans = build_unet_baseline(inputs.volume.shape[1:])
    segment_bscans(inputs.volume[:1])
    unet_seconds = measure_seconds(lambda: segment_bscans(inputs.volume))
    print_ratio("A volume", seconds, "a U-Net on ONNX Runtime", unet_seconds)
    for frame_count in (1, 97, 512):
        seconds = measure_median_seconds(prepare_grading(inputs.create_scan(frame_count)), runs=3)
        print_measurement(f"{frame_count} B-scans", seconds, "s")

    seconds = measure_median_seconds(prepare_grading(inputs.create_photograph()), runs=9)
    baseline = partial(build_eager_fundus_baseline(), inputs.photograph)
    print_ratio("A photograph", seconds, "the paper's, eager", measure_median_seconds(baseline))
