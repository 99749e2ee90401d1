"""Transfer of weights between a torch network and a bundle."""

import torch
from safetensors.torch import load_file
from torch import nn

from maculink_models.runtime.bundle import WEIGHTS_FILE, Bundle


def load_weights[Network: nn.Module](network: Network, bundle: Bundle) -> Network:
    """Load every weight of `network` from `bundle`, and return it in evaluation mode."""
    network.load_state_dict(load_file(bundle.path / WEIGHTS_FILE))
    return network.eval()


def get_storable_weights(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict with kernels and matrices in float16.

    Vectors keep their type, because a variance can overflow float16.
    """
    return {
        name: (value.half() if value.is_floating_point() and value.ndim > 1 else value)
        .cpu()
        .clone(memory_format=torch.contiguous_format)
        for name, value in network.state_dict().items()
    }
