"""Inference on a GPU: half precision, channels last, and batches across callers."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from maculink_models.arrays import Outputs, Pixels
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.devices import DeviceError

_BATCH_PIXELS = 1 << 25


@dataclass(eq=False)
class _Request:
    images: Pixels
    future: Future[Outputs] = field(default_factory=Future)


class CudaEngine:
    """One copy of the network, shared by any number of threads.

    The thread that acquires the GPU lock also runs all pending requests, so the batch size grows
    with the load and no request is delayed to fill a batch.
    """

    def __init__(self, bundle: Bundle, graph: str, network: nn.Module, device: str) -> None:
        self._device = torch.device(device)
        self._output_names: list[str] = bundle.manifest["graphs"][graph]["outputs"]
        network = network.get_submodule(graph).eval()
        fold_batch_norms(network, torch.zeros(1, *bundle.manifest["graphs"][graph]["input_shape"]))
        self._network = network.to(self._device, torch.half, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._batch_pixels = _BATCH_PIXELS
        self._pending: list[_Request] = []
        self._pending_lock = threading.Lock()
        self._gpu_lock = threading.Lock()

    def run(self, images: Pixels) -> Outputs:
        """Return the named outputs. Raises `DeviceError` if one image does not fit in memory."""
        request = _Request(images)
        with self._pending_lock:
            self._pending.append(request)
        with self._gpu_lock:
            if not request.future.done():
                self._process_requests(self._pop_pending(images.shape[1:]))
        return request.future.result()

    def _pop_pending(self, shape: tuple[int, ...]) -> list[_Request]:
        with self._pending_lock:
            matching = [request for request in self._pending if request.images.shape[1:] == shape]
            self._pending = [
                request for request in self._pending if request.images.shape[1:] != shape
            ]
        return matching

    def _process_requests(self, requests: list[_Request]) -> None:
        try:
            outputs = self._run_all([request.images for request in requests])
        except BaseException as error:  # raised again in every caller
            for request in requests:
                request.future.set_exception(error)
            return
        start = 0
        for request in requests:
            rows = slice(start, start + len(request.images))
            request.future.set_result({name: value[rows] for name, value in outputs.items()})
            start = rows.stop

    @torch.inference_mode()
    def _run_all(self, parts: list[Pixels]) -> Outputs:
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        pinned = torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.concatenate(parts, out=pinned.numpy())
        pixels = pinned[0].numel()
        while True:
            size = min(len(pinned), max(1, self._batch_pixels // pixels))
            try:
                batches = [self._forward(batch) for batch in pinned.split(size)]  # type: ignore[no-untyped-call]
                return {
                    name: torch.cat(values).float().cpu().numpy()
                    for name, values in zip(
                        self._output_names, zip(*batches, strict=True), strict=True
                    )
                }
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise DeviceError(
                        f"{self._device} has too little free memory for one image. "
                        "Free some, or set the device to cpu."
                    ) from error
                self._batch_pixels = size // 2 * pixels
            torch.cuda.empty_cache()

    def _forward(self, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        images = batch.to(self._device, non_blocking=True)
        return tuple(self._network(images.to(torch.half, memory_format=torch.channels_last)))


@torch.no_grad()
def fold_batch_norms(network: nn.Module, example: torch.Tensor) -> None:
    """Merge each batch normalisation into the convolution that feeds it, in place."""
    last_convolution: list[tuple[nn.Conv2d, torch.Tensor]] = []
    pairs: dict[str, nn.Conv2d] = {}
    names = {module: name for name, module in network.named_modules()}

    def record_call(
        module: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> None:
        if isinstance(module, nn.Conv2d):
            last_convolution[:] = [(module, output)]
        elif last_convolution and inputs[0] is last_convolution[0][1]:
            pairs[names[module]] = last_convolution[0][0]

    hooked_modules = (module for module in names if isinstance(module, nn.Conv2d | nn.BatchNorm2d))
    hooks = [module.register_forward_hook(record_call) for module in hooked_modules]
    network(example)
    for hook in hooks:
        hook.remove()
    for name, conv in pairs.items():
        norm = network.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm's normalisation layers include the activation.
        network.set_submodule(name, getattr(norm, "act", nn.Identity()))
