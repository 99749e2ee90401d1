import numpy as np
import pytest
from PIL import Image

from maculink.domain.results import GradeStatus, InstanceMetadata, InstanceResult
from maculink.grading.mask_files import MaskWriter
from maculink_models.arrays import SEGMENTATION_KEY
from maculink_models.runtime.bundle import open_default_bundle
from maculink_models.types import BScanGrade, Kind

LABELS = {SEGMENTATION_KEY: np.array([[[0, 1, 2, 3]]], np.uint8)}


@pytest.mark.parametrize(
    ("heatmaps", "has_fluid", "expected_row"),
    [(LABELS, True, [0, 1, 2, 3]), (LABELS, False, [0, 0, 0, 3]), ({}, False, [0, 0, 0, 0])],
    ids=["fluid", "no fluid", "unusable"],
)
def test_mask_agrees_with_acquisition_result(tmp_path, heatmaps, has_fluid, expected_row):
    metadata = InstanceMetadata(rows=2, columns=4)
    result = InstanceResult("1", metadata, GradeStatus.GRADED, bscans=(BScanGrade(),))
    writer = MaskWriter(tmp_path, [], open_default_bundle(Kind.OCT))
    with Image.open(writer.write_masks("scan", result, heatmaps, None, has_fluid)) as image:
        assert np.asarray(image).tolist() == [expected_row] * 2
