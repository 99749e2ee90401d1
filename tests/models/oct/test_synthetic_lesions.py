from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from maculink_models.oct.anatomy import CHANNELS, Surface
from maculink_models.oct.preprocessing import find_retina
from maculink_models.oct.training.batches import BatchSampler
from maculink_models.oct.training.bscan_batch import interpolate_pixels
from maculink_models.oct.training.dataset import BAND_CONFIG, build_example, trace_normal_example
from maculink_models.oct.training.masks import NO_FLUID, UNTYPED_FLUID
from tests.models.oct.perturbations import build_spacing

NORMAL_LABELS = dict.fromkeys(("amd", "wet_amd", "other_disease", "fluid", "irf", "srf"), 0.0)


@pytest.fixture(scope="module")
def example(synthetic_bscan):
    pixels = synthetic_bscan("normal")
    retina = find_retina(pixels, build_spacing(pixels), BAND_CONFIG)
    return trace_normal_example(build_example(retina, NORMAL_LABELS))


@pytest.fixture(scope="module")
def batch(example):
    torch.manual_seed(0)
    return BatchSampler([example], np.ones(1, np.float32), "cpu").sample_batch(64)


def test_tracer_finds_fovea_and_thickness(example):
    thickness_um = np.ptp(example.surfaces, axis=0) * BAND_CONFIG.axial_mm * 1000
    assert example.fovea_column == pytest.approx(144, abs=3)
    assert 220 < thickness_um[144] < 270 < thickness_um[90] < 370


def test_surfaces_move_with_image(batch):
    images = functional.avg_pool2d(batch.bands, (1, 2))
    ilm, columns = batch.surfaces[:, Surface.ILM, None], torch.arange(images.shape[3])
    above, below = (
        interpolate_pixels(images, ilm.nan_to_num() + offset, columns) for offset in (-4, 4)
    )
    contrast = (below - above).masked_fill(ilm.isnan(), torch.nan).nanmean(dim=(1, 2, 3))
    assert contrast[~contrast.isnan()].min() > 20
    assert batch.surfaces.diff(dim=1).nan_to_num().min() >= -1e-3


@pytest.mark.parametrize(("index", "name"), [(0, "irf"), (1, "srf")])
def test_fluid_lies_in_its_layer_and_matches_its_label(batch, index, name):
    is_fluid = batch.lesions[:, index] > 0.9
    rows = torch.arange(is_fluid.shape[1])[:, None] * 2 + 0.5
    is_outside = (rows < batch.surfaces[:, index] - 2) | (rows > batch.surfaces[:, index + 1] + 2)
    assert not (is_fluid & is_outside).any()
    labels = batch.labels[:, CHANNELS.index(name)]
    assert (labels == 1).sum() >= 4
    assert (batch.lesions[labels == 1, index].sum(dim=(1, 2)) > 4).all()
    assert not is_fluid[labels == 0].any()


def test_binary_mask_labels_neither_fluid_type_nor_ped(example):
    mask = np.full(np.array(example.band.shape) // 2, NO_FLUID, np.uint8)
    mask[55:65, 60:80] = UNTYPED_FLUID
    masked = replace(example, labels={"fluid": 1}, surfaces=None, mask=mask)
    batch = BatchSampler([masked], np.ones(1, np.float32), "cpu").sample_batch(2)
    is_fluid = batch.untyped_fluid[:, 0]
    assert is_fluid.any()
    assert torch.equal(batch.lesions[:, 0].isnan(), is_fluid)
    assert torch.equal(batch.lesions[:, 2].isnan(), ~is_fluid)
