import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from maculink_models.training.export import BundleSpec, Graph, write_bundle
from maculink_models.types import Kind


class Tiny(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 4, 3), BatchNormAct2d(4), nn.Conv2d(4, 2, 1))
        self[1].running_mean.normal_()

    def forward(self, images):
        cells = super().forward(images / 255)
        return cells.mean(dim=(2, 3)), cells


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.ModuleDict({"tiny": Tiny()}).eval()


@pytest.fixture
def spec():
    return BundleSpec(
        Kind.OCT,
        architecture={},
        graphs={"tiny": Graph((1, 8, 8), ("means", "cells"), any_width=True)},
        trained_steps=1,
        thresholds={"fluid": 0.5},
        checked_devices=[{"manufacturer": "Heidelberg", "model": "Spectralis"}],
    )


@pytest.fixture
def bundle(tmp_path, network, spec):
    return write_bundle(tmp_path / "tiny", network, spec)
