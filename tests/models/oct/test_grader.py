import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from skimage import data

from maculink.demo import synthetic_oct
from maculink_models.oct import quality
from maculink_models.types import SPECTRALIS_AXIAL_MM, PixelSpacing
from tests.models.oct.perturbations import (
    PERTURBATIONS,
    add_noise,
    build_spacing,
    find_peak,
    insert_pocket,
    trace_rpe_rows,
)

EXPECTED = {"normal": (False, False), "drusen": (True, False), "fluid": (True, True)}


def grade_bscan(grader, pixels, width_mm=5.9):
    (grade,), maps = grader.grade(pixels[None], build_spacing(pixels, width_mm))
    return grade, {name: stack[0] for name, stack in maps.items()}


@pytest.mark.parametrize("perturbation", [None, *PERTURBATIONS])
def test_findings_are_invariant_to_perturbation(grader, synthetic_bscan, perturbation):
    for condition, expected in EXPECTED.items():
        grade, _ = grade_bscan(
            grader, PERTURBATIONS.get(perturbation, np.asarray)(synthetic_bscan(condition))
        )
        assert (grade.amd.present, grade.fluid.present) == expected
        assert not grade.central_disc


@pytest.mark.parametrize("column", [90, 230, 420])
@pytest.mark.parametrize(
    ("finding", "below_rpe", "height", "half_width", "grey"),
    [("fluid", -4, 30, 45, 25), ("amd", 5, 18, 18, 105)],
)
def test_heatmap_peaks_at_inserted_lesion(
    grader, synthetic_bscan, column, finding, below_rpe, height, half_width, grey
):
    normal = synthetic_bscan("normal")
    floor = trace_rpe_rows(normal, build_spacing(normal)) + below_rpe
    grade, maps = grade_bscan(
        grader, insert_pocket(normal, column, floor, height, half_width, grey)
    )
    peak_row, peak_column = find_peak(maps[finding], normal.shape)
    assert getattr(grade, finding).present
    assert abs(peak_column - column) * 5.9 / 512 <= 0.5
    assert abs(peak_row - (floor[column] - height / 2)) * SPECTRALIS_AXIAL_MM <= 0.15


def test_normal_scan_has_low_heatmaps(grader, synthetic_bscan):
    _, maps = grade_bscan(grader, synthetic_bscan("normal"))
    assert max(heatmap.max() for heatmap in maps.values()) < 25


def test_fluid_at_the_far_end_of_a_wide_scan_is_found(grader, synthetic_bscan):
    wide = np.hstack([synthetic_bscan("normal"), synthetic_bscan("normal")[:, ::-1]])
    floor = trace_rpe_rows(wide, build_spacing(wide, 11.8)) - 4
    grade, maps = grade_bscan(grader, insert_pocket(wide, 940, floor, 35, 50, 25), 11.8)
    assert grade.fluid.present
    assert abs(find_peak(maps["fluid"], wide.shape)[1] - 940) < 45


def test_central_disc_is_detected(grader, synthetic_bscan):
    pixels = synthetic_bscan("normal").copy()
    rows, columns = np.indices(pixels.shape)
    surface = 195 + 130 * (1 - ((columns - 256) / 60) ** 2).clip(0)
    nerve = np.where(rows > surface, 20 + 130 * np.exp(-abs(rows - surface) / 70), 18)
    disc = add_noise(np.where(abs(columns - 256) < 70, nerve, pixels).astype("u1"), 6)
    assert grade_bscan(grader, disc)[0].central_disc


UNUSABLE = {
    "black": (np.zeros_like, quality.BLANK),
    "white": (lambda pixels: np.full_like(pixels, 255), quality.BLANK),
    "noise": (lambda pixels: add_noise(np.full_like(pixels, 100), 60), quality.NOISY),
    "drowned": (lambda pixels: add_noise(pixels // 4, 60), quality.NOISY),
    "too high": (lambda pixels: np.pad(pixels[225:], ((0, 225), (0, 0)), "edge"), quality.CUT_OFF),
    "too low": (lambda pixels: np.pad(pixels[:262], ((234, 0), (0, 0))), quality.CUT_OFF),
    "blink": (lambda pixels: np.where(np.arange(512) < 200, pixels, 15), quality.SHADOWED),
    "upside down": (np.flipud, quality.UNREADABLE),
    "localizer": (lambda _: synthetic_oct.generate_localizer()[:496, :512], ""),
    "portrait": (lambda _: data.astronaut()[:496, :, 1], ""),
    "writing": (lambda _: cv2.resize(data.text(), (512, 496)), ""),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_unusable_scan_has_reason_without_findings(grader, synthetic_bscan, name):
    corrupt, reason = UNUSABLE[name]
    grade, maps = grade_bscan(grader, corrupt(synthetic_bscan("normal")))
    assert reason in grade.unusable
    assert grade.amd is grade.fluid is None
    assert not maps["fluid"].any()


@pytest.mark.parametrize(
    "spacing", [(0.0039, 0.0), (0.0039, 1.0), (1e9, 0.011), (float("nan"), 0.011), (0.015, 0.011)]
)
def test_invalid_spacing_is_rejected(grader, synthetic_bscan, spacing):
    (grade,), _ = grader.grade(synthetic_bscan("fluid")[None], PixelSpacing(*spacing))
    assert grade.unusable


def test_grade_is_independent_of_batch_and_thread(grader, synthetic_bscan):
    blank = np.zeros_like(synthetic_bscan("normal"))
    volume = np.stack(
        [
            synthetic_bscan("fluid"),
            blank,
            synthetic_bscan("normal"),
            synthetic_bscan("drusen"),
            blank,
            blank,
        ]
    )
    separate = tuple(grade_bscan(grader, pixels)[0] for pixels in volume)
    with ThreadPoolExecutor(3) as pool:
        concurrent = list(
            pool.map(lambda _: grader.grade(volume, build_spacing(volume))[0], range(3))
        )
    assert concurrent == [separate] * 3


def test_peak_memory_is_below_volume_size(grader, synthetic_bscan):
    volume = np.broadcast_to(synthetic_bscan("normal"), (160, 496, 512))
    tracemalloc.start()
    grades, maps = grader.grade(volume, build_spacing(volume))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(grades) == 160
    assert peak_bytes - sum(stack.nbytes for stack in maps.values()) < volume.size / 2


def test_cpu_grading_uses_no_torch_or_telemetry():
    code = (
        "import os, sys\n"
        "from maculink_models.oct.grader import OctGrader\n"
        "from maculink_models.runtime.bundle import find_bundle\n"
        "OctGrader(find_bundle('oct-default'))\n"
        "print('torch' in sys.modules, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "False",
        "1",
    ]
