"""Optional dependencies, which are installed as extras of the distribution."""

from importlib.util import find_spec

from maculink_models.errors import MaculinkError

_EXTRA_MODULES = {
    "train": ("torch", "timm", "onnx", "scipy", "sklearn", "skimage", "matplotlib"),
    "cuda": ("torch", "timm"),
    "heidelberg": ("eyepy",),
}


class MissingExtraError(MaculinkError):
    pass


def has_extra(extra: str) -> bool:
    """Return whether the modules of `extra` are installed, without importing them."""
    return all(find_spec(module) for module in _EXTRA_MODULES[extra])


def require_extra(extra: str, feature: str) -> None:
    """Raise `MissingExtraError`, which names `feature`, unless `extra` is installed."""
    if not has_extra(extra):
        raise MissingExtraError(
            f"{feature} needs the {extra} extra. Run: pip install 'maculink[{extra}]'"
        )
