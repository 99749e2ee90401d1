"""Creation of timm feature extractors."""

import logging
from collections.abc import Sequence
from typing import Any

import timm

from maculink_models.errors import MaculinkError

# timm logs a warning for each pretrained classifier weight that a feature extractor drops.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


def create_backbone(
    name: str, *, pretrained: bool, strides: Sequence[int] | None = None, **options: Any
) -> Any:
    """Create the timm network `name`, which returns its feature maps at `strides` (default: all).

    `options` go to `timm.create_model`. Raises `MaculinkError` if the network is unknown, lacks
    a stride, or its pretrained weights cannot be downloaded.
    """
    try:
        if strides:
            feature_info: Any = timm.create_model(name, features_only=True).feature_info
            options["out_indices"] = [feature_info.reduction().index(stride) for stride in strides]
        return timm.create_model(name, pretrained=pretrained, features_only=True, **options)
    except (RuntimeError, OSError, ValueError, TypeError) as error:
        raise MaculinkError(
            f"Cannot load the backbone {name}: {str(error).splitlines()[0]} Name a "
            "convolutional timm network, on a machine that reaches huggingface.co."
        ) from error
