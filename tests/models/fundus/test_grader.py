import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data

from maculink_models.fundus.config import FINDINGS
from maculink_models.fundus.grader import FundusGrader
from maculink_models.fundus.quality import RejectionReason
from maculink_models.fundus.training.synthetic_negatives import generate_external_eye
from tests.support.real_images import list_real_images, needs_real_images

FOVEA = np.array([352, 348])


def add_drusen(retina, centre):
    """Soft drusen, drawn independently of the training composites."""
    spots = np.zeros(retina.shape[:2], np.float32)
    for position in np.random.default_rng(0).normal(centre, 22, (45, 2)).astype(int):
        cv2.circle(spots, position.tolist(), 5, 1, -1)
    gain = 1 + cv2.GaussianBlur(spots, (0, 0), 2)[..., None] * (0.12, 0.35, 0.15)
    return (retina * gain).clip(0, 255).astype(np.uint8)


def embed_in_frame(image, width, height, side):
    frame = np.zeros((height, width, 3), np.uint8)
    top, left = (height - side) // 2, (width - side) // 2
    frame[top : top + side, left : left + side] = cv2.resize(
        image, (side, side), interpolation=cv2.INTER_CUBIC
    )
    return frame


def crop_circle(image, x, y, radius):
    crop = cv2.resize(image[y - radius : y + radius, x - radius : x + radius], (600, 600))
    return crop * cv2.circle(np.zeros_like(crop), (300, 300), 298, (1, 1, 1), -1)


def build_report_page(retina):
    page = np.full((1400, 1000, 3), 255, np.uint8)
    page[100:805, 150:855] = retina
    for y in range(880, 1350, 40):
        cv2.putText(
            page, "Cup to disc ratio 0.3, signal 8/10, reviewed", (60, y), 0, 1.1, (0, 0, 0), 2
        )
    return page


def convert_to_grey(retina):
    return cv2.merge([retina[..., 1]] * 3)


def add_haze(retina, fraction=0.92):
    haze = cv2.GaussianBlur(retina, (0, 0), 40)
    return cv2.addWeighted(
        retina, 1 - fraction, haze * (retina.max(axis=2, keepdims=True) > 20), fraction, 0
    )


def add_shadow(retina):
    shade = cv2.circle(np.ones(retina.shape, np.float32), FOVEA.tolist(), 125, (0.05,) * 3, -1)
    return (retina * cv2.blur(shade, (51, 51))).astype(np.uint8)


def test_normal_eye_has_low_step_and_empty_heatmaps(grader, retina):
    grade, heatmaps = grader.grade(retina)
    assert [getattr(grade, name).present for name in FINDINGS] == [False] * 3
    assert grade.areds.step <= 3
    assert grade.areds.estimate
    assert set(heatmaps) == set(FINDINGS)
    assert not any(heatmap.any() for heatmap in heatmaps.values())


@pytest.mark.parametrize("offset", [(60, 30), (-50, -45)])
def test_drusen_give_amd_with_heatmap_at_their_position(grader, retina, offset):
    grade, heatmaps = grader.grade(
        np.pad(add_drusen(retina, FOVEA + offset), ((20, 90), (400, 0), (0, 0)))
    )
    assert grade.amd.present
    assert grade.areds.drusen_area >= 4
    assert grade.areds.step_range[0] <= grade.areds.step <= grade.areds.step_range[1]
    heatmap = cv2.resize(heatmaps["amd"][0], (1105, 815))
    moments = cv2.moments(heatmap)
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    assert heatmap.max() > 128
    assert centre == pytest.approx(FOVEA + offset + (400, 20), abs=25)


@pytest.mark.parametrize("frame", [(512, 512, 512), (2576, 1958, 1900), (4752, 3168, 3000)])
@pytest.mark.parametrize("diseased", [False, True])
def test_result_is_invariant_to_resolution_and_margins(grader, retina, frame, diseased):
    image = add_drusen(retina, FOVEA) if diseased else retina
    plain, framed = (grader.grade(item)[0] for item in (image, embed_in_frame(image, *frame)))
    for name in FINDINGS:
        assert getattr(framed, name).present == getattr(plain, name).present
        assert getattr(framed, name).probability == pytest.approx(
            getattr(plain, name).probability, abs=0.1
        )
    assert abs(framed.areds.step - plain.areds.step) <= 1


