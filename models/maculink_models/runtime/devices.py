"""Selection of the device on which a network runs."""

import ctypes
import re

from maculink_models.errors import MaculinkError
from maculink_models.extras import has_extra, require_extra

UNUSED_GPU_MESSAGE = (
    'device = "auto" uses the CPU: this machine has an NVIDIA driver, but the cuda extra is not '
    "installed. To use the GPU, run: pip install 'maculink[cuda]'"
)


class DeviceError(MaculinkError):
    pass


def resolve_device(requested: str) -> str:
    """Resolve "auto", "cpu", "cuda" or "cuda:N" to "cpu" or "cuda:N".

    Raises `DeviceError` if the name is invalid or the GPU is absent, and `MissingExtraError` if
    a GPU is requested without the `cuda` extra.
    """
    if requested == "cpu":
        return "cpu"
    if requested == "auto":
        return "cuda:0" if _count_cuda_devices() else "cpu"
    match = re.fullmatch(r"cuda(?::(\d+))?", requested)
    if not match:
        raise DeviceError(f"Unknown device {requested!r}. Use auto, cpu, cuda or cuda:N.")
    require_extra("cuda", f"The device {requested}")
    index, count = int(match[1] or 0), _count_cuda_devices()
    if index >= count:
        raise DeviceError(
            f"The device {requested} was requested, but this machine has {count or 'no'} usable "
            f"CUDA device{'' if count == 1 else 's'}. Check `nvidia-smi`, or set the device "
            "to auto."
        )
    return f"cuda:{index}"


def is_gpu_unused(requested: str) -> bool:
    """Return whether "auto" resolves to the CPU only because the `cuda` extra is missing."""
    return requested == "auto" and _has_cuda_driver() and not has_extra("cuda")


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _count_cuda_devices() -> int:
    # Importing torch takes seconds and hundreds of megabytes, so check for the driver first.
    if not (_has_cuda_driver() and has_extra("cuda")):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
