"""Freezing of the layers that are most expensive to train on a CPU."""

from torch import nn


def freeze_costly_layers(trunk: nn.Module, first_weights: int) -> None:
    """Freeze the first `first_weights` weights of `trunk`, and all its depthwise kernels.

    On a CPU their gradients take most of a training step, though they hold few, generic weights.
    """
    for weight in trunk.parameters():
        first_weights -= weight.numel()
        if first_weights > 0 or (weight.ndim == 4 and weight.shape[1] == 1):
            weight.requires_grad_(False)
