"""Builds a bundle's networks from its manifest."""

from torch import nn

from maculink_models.fundus.config import FundusArchitecture, NetworkLayout
from maculink_models.fundus.networks.chen import ChenNetwork
from maculink_models.fundus.networks.compact import CompactNetwork
from maculink_models.fundus.networks.landmark_detector import LandmarkDetector
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.weights import load_weights


def build_grading_network(
    architecture: FundusArchitecture, *, pretrained: bool
) -> CompactNetwork | ChenNetwork:
    """Return the network of `architecture`, with ImageNet weights if `pretrained`."""
    network_class = CompactNetwork if architecture.layout == NetworkLayout.COMPACT else ChenNetwork
    return network_class(architecture, pretrained=pretrained)


def load_networks(bundle: Bundle) -> nn.ModuleDict:
    """Return the networks of `bundle` by graph name, with its weights, in evaluation mode."""
    networks = nn.ModuleDict({"survey": LandmarkDetector(pretrained=False)})
    if bundle.architecture:
        networks["grade"] = build_grading_network(
            FundusArchitecture.from_json(bundle.architecture), pretrained=False
        )
    return load_weights(networks, bundle)
