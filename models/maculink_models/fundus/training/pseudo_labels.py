"""Rule-based disc and fovea positions: the pseudo-labels of the landmark detector."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from maculink_models.fundus.areds import DISC_TO_FOVEA_UM
from maculink_models.fundus.field_of_view import FIELD_PX, CvArray, FieldOfView
from maculink_models.fundus.preprocessing import Landmarks

_SIZE = 128
_Y, _X = np.mgrid[:_SIZE, :_SIZE].astype(np.float32)


@dataclass(frozen=True)
class PseudoLandmarks:
    """Positions (x, y) in the field's pixels."""

    fovea: tuple[float, float]
    disc: tuple[float, float]
    confidence: float
    """The weaker landmark's margin over its second-highest peak, from 0 to 1."""

    @property
    def landmarks(self) -> Landmarks:
        return Landmarks(self.fovea, DISC_TO_FOVEA_UM / math.dist(self.fovea, self.disc))

    @property
    def is_confident(self) -> bool:
        distance_px = math.dist(self.fovea, self.disc)
        return self.confidence > 0.4 and 0.27 < distance_px / FIELD_PX < 0.43


def detect_landmarks_by_rule(field: FieldOfView) -> PseudoLandmarks:
    """Find the disc (bright, with vertical vessels) and the fovea (dark, avascular, beside it)."""
    resized = cv2.resize(field.pixels, (2 * _SIZE,) * 2, interpolation=cv2.INTER_AREA)
    green = np.log(resized[..., 1].astype(np.float32) + 20)
    luminance = np.log(resized[..., :2].mean(axis=2, dtype=np.float32) + 20)
    mask = _downsample_image(cv2.erode(field.mask, np.ones((13, 13), np.uint8))) > 254

    def blur_masked(image: CvArray, sigma: float) -> CvArray:
        weight = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma)
        blurred: CvArray = cv2.GaussianBlur(_downsample_image(image) * mask, (0, 0), sigma) / (
            weight + 1e-4
        )
        return blurred

    vertical_vessels = cv2.morphologyEx(green, cv2.MORPH_BLACKHAT, np.ones((1, 9), np.uint8))
    bright = np.maximum(blur_masked(luminance, 4) - blur_masked(luminance, 14), 0)
    disc, disc_margin = _find_peak(bright * blur_masked(vertical_vessels, 6) * mask)
    # The vessels bias that peak nasally, so refine it on brightness alone.
    is_near_disc = np.hypot(_X - disc[0], _Y - disc[1]) < 6
    closed = cv2.morphologyEx(luminance, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))
    disc, _ = _find_peak(
        np.maximum(blur_masked(closed, 4) - blur_masked(closed, 14), 0) * is_near_disc
    )

    offset_x, offset_y = np.abs(_X - disc[0]), _Y - disc[1]
    expected = np.exp(-(((offset_x - 41) / 12) ** 2) - ((offset_y - 4) / 15) ** 2)
    dark = np.maximum(blur_masked(closed, 6) - blur_masked(closed, 2), 0)
    fovea, fovea_margin = _find_peak(dark * expected * mask)
    depth = float(dark[round(fovea[1]), round(fovea[0])])
    confidence = min(disc_margin, fovea_margin, depth / 0.04)
    return PseudoLandmarks(
        _convert_to_field_pixels(fovea), _convert_to_field_pixels(disc), confidence
    )


def _downsample_image(image: CvArray) -> CvArray:
    return cv2.resize(image, (_SIZE, _SIZE), interpolation=cv2.INTER_AREA)


def _find_peak(score: CvArray) -> tuple[tuple[float, float], float]:
    _, best, _, (x, y) = cv2.minMaxLoc(score)
    second_peak = float(score[np.hypot(_X - x, _Y - y) > 10].max())
    return (x, y), 1 - second_peak / best if best > 0 else 0.0


def _convert_to_field_pixels(point: tuple[float, float]) -> tuple[float, float]:
    scale = FIELD_PX / _SIZE
    return (point[0] + 0.5) * scale - 0.5, (point[1] + 0.5) * scale - 0.5
