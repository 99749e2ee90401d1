import cv2
import numpy as np
import pytest

from maculink_models.oct.batch_preprocessing import preprocess_batch
from maculink_models.oct.preprocessing import preprocess_bscan
from maculink_models.oct.quality import check_pixels
from maculink_models.oct.training.dataset import BAND_CONFIG
from maculink_models.types import PixelSpacing
from tests.models.oct.perturbations import add_noise, tilt_image


@pytest.mark.parametrize(("rows", "columns"), [(496, 512), (1024, 200)])
def test_torch_preprocessing_matches_opencv(synthetic_bscan, rows, columns):
    normal = synthetic_bscan("normal")
    images = [
        normal,
        add_noise(synthetic_bscan("fluid")),
        tilt_image(normal, border=255),
        0 * normal,
    ]
    volume = np.stack([cv2.resize(image, (columns, rows)) for image in images])
    spacing = PixelSpacing(1.92 / rows, 5.9 / columns)

    for pixels, actual in zip(
        volume, preprocess_batch(volume, spacing, BAND_CONFIG, "cpu"), strict=True
    ):
        expected = preprocess_bscan(pixels, spacing, BAND_CONFIG)
        assert check_pixels(actual.retina) == check_pixels(expected.retina)
        np.testing.assert_allclose(actual.retina.centre_rows, expected.retina.centre_rows, atol=0.2)
        assert np.abs(actual.band.astype(int) - expected.band).mean() < 1
