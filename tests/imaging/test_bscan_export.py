import functools

import cv2
import numpy as np
import pytest
from PIL import Image

from maculink.demo import synthetic_oct
from maculink.imaging.bscan_export import correct_polarity, find_bscan_region
from maculink.imaging.loader import ImageFileOptions, load_image
from maculink.imaging.pixel_data import read_frames
from maculink_models.types import SPECTRALIS_AXIAL_MM, Kind
from tests.imaging.factories import build_opt, save_dicom
from tests.imaging.heidelberg_exports import compose_export
from tests.support.real_images import list_real_images, needs_real_images

generate_bscan = functools.cache(synthetic_oct.generate_bscan)


@pytest.fixture
def load_export(tmp_path):
    def load(pixels, scan_width_mm=None):
        Image.fromarray(pixels).save(tmp_path / "export.png", compress_level=0)
        options = ImageFileOptions(Kind.OCT, scan_width_mm=scan_width_mm)
        return load_image(tmp_path / "export.png", file_options=options)

    return load


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize(
    "layout",
    [{}, {"banner_rows": 0}, {"banner_rows": 60}, {"background": 255}, {"localizer_side": 768}],
    ids=str,
)
def test_heyex_export_loads_as_plain_bscan(load_export, layout, is_inverted):
    bscan = generate_bscan("fluid")
    export = compose_export(~bscan if is_inverted else bscan, **layout)
    image, expected = load_export(export), load_export(bscan)
    assert np.array_equal(image.pixels, expected.pixels)
    assert image.metadata.spacing == expected.metadata.spacing
    assert not image.metadata.scale_assumed
    assert image.region.pad(image.pixels).shape[1:] == export.shape[:2]


def test_black_on_white_dicom_is_inverted(tmp_path):
    bscan = generate_bscan("fluid")
    assert np.array_equal(load_image(save_dicom(tmp_path, build_opt(~bscan))).pixels[0], bscan)


@pytest.mark.parametrize(
    ("shape", "depth_rows", "width_mm"),
    [
        ((298, 307), 496, 5.9),
        ((248, 384), 496, 8.8),
        ((224, 224), 496, 5.9),
        ((300, 512), 300, 5.9),
    ],
)
def test_resized_or_cropped_bscan_has_estimated_scale(load_export, shape, depth_rows, width_mm):
    metadata = load_export(cv2.resize(generate_bscan("fluid"), shape[::-1])).metadata
    assert metadata.scale_assumed
    assert metadata.spacing.axial_mm * shape[0] == pytest.approx(depth_rows * SPECTRALIS_AXIAL_MM)
    assert metadata.spacing.lateral_mm * shape[1] == pytest.approx(width_mm)


def test_given_width_does_not_establish_axial_scale(load_export):
    bscan = generate_bscan("fluid")
    assert load_export(cv2.resize(bscan, (307, 298)), 5.9).metadata.scale_assumed
    assert load_export(bscan[:, :400]).metadata.scale_assumed
    assert not load_export(bscan[:, :400], 4.6).metadata.scale_assumed


def test_resized_dicom_is_trusted_only_with_updated_spacing(tmp_path):
    scan = build_opt(cv2.resize(generate_bscan("fluid"), (256, 248)))
    assert load_image(save_dicom(tmp_path, scan)).metadata.scale_assumed
    scan.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing[0] = 0.00774
    assert not load_image(save_dicom(tmp_path, scan)).metadata.scale_assumed


@needs_real_images
def test_real_bscans_are_neither_cropped_nor_inverted():
    for row in list_real_images("oct", split="val")[::4]:
        bscans = read_frames(row["path"])
        assert find_bscan_region(bscans[0]).left == 0
        assert correct_polarity(bscans) is bscans
        assert np.array_equal(correct_polarity(~bscans), bscans)
