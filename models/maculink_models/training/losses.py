"""Losses that the OCT and fundus recipes share."""

from torch import Tensor
from torch.nn import functional


def compute_masked_bce(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the element-wise binary cross-entropy, and 0 where the target is unknown.

    A target is unknown unless it is at least 0, so both NaN and -1 mark one.
    """
    is_known = targets >= 0
    losses = functional.binary_cross_entropy_with_logits(
        logits.float(), targets.where(is_known, 0.0), reduction="none"
    )
    return losses * is_known


def compute_distillation_loss(
    logits: Tensor, teacher_logits: Tensor, temperature: float = 2.0
) -> Tensor:
    """Return the element-wise cross-entropy against the teacher's softened probabilities.

    The factor `temperature` squared keeps the gradient's scale independent of the temperature.
    """
    targets = (teacher_logits.float() / temperature).sigmoid()
    return temperature**2 * compute_masked_bce(logits / temperature, targets)
