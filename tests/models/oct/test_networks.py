import torch

from maculink_models.oct.anatomy import Layer
from maculink_models.oct.networks.segmentation import decode_surfaces


def build_layers(*row_counts):
    """Return one-hot (1, Layer, rows, 1) probabilities with these thicknesses."""
    indices = torch.arange(len(Layer)).repeat_interleave(torch.tensor(row_counts))
    return torch.eye(len(Layer))[indices].T[None, :, :, None].clone()


def test_surfaces_are_ordered_for_any_probabilities():
    layers = (5 * torch.randn(4, len(Layer), 96, 50, generator=torch.manual_seed(0))).softmax(dim=1)
    assert decode_surfaces(layers)[0].diff(dim=1).min() >= 0


def test_surfaces_have_sub_pixel_positions():
    layers = build_layers(30, 20, 0, 2, 10, 34)
    layers[0, :2, 30, 0] = torch.tensor([0.25, 0.75])
    assert decode_surfaces(layers)[0].flatten().tolist() == [60.0, 99.5, 99.5, 103.5, 123.5]


def test_misclassified_vitreous_raises_uncertainty_without_moving_surfaces():
    layers = build_layers(30, 20, 0, 2, 10, 34)
    expected, certain = decode_surfaces(layers)
    layers[0, :, 19:23] = torch.eye(len(Layer))[Layer.SUBRETINAL, :, None, None]
    surfaces, uncertainty = decode_surfaces(layers)
    assert torch.equal(surfaces, expected)
    assert (certain.max(), uncertainty[0, 0]) == (0, 8)
