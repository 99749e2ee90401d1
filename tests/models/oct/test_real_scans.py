import cv2
import numpy as np
import pytest
import torch

from maculink_models.calibration import calibrate_logit
from maculink_models.oct.anatomy import CHANNELS
from maculink_models.oct.predictors.base import read_operating_points
from maculink_models.oct.predictors.factory import load_network
from maculink_models.oct.preprocessing import BandConfig, preprocess_bscan
from tests.models.oct.perturbations import build_spacing
from tests.support.real_images import list_real_images, needs_real_images

pytestmark = needs_real_images


@pytest.fixture(scope="module")
def graded_scans(grader):
    scans = []
    for row in list_real_images("oct", split="test")[::2]:
        pixels = cv2.imread(str(row["path"]), cv2.IMREAD_GRAYSCALE)
        spacing = build_spacing(pixels, float(row["scan_width_mm"]))
        scans.append((row, pixels, spacing, grader.grade(pixels[None], spacing)[0][0]))
    return scans


def test_real_scans_are_rarely_rejected_or_called_disc(graded_scans):
    assert (
        np.mean([bool(grade.unusable or grade.central_disc) for *_, grade in graded_scans]) <= 0.01
    )


@pytest.mark.parametrize("name", ["amd", "fluid"])
@pytest.mark.parametrize("label", ["0", "1"])
def test_findings_match_published_labels(graded_scans, name, label):
    # The published CNV label does not say whether a scan shows fluid.
    findings = [
        getattr(grade, name)
        for row, *_, grade in graded_scans
        if row[name] == label and (name, row["label"]) != ("fluid", "CNV")
    ]
    assert (
        np.mean([bool(finding) and finding.present == (label == "1") for finding in findings])
        >= 0.95
    )


def test_onnx_engine_matches_float32_pytorch(grader, graded_scans):
    network, config = load_network(grader.bundle).bscan, BandConfig(**grader.bundle.preprocessing)
    point = read_operating_points(grader.bundle)["fluid"]
    for _, pixels, spacing, grade in graded_scans[::12]:
        with torch.no_grad():
            cells, *_ = network(
                torch.tensor(preprocess_bscan(pixels, spacing, config).band[None, None]).float()
            )
        expected = calibrate_logit(
            float(cells[0, CHANNELS.index("fluid")].logsumexp(dim=(0, 1))), point
        )
        assert grade.fluid.probability == pytest.approx(expected.probability, abs=1e-3)
