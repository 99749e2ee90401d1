"""The CUDA engine's logic is the same on any torch device, so without a GPU it runs on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from maculink_models.extras import MissingExtraError
from maculink_models.runtime import devices
from maculink_models.runtime.cuda_engine import CudaEngine, _Request
from maculink_models.runtime.devices import DeviceError, resolve_device
from maculink_models.runtime.onnx_engine import OnnxEngine

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def create_images(count, columns=8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 1, 8, columns), np.uint8)


def assert_matches_onnx_engine(bundle, pixels, outputs):
    for name, expected in OnnxEngine(bundle, "tiny", 1).run(pixels).items():
        np.testing.assert_allclose(outputs[name], expected, atol=5e-3)


def limit_memory(network, max_size):
    """Records each batch's size, and fails as a full GPU does on one of over `max_size` images."""
    sizes = []

    def check_batch_size(module, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > max_size:
            raise torch.OutOfMemoryError

    network.tiny.register_forward_pre_hook(check_batch_size)
    return sizes


def test_exported_graph_matches_pytorch_at_any_width(bundle, network):
    pixels = create_images(3, columns=20)
    with torch.no_grad():
        means, cells = network.tiny(torch.tensor(pixels).float())
    assert_matches_onnx_engine(bundle, pixels, {"means": means, "cells": cells})


def test_concurrent_requests_get_their_own_outputs(bundle, network):
    engine = CudaEngine(bundle, "tiny", network, DEVICE)
    requested = [create_images(1 + seed % 3, 8 + seed % 2 * 4, seed) for seed in range(12)]
    with ThreadPoolExecutor(6) as pool:
        for pixels, outputs in zip(requested, pool.map(engine.run, requested), strict=True):
            assert_matches_onnx_engine(bundle, pixels, outputs)


def test_pending_requests_share_one_batch(bundle, network):
    engine = CudaEngine(bundle, "tiny", network, DEVICE)
    sizes, pending = limit_memory(network, 99), _Request(create_images(2, seed=1))
    engine._pending.append(pending)
    assert_matches_onnx_engine(bundle, create_images(3), engine.run(create_images(3)))
    assert_matches_onnx_engine(bundle, pending.images, pending.future.result(timeout=0))
    assert sizes == [5]


def test_out_of_memory_reduces_later_batch_sizes(bundle, network):
    engine = CudaEngine(bundle, "tiny", network, DEVICE)
    sizes = limit_memory(network, 3)
    assert_matches_onnx_engine(bundle, create_images(8), engine.run(create_images(8)))
    engine.run(create_images(4))
    assert sizes == [8, 4, 2, 2, 2, 2, 2, 2]


def test_out_of_memory_for_one_image_raises_device_error(bundle, network):
    engine = CudaEngine(bundle, "tiny", network, DEVICE)
    limit_memory(network, 0)
    with pytest.raises(DeviceError, match="too little free memory"):
        engine.run(create_images(2))


@pytest.mark.parametrize(
    ("gpu_count", "requested", "expected"),
    [(0, "auto", "cpu"), (2, "auto", "cuda:0"), (2, "cuda:1", "cuda:1"), (1, "cpu", "cpu")],
)
def test_resolves_device(monkeypatch, gpu_count, requested, expected):
    monkeypatch.setattr(devices, "_count_cuda_devices", lambda: gpu_count)
    assert resolve_device(requested) == expected


@pytest.mark.parametrize(
    ("gpu_count", "requested", "message"),
    [(0, "cuda", "no usable CUDA"), (1, "cuda:1", "1 usable CUDA"), (1, "gpu", "Unknown device")],
)
def test_missing_device_raises_device_error(monkeypatch, gpu_count, requested, message):
    monkeypatch.setattr(devices, "_count_cuda_devices", lambda: gpu_count)
    with pytest.raises(DeviceError, match=message):
        resolve_device(requested)


def test_gpu_without_cuda_extra_is_reported(monkeypatch):
    monkeypatch.setattr(devices, "_has_cuda_driver", lambda: True)
    monkeypatch.setattr("maculink_models.extras.find_spec", lambda _: None)
    assert resolve_device("auto") == "cpu"
    assert devices.is_gpu_unused("auto")
    assert not devices.is_gpu_unused("cpu")
    with pytest.raises(MissingExtraError, match=r"maculink\[cuda\]"):
        resolve_device("cuda")
