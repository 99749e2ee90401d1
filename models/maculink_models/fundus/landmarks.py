"""The landmark detector's input and outputs: the subject, the fovea's position and the scale."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Pixels
from maculink_models.fundus.areds import DISC_TO_FOVEA_UM
from maculink_models.fundus.field_of_view import FIELD_PX, CvArray
from maculink_models.fundus.preprocessing import Landmarks

THUMBNAIL_PX = 160


class Subject(IntEnum):
    MACULA = 0
    OTHER_RETINA = 1
    NOT_RETINA = 2


@dataclass(frozen=True)
class LandmarkPrediction:
    subject: Subject
    landmarks: Landmarks


def build_thumbnail(pixels: Pixels) -> Pixels:
    """Return the detector's input: the field at `THUMBNAIL_PX`, with a standard exposure."""
    small = cv2.resize(pixels, (THUMBNAIL_PX, THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    middle = small[THUMBNAIL_PX // 4 : -THUMBNAIL_PX // 4, THUMBNAIL_PX // 4 : -THUMBNAIL_PX // 4]
    exposed: CvArray = cv2.convertScaleAbs(small, alpha=150 / (max(cv2.mean(middle)) + 10))
    return exposed


def parse_landmark_outputs(
    outputs: Mapping[str, NDArray[np.float32]], index: int = 0
) -> LandmarkPrediction:
    """Convert the outputs of image `index` from fractions of the field's side to its pixels."""
    x, y = outputs["fovea"][index] * FIELD_PX - 0.5
    disc_distance_px = float(np.exp(outputs["log_reach"][index, 0])) * FIELD_PX
    landmarks = Landmarks((float(x), float(y)), DISC_TO_FOVEA_UM / disc_distance_px)
    return LandmarkPrediction(Subject(int(outputs["subject"][index].argmax())), landmarks)
