"""The quality gate: whether an image shows a macula well enough to grade, and if not, why.

The checks here reject gross defects before the grading network runs. That network's `ungradable`
output rejects the rest, and `classify_defect` names their cause.
"""

from dataclasses import dataclass
from enum import StrEnum

import cv2
import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.fundus.field_of_view import CvArray, FieldOfView, find_field_of_view
from maculink_models.fundus.landmarks import Subject, build_thumbnail, parse_landmark_outputs
from maculink_models.fundus.preprocessing import (
    MACULA_PREPROCESSING,
    FundusCrop,
    Landmarks,
    compute_fovea_distance_um,
    crop_field,
)
from maculink_models.runtime.engine import Engine


class RejectionReason(StrEnum):
    """The values of `FundusGrade.unusable`: the cause, then what the photographer can do."""

    DARK = "the photograph is too dark to grade; retake it with a stronger flash or a dilated pupil"
    GREY = "the picture is grey or of one tint, not a true-colour photograph"
    SCREENSHOT = "the picture looks like a screenshot or a printed report, not a photograph"
    SMALL = "the retina spans too few pixels to show drusen; send the original photograph"
    NOT_RETINA = (
        "the picture does not show the retina (it may be the front of the eye, or a screenshot)"
    )
    NO_MACULA = "the macula is not in view; retake it with central fixation"
    SHADOW = "the macula lies in shadow; dim the room or dilate the pupil, and retake it"
    GLARE = (
        "the macula is washed out by glare or overexposure; lower the flash, check the working "
        "distance, and retake it"
    )
    BLURRED = "the photograph is blurred; refocus on the retina and retake it"
    HAZY = (
        "the photograph is hazy, from a dirty lens or cloudy media; clean the lens, ask for a "
        "blink, and retake it through a dilated pupil"
    )


_MIN_FIELD_PX = 300
_MAX_CLUTTER = 0.05
_MIN_BRIGHTNESS = 35
_MIN_MACULA_BRIGHTNESS = 28
_MIN_COLOUR_SPREAD = 1.5
_MIN_VISIBLE_FRACTION = 0.7
_MAX_OBSCURED_FRACTION = 0.35
_MIN_CONTRAST = 0.007
_MIN_SHARPNESS = 0.42
_CENTRE_RADIUS_UM = 1500
_LINE_SIGMAS_PX = (1.2, 3.6)

# Limits that name the cause once an image is known to be ungradable.
_DEFECT_BRIGHTNESS = 55
_DEFECT_SHADOW_RATIO = 0.6
_DEFECT_GLARE_GREEN = 200
_DEFECT_SHARPNESS = 0.5


@dataclass(frozen=True)
class Macula:
    """A field of view, and the position and scale of its macula."""

    field: FieldOfView
    landmarks: Landmarks
    contrast: float
    """The relative contrast of its fine vessels: about 0.04 in a typical photograph."""


def check_image_quality(rgb: Pixels, landmark_engine: Engine) -> Macula | RejectionReason:
    """Locate the macula in uint8 RGB (rows, columns, 3), or return the image's gross defect."""
    field = find_field_of_view(rgb)
    if field is None or not field.mask.any():
        is_dark = np.percentile(rgb[::8, ::8], 95) < 2 * _MIN_BRIGHTNESS
        return RejectionReason.DARK if is_dark else RejectionReason.GREY
    if _compute_brightness(field) < _MIN_BRIGHTNESS:
        return RejectionReason.DARK
    if compute_colour_spread(field) < _MIN_COLOUR_SPREAD:
        return RejectionReason.GREY
    thumbnail = build_thumbnail(field.pixels).transpose(2, 0, 1)
    prediction = parse_landmark_outputs(landmark_engine.run(thumbnail[None]))
    if prediction.subject == Subject.NOT_RETINA:
        return RejectionReason.NOT_RETINA
    if field.clutter > _MAX_CLUTTER:
        return RejectionReason.SCREENSHOT
    if field.square.side < _MIN_FIELD_PX:
        return RejectionReason.SMALL
    macula = _check_macula(field, prediction.landmarks)
    # Blur can hide the macula from the landmark detector, so it takes precedence as the cause.
    if isinstance(macula, Macula) and prediction.subject != Subject.MACULA:
        return RejectionReason.NO_MACULA
    return macula


