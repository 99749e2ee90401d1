"""The photograph that is timed."""

import cv2
import numpy as np
from skimage.data import retina

from maculink_models.arrays import Pixels


def create_large_photograph() -> Pixels:
    field = cv2.resize(retina(), (1958, 1958), interpolation=cv2.INTER_CUBIC)
    return np.pad(field, ((0, 0), (309, 309), (0, 0)))
