"""The paper's pipeline as written, for timing: a full-size blur, then eager Inception-V3."""

from collections.abc import Callable

import cv2
import numpy as np
import torch

from maculink_models.arrays import Pixels
from maculink_models.fundus.areds import CHARACTERISTICS
from maculink_models.fundus.field_of_view import FIELD_PX
from maculink_models.fundus.networks.chen import INCEPTION, Branch

_SIGMA_PX = 1000 / 30


def build_eager_fundus_baseline(device: str = "cpu") -> Callable[[Pixels], None]:
    """Return a function that processes one RGB photograph. It is untrained: for timing only."""
    network = Branch(INCEPTION, CHARACTERISTICS, pretrained=False).eval().to(device)

    @torch.inference_mode()
    def grade_photograph(rgb: Pixels) -> None:
        equalized = cv2.addWeighted(rgb, 4, cv2.GaussianBlur(rgb, (0, 0), _SIGMA_PX), -4, 128)
        side = min(rgb.shape[:2])
        top, left = (np.array(rgb.shape[:2]) - side) // 2
        square = cv2.resize(equalized[top : top + side, left : left + side], (FIELD_PX, FIELD_PX))
        images = torch.from_numpy(square).to(device).permute(2, 0, 1)[None].float().contiguous()
        for logits in network.predict(images).values():
            logits.softmax(1).cpu()

    return grade_photograph
