"""The interface through which graders run a network on any device."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from maculink_models.arrays import Floats, Outputs, Pixels
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.devices import resolve_device

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Engine", "Floats", "Outputs", "count_usable_cores", "open_engine"]


class Engine(Protocol):
    def run(self, images: Pixels) -> Outputs:
        """Return the named outputs for (images, channels, rows, columns). Thread-safe."""


def open_engine(
    bundle: Bundle,
    graph: str,
    device: str,
    threads: int | None,
    load: "Callable[[Bundle], nn.Module]",
) -> Engine:
    """Open the graph named `graph` of `bundle` on `device`.

    `threads` limits the CPU cores; None uses all. `load` returns the bundle's torch network, and
    is called for a GPU only. Raises `DeviceError` if `device` is not available.
    """
    if device == "cpu":
        from maculink_models.runtime.onnx_engine import OnnxEngine

        return OnnxEngine(bundle, graph, threads or count_usable_cores())

    cuda_device = resolve_device(device)
    from maculink_models.runtime.cuda_engine import CudaEngine

    return CudaEngine(bundle, graph, load(bundle), cuda_device)


def count_usable_cores() -> int:
    """Return the number of CPU cores in this process's affinity mask."""
    # os.process_cpu_count() needs Python 3.13, and this package also runs on 3.12.
    return len(os.sched_getaffinity(0))
