import cv2
import numpy as np
import pytest
from pydicom.pixels import convert_color_space

from maculink.imaging.color_space import correct_color_space, has_retinal_colors
from maculink.imaging.loader import load_image
from maculink.imaging.pixel_data import read_frames
from tests.imaging.factories import (
    build_photo,
    compute_mean_difference,
    convert_dicom,
    load_rgb_pixels,
    save_dicom,
)
from tests.support.real_images import list_real_images, needs_real_images


def to_ycbcr(rgb):
    return convert_color_space(rgb, "RGB", "YBR_FULL")


def to_bgr(rgb):
    return rgb[..., ::-1].copy()


def convert_twice(rgb):
    return convert_color_space(rgb, "YBR_FULL", "RGB")


def to_ycrcb(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)


@pytest.mark.parametrize("command", ["dcmconv", "dcmcjpeg +e1", "dcmcrle", "dcmcjpeg +eb +q 98"])
@pytest.mark.parametrize("encode", [to_ycbcr, to_bgr])
def test_mislabelled_photograph_is_corrected_in_every_syntax(tmp_path, encode, command):
    path = convert_dicom(save_dicom(tmp_path, build_photo(encode(load_rgb_pixels()))), command)
    assert compute_mean_difference(load_image(path).pixels[0], load_rgb_pixels()) < 4
    assert np.array_equal(read_frames(path), load_image(path).pixels)


@pytest.mark.parametrize("encode", [convert_twice, to_ycrcb])
def test_uncorrectable_color_space_is_detected(encode):
    assert not has_retinal_colors(correct_color_space(encode(load_rgb_pixels())))


@needs_real_images
def test_real_photographs_are_restored_or_rejected():
    for row in list_real_images("fundus", split="val")[:20]:
        rgb = read_frames(row["path"])[0, ::4, ::4].copy()
        assert correct_color_space(rgb) is rgb
        assert has_retinal_colors(rgb)
        for encode in (to_ycbcr, to_bgr, convert_twice):
            corrected = correct_color_space(encode(rgb))
            assert compute_mean_difference(corrected, rgb) < 2 or not has_retinal_colors(corrected)