@pytest.mark.parametrize(
    ("degrade", "expected_reason"),
    [
        (np.zeros_like, RejectionReason.DARK),
        (lambda retina: retina // 12, RejectionReason.DARK),
        (lambda retina: retina[:1, :1], RejectionReason.DARK),
        (add_shadow, RejectionReason.SHADOW),
        (lambda retina: cv2.convertScaleAbs(retina, alpha=3.6), RejectionReason.GLARE),
        (lambda retina: cv2.GaussianBlur(retina, (0, 0), 6), RejectionReason.BLURRED),
        (add_haze, RejectionReason.HAZY),
        (convert_to_grey, RejectionReason.GREY),
        (
            lambda retina: (
                (convert_to_grey(retina) * (1.5, 0.9, 0.4)).clip(0, 255).astype(np.uint8)
            ),
            RejectionReason.GREY,
        ),
        (lambda retina: cv2.resize(retina, (200, 200)), RejectionReason.SMALL),
        (build_report_page, RejectionReason.SCREENSHOT),
        (lambda retina: crop_circle(retina, 400, 160, 140), RejectionReason.NO_MACULA),
        (lambda retina: crop_circle(retina, 150, 330, 140), RejectionReason.NO_MACULA),
        (
            lambda _: generate_external_eye(np.random.default_rng(0), 600),
            RejectionReason.NOT_RETINA,
        ),
        (lambda _: data.astronaut(), RejectionReason.NOT_RETINA),
        (lambda _: crop_circle(data.coffee(), 300, 200, 190), RejectionReason.NOT_RETINA),
    ],
)
def test_unusable_image_is_rejected_with_reason(grader, retina, degrade, expected_reason):
    grade, heatmaps = grader.grade(degrade(retina))
    assert (grade.unusable, grade.amd, grade.areds, heatmaps) == (expected_reason, None, None, {})


def test_learnt_gate_rejects_haze_that_released_bundle_grades(grader, released_bundle, retina):
    hazy = add_haze(cv2.GaussianBlur(retina, (0, 0), 1), 0.82)
    assert grader.grade(hazy)[0].unusable == RejectionReason.HAZY
    assert FundusGrader(released_bundle, threads=1).grade(hazy)[0].amd is not None


def test_grader_is_thread_safe(grader, retina):
    images = [retina, add_drusen(retina, FOVEA)] * 3
    with ThreadPoolExecutor(3) as pool:
        grades = [grade for grade, _ in pool.map(grader.grade, images)]
    assert grades == [grader.grade(image)[0] for image in images[:2]] * 3


def test_cpu_grading_does_not_import_torch():
    script = """
import sys
from skimage.data import retina
from maculink_models.fundus.grader import FundusGrader
from maculink_models.runtime.bundle import find_bundle
assert FundusGrader(find_bundle("fundus-default")).grade(retina())[0].amd
assert not {"torch", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_real_images
def test_real_amd_is_separated_from_normal_eyes(grader):
    def grade_images(**labels):
        rows = list_real_images("fundus", split="test", **labels)[:25]
        grades = [
            grader.grade(np.asarray(Image.open(row["path"]).convert("RGB")))[0] for row in rows
        ]
        return [grade for grade in grades if not grade.unusable]

    amd_grades, normal_grades = grade_images(amd="1"), grade_images(finding="normal fundus")
    assert (
        np.mean([grade.amd.present or grade.other_disease.present for grade in amd_grades]) >= 0.8
    )
    assert np.mean([grade.amd.present for grade in amd_grades]) >= 0.65
    assert np.mean([grade.amd.present for grade in normal_grades]) <= 0.2
