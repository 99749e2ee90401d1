import numpy as np
import pytest
import torch

from benchmarks import motozawa_baseline
from maculink_models.oct.grader import OctGrader
from maculink_models.oct.motozawa_crops import CASCADE_STAGES, TRACING_BAND, extract_crops
from maculink_models.oct.networks.motozawa import MotozawaNetwork
from maculink_models.oct.preprocessing import preprocess_bscan
from maculink_models.runtime.bundle import find_bundle
from maculink_models.runtime.onnx_engine import OnnxEngine
from tests.models.oct.perturbations import build_spacing, tilt_image


def build_crops(pixels, width_mm):
    spacing = build_spacing(pixels, width_mm)
    return extract_crops(preprocess_bscan(pixels, spacing, TRACING_BAND))


def test_crops_are_centred_on_rpe_of_tilted_scan(synthetic_bscan):
    for crop in build_crops(tilt_image(synthetic_bscan("normal"), 10), 6.0).pixels:
        bright = np.nonzero(crop[:, 108:116].mean(axis=1) > 170)[0]
        assert crop.shape == (224, 224)
        assert 110 <= bright[-1] <= 122


def test_crops_cover_central_six_millimetres(synthetic_bscan):
    crops = build_crops(np.pad(synthetic_bscan("normal"), ((0, 0), (128, 128)), "reflect"), 9.0)
    assert crops.bscan_shape == (496, 744)
    assert [left - 124 for _, left in crops.corners] == [0, 135, 272]


def test_crop_map_is_restored_to_crop_position(synthetic_bscan):
    crops = build_crops(synthetic_bscan("normal"), 6.0)
    maps = np.zeros((3, 7, 7), np.float32)
    maps[2, 3, 3] = 1
    row, column = np.unravel_index(crops.restore_maps(maps, (496, 496)).argmax(), (496, 496))
    assert (row, column) == pytest.approx(np.add(crops.corners[2], 112), abs=1)


def test_network_matches_table_one():
    layers = list(MotozawaNetwork().features)
    widths = [layer.out_channels for layer in layers if isinstance(layer, torch.nn.Conv2d)]
    assert widths == [32, 32, 64, 64, 64, 64, 128, 128, 256]
    assert sum(isinstance(layer, torch.nn.MaxPool2d) for layer in layers) == 5


def test_activation_map_equals_gradient_times_features():
    torch.manual_seed(0)
    network, features = MotozawaNetwork().eval(), []
    network.features.register_forward_hook(lambda module, inputs, output: features.append(output))
    logit, activation = network(torch.rand(1, 1, 96, 96) * 255)
    (gradient,) = torch.autograd.grad(logit, features[0])
    torch.testing.assert_close(
        activation, (gradient * features[0]).sum(dim=1) * 9, atol=1e-7, rtol=1e-3
    )


def test_cascade_assesses_fluid_only_with_amd(synthetic_bscan):
    pair = np.stack([synthetic_bscan("normal"), synthetic_bscan("fluid")])
    (normal, wet), maps = OctGrader(find_bundle("oct-motozawa")).grade(pair, build_spacing(pair))
    assert (normal.amd.present, normal.fluid) == (False, None)
    assert (wet.amd.present, wet.fluid.present) == (True, True)
    assert not maps["fluid"][0].any()
    assert maps["fluid"][1].max() > 128


def test_speed_baseline_computes_same_logits_as_engine(synthetic_bscan):
    crops = motozawa_baseline.extract_volume_crops(
        synthetic_bscan("drusen")[None], build_spacing(synthetic_bscan("drusen"))
    )
    eager = motozawa_baseline.build_eager_baseline()(crops)
    engines = (OnnxEngine(find_bundle("oct-motozawa"), stage, 1) for stage in CASCADE_STAGES)
    onnx = [engine.run(crops)["logits"] for engine in engines]
    assert np.shape(eager) == (2, 3)
    np.testing.assert_allclose(eager, onnx, atol=1e-2)
