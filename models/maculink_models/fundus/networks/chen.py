"""The paper's network, and its single-task and direct comparisons."""

import torch
from torch import Tensor, nn

from maculink_models.fundus.areds import CHARACTERISTICS
from maculink_models.fundus.config import FundusArchitecture, NetworkLayout
from maculink_models.fundus.networks.blocks import (
    Backbone,
    Predictions,
    build_head,
    build_shared_layers,
)

INCEPTION = "inception_v3.tv_in1k"


class Branch(nn.Module):
    """A backbone (Component 1), shared layers (2) and a head for each of its tasks (3)."""

    def __init__(self, backbone: str, tasks: dict[str, int], *, pretrained: bool) -> None:
        super().__init__()
        self.trunk = Backbone(backbone, (32,), pretrained=pretrained)
        self.shared = build_shared_layers(self.trunk.channels[0])
        self.heads = nn.ModuleDict({name: build_head(size) for name, size in tasks.items()})

    def predict(self, images: Tensor) -> Predictions:
        return self.apply_heads(self.trunk(images)[0].mean((2, 3)))

    def apply_heads(self, features: Tensor) -> Predictions:
        shared = self.shared(features)
        return {name: head(shared) for name, head in self.heads.items()}


class ChenNetwork(nn.Module):
    def __init__(self, architecture: FundusArchitecture, *, pretrained: bool) -> None:
        super().__init__()
        self.architecture = architecture
        tasks = dict.fromkeys(architecture.findings, 1) | architecture.scales
        is_single_task = architecture.layout == NetworkLayout.SINGLE_TASK
        groups = [{name: size} for name, size in tasks.items()] if is_single_task else [tasks]
        self.branches = [
            Branch(architecture.trunk, group, pretrained=pretrained) for group in groups
        ]
        self.add_module("parts", nn.ModuleList(self.branches))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The paper has no maps. These come from applying the heads at each spatial position."""
        predictions: Predictions = {}
        spatial: Predictions = {}
        for branch in self.branches:
            features = branch.trunk(images)[0]
            predictions |= branch.apply_heads(features.mean((2, 3)))
            spatial |= branch.apply_heads(features.permute(0, 2, 3, 1))
        predictions["evidence"] = torch.stack(
            [spatial[name][..., 0] for name in self.architecture.findings], 1
        )
        if "lesions" in self.architecture.outputs:
            presence_logits = [
                spatial[name][..., 1:].logsumexp(3) - spatial[name][..., 0]
                for name in CHARACTERISTICS
            ]
            predictions["lesions"] = torch.stack(presence_logits, 1)
        return tuple(predictions[name] for name in self.architecture.outputs)
