from dataclasses import astuple, replace

import cv2
import numpy as np
import pytest

from maculink_models.fundus.field_of_view import FIELD_PX, find_field_of_view
from maculink_models.fundus.preprocessing import (
    MACULA_PREPROCESSING,
    PAPER_PREPROCESSING,
    normalise_colour,
)


def draw_camera_frame(width, height, centre, radius, surround=0):
    image = np.full((height, width, 3), surround, np.uint8)
    return cv2.circle(image, centre, radius, (170, 80, 40), -1)


@pytest.mark.parametrize(
    ("size", "centre", "radius", "surround"),
    [
        ((2576, 1958), (1288, 979), 950, 0),
        ((1200, 800), (600, 400), 500, 0),
        ((1500, 700), (400, 350), 320, (12, 6, 14)),
        ((900, 700), (450, 350), 320, 255),
    ],
    ids=["whole circle", "cut at top and bottom", "off centre on tinted black", "on white"],
)
def test_field_is_found_in_any_frame(size, centre, radius, surround):
    square = find_field_of_view(draw_camera_frame(*size, centre, radius, surround)).square
    actual = (square.left, square.top, square.side)
    assert actual == pytest.approx(
        (centre[0] - radius, centre[1] - radius, 2 * radius), abs=radius / 60
    )


def test_corner_text_does_not_move_field():
    plain = draw_camera_frame(1200, 800, (600, 400), 380)
    labelled = cv2.putText(plain.copy(), "OD 45", (10, 40), 0, 1, (255, 255, 0), 2)
    assert astuple(find_field_of_view(labelled).square) == pytest.approx(
        astuple(find_field_of_view(plain).square), abs=2
    )


def test_colour_normalisation_matches_paper_formula(retina):
    field = find_field_of_view(retina)
    blur = cv2.GaussianBlur(field.pixels, (0, 0), FIELD_PX / 30)
    formula = cv2.addWeighted(field.pixels, 4, blur, -4, 128)
    error = np.abs(
        normalise_colour(field.pixels, field.mask, PAPER_PREPROCESSING).astype(int) - formula
    )
    assert error[120:-120, 120:-120].mean() < 1.5


def test_colour_normalisation_has_no_halo_at_rim():
    field = find_field_of_view(draw_camera_frame(600, 600, (300, 300), 290))
    assert (
        np.abs(
            normalise_colour(field.pixels, field.mask, PAPER_PREPROCESSING).astype(int) - 128
        ).max()
        <= 4
    )


def test_even_exposure_restores_contrast_of_dim_image(crop):
    def compute_contrast(pixels, config):
        return normalise_colour(pixels, crop.mask, config).std()

    plain = replace(MACULA_PREPROCESSING, even_exposure=False)
    assert compute_contrast(crop.pixels // 2, plain) < 0.6 * compute_contrast(crop.pixels, plain)
    assert compute_contrast(crop.pixels // 2, MACULA_PREPROCESSING) > 0.85 * compute_contrast(
        crop.pixels, MACULA_PREPROCESSING
    )
