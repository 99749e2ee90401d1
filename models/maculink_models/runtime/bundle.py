"""A bundle: the directory with one trained model, its manifest and its model card."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from maculink_models.errors import MaculinkError
from maculink_models.types import Kind

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
CARD_FILE = "CARD.md"
SHIPPED_BUNDLES_DIRECTORY = Path(__file__).parent.parent / "bundles"

# The manifest keys that affect results. Metrics and text can change under the same version.
_CHECKSUMMED_KEYS = (
    "kind",
    "architecture",
    "graphs",
    "preprocessing",
    "thresholds",
    "checked_devices",
    "trained_steps",
)


class BundleError(MaculinkError):
    pass


@dataclass(frozen=True)
class Bundle:
    path: Path
    name: str
    kind: Kind
    version: str
    manifest: Mapping[str, Any] = field(repr=False, compare=False)

    @classmethod
    def open(cls, path: Path | str, *, verify: bool = True) -> Self:
        """Read the bundle in the directory `path`.

        With `verify=False` the weights are not hashed, which suffices for listing bundles.
        Raises `BundleError` if the bundle is missing, damaged, edited or untrained.
        """
        path = Path(path)
        try:
            manifest = json.loads((path / MANIFEST_FILE).read_bytes())
            checksum = compute_checksum(path, manifest) if verify else manifest["checksum"]
            bundle = cls(path, manifest["name"], Kind(manifest["kind"]), checksum[:12], manifest)
            intact, trained = checksum == manifest["checksum"], manifest["trained_steps"] > 0
        except OSError as error:
            raise BundleError(
                f"{path} is not a bundle: cannot read {Path(error.filename or path).name} "
                f"({error.strerror}). Give a directory that `maculink train` wrote."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise BundleError(
                f"The bundle {path} has a damaged {MANIFEST_FILE} ({error!r}). "
                "Restore it from a copy."
            ) from error
        if not intact:
            raise BundleError(
                f"The bundle {path} does not match its checksum: it was damaged or edited after "
                "training. Restore it from a copy, or train it again."
            )
        if not trained:
            raise BundleError(f"The bundle {path} was never trained. Run `maculink train`.")
        return bundle

    @property
    def architecture(self) -> Mapping[str, Any]:
        return dict(self.manifest["architecture"])

    @property
    def preprocessing(self) -> Mapping[str, Any]:
        return dict(self.manifest["preprocessing"])

    @property
    def thresholds(self) -> Mapping[str, Any]:
        return dict(self.manifest["thresholds"])

    def is_checked_on(self, manufacturer: str, model: str) -> bool:
        """Return whether the bundle was validated on this manufacturer and model of device.

        Device names vary ("Heidelberg Engineering GmbH", "SPECTRALIS OCT2"), so a listed name
        matches if all its words occur. A blank listed model matches any model.
        """
        return any(
            _split_words(device["manufacturer"]) <= _split_words(manufacturer)
            and _split_words(device["model"]) <= _split_words(model)
            for device in self.manifest["checked_devices"]
        )

    def require_kind(self, kind: Kind) -> None:
        """Raise `BundleError` unless the bundle grades images of `kind`."""
        if self.kind != kind:
            raise BundleError(
                f"The bundle {self.name} grades {self.kind} images, not {kind}. "
                f"Choose one such as {kind}-default."
            )


def get_graph_filename(graph: str) -> str:
    """Return the name of the ONNX file of `graph`."""
    return f"{graph}.onnx"


def compute_checksum(path: Path, manifest: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the weights and graphs in `path` and the result-affecting keys."""
    digest = hashlib.sha256(
        json.dumps({key: manifest[key] for key in _CHECKSUMMED_KEYS}, sort_keys=True).encode()
    )
    for name in (WEIGHTS_FILE, *map(get_graph_filename, sorted(manifest["graphs"]))):
        with (path / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def list_shipped_bundles(*, verify: bool = True) -> list[Bundle]:
    """Open every bundle in the package, in order of name."""
    return [
        Bundle.open(manifest_path.parent, verify=verify)
        for manifest_path in sorted(SHIPPED_BUNDLES_DIRECTORY.glob(f"[!.]*/{MANIFEST_FILE}"))
    ]


def open_default_bundle(kind: Kind) -> Bundle:
    """Open the shipped default bundle for `kind`."""
    return Bundle.open(SHIPPED_BUNDLES_DIRECTORY / f"{kind}-default")


def find_bundle(name_or_path: Path | str) -> Bundle:
    """Open a bundle by its directory, or a shipped one by its name."""
    path = Path(name_or_path)
    shipped = (
        not (path / MANIFEST_FILE).exists()
        and (SHIPPED_BUNDLES_DIRECTORY / path / MANIFEST_FILE).exists()
    )
    return Bundle.open(SHIPPED_BUNDLES_DIRECTORY / path if shipped else path)


def amend_bundle(bundle: Bundle, **changes: Any) -> Bundle:
    """Replace manifest entries, such as `thresholds`, in place, and recompute the checksum."""
    write_manifest(bundle.path, {**bundle.manifest, **changes})
    return Bundle.open(bundle.path)


def write_manifest(directory: Path, manifest: Mapping[str, Any]) -> None:
    """Atomically write `manifest` into `directory`, with the checksum of the files there."""
    normalized = json.loads(json.dumps(manifest))
    normalized["checksum"] = compute_checksum(directory, normalized)
    temporary_path = directory / f".{MANIFEST_FILE}"
    temporary_path.write_text(json.dumps(normalized, indent=1) + "\n", encoding="utf-8")
    temporary_path.replace(directory / MANIFEST_FILE)


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.casefold()))