def classify_defect(macula: Macula) -> RejectionReason:
    """Return the likeliest cause for a photograph that is known to be ungradable."""
    crop = crop_field(macula.field, macula.landmarks, MACULA_PREPROCESSING)
    centre, _ = _get_central_pixels(crop)
    brightness = _compute_brightness(macula.field)
    if brightness < _DEFECT_BRIGHTNESS:
        return RejectionReason.DARK
    if np.median(centre.max(axis=1)) < _DEFECT_SHADOW_RATIO * brightness:
        return RejectionReason.SHADOW
    if np.percentile(centre[:, 1], 75) > _DEFECT_GLARE_GREEN:
        return RejectionReason.GLARE
    fine, coarse = compute_line_contrasts(crop)
    # Haze lowers the contrast of all vessels, and defocus that of the fine ones first.
    is_defocused = coarse > 2 * _MIN_CONTRAST and fine < _DEFECT_SHARPNESS * coarse
    return RejectionReason.BLURRED if is_defocused else RejectionReason.HAZY


def compute_colour_spread(field: FieldOfView) -> float:
    """Return the RMS residual of colour given brightness: near 0 for a tinted grey image."""
    # Downsampled, because JPEG stores chroma at a lower resolution than luma.
    pixels, mask = (
        cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA)
        for image in (field.pixels, field.mask)
    )
    colours = pixels[mask == 255].astype(np.float32)
    basis = (colours.mean(axis=1, keepdims=True) / 255) ** np.arange(3)
    residuals = colours - basis @ np.linalg.lstsq(basis, colours)[0]
    return float(np.sqrt(np.square(residuals).sum() / max(len(colours), 1)))


def compute_line_contrasts(crop: FundusCrop) -> tuple[float, float]:
    """Return the relative contrast in green of the strongest fine lines, and coarse lines."""
    green: CvArray = crop.pixels[..., 1].astype(np.float32)
    is_interior = cv2.erode(crop.mask, np.ones((25, 25), np.uint8))[::2, ::2] > 0

    def compute_contrast(sigma_px: float) -> float:
        line, surround = (
            cv2.GaussianBlur(green, (0, 0), sigma)[::2, ::2][is_interior]
            for sigma in (sigma_px, 2 * sigma_px)
        )
        return float(np.percentile((surround - line) / (surround + 20), 98))

    fine, coarse = map(compute_contrast, _LINE_SIGMAS_PX)
    return fine, coarse


def _check_macula(field: FieldOfView, landmarks: Landmarks) -> Macula | RejectionReason:
    crop = crop_field(field, landmarks, MACULA_PREPROCESSING)
    centre, visible_fraction = _get_central_pixels(crop)
    if visible_fraction < _MIN_VISIBLE_FRACTION:
        return RejectionReason.NO_MACULA
    if (centre.max(axis=1) < _MIN_MACULA_BRIGHTNESS).mean() > _MAX_OBSCURED_FRACTION:
        return RejectionReason.SHADOW
    if (centre[:, 1] > 250).mean() > _MAX_OBSCURED_FRACTION:
        return RejectionReason.GLARE
    fine, coarse = compute_line_contrasts(crop)
    macula = Macula(field, landmarks, fine)
    return classify_defect(macula) if fine < max(_MIN_CONTRAST, _MIN_SHARPNESS * coarse) else macula


def _compute_brightness(field: FieldOfView) -> float:
    """Return the mean of the field's brightest channel, from 0 to 255."""
    return max(cv2.mean(field.pixels, field.mask))


def _get_central_pixels(crop: FundusCrop) -> tuple[Pixels, float]:
    """Return the visible pixels of the central 3 mm as (count, 3), and their fraction of it."""
    is_central = compute_fovea_distance_um(crop.landmarks, len(crop.mask)) < _CENTRE_RADIUS_UM
    pixels = crop.pixels[is_central & (crop.mask > 0)]
    return pixels, len(pixels) / is_central.sum()
