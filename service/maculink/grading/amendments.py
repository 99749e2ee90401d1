"""Changes to a bundle's manifest that need no training: checked devices and thresholds."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maculink_models.calibration import OperatingPoint
from maculink_models.errors import MaculinkError
from maculink_models.runtime.bundle import Bundle
from maculink_models.types import Kind


@dataclass(frozen=True)
class Amendment:
    action: str
    """The action of its audit entry."""
    description: str
    changes: Mapping[str, Any]
    """The manifest entries to replace."""


def get_thresholds(bundle: Bundle) -> dict[str, float]:
    """Return the threshold of each finding of `bundle`, as a calibrated probability."""
    entries = _get_operating_point_entries(bundle.thresholds)
    return {key: OperatingPoint.from_manifest(entry).probability for key, entry in entries.items()}


def build_device_amendment(bundle: Bundle, manufacturer: str, model: str) -> Amendment:
    """Return the change that lists a device as checked. A blank `model` means every model."""
    bundle.require_kind(Kind.OCT)
    manufacturer, model = manufacturer.strip(), model.strip()
    # Names are matched by their ASCII words, and a name with none would match every device.
    for name in (manufacturer, model or manufacturer):
        if not any(character.isascii() and character.isalnum() for character in name):
            raise MaculinkError(
                f"The device name {name!r} has no Latin letter or digit. Give the Manufacturer "
                "and Manufacturer's Model Name that the device sends."
            )
    device_name = f"{manufacturer} {model or '(every model)'}"
    if bundle.is_checked_on(manufacturer, model):
        raise MaculinkError(f"{device_name} is already a checked device of {bundle.name}.")
    devices = [*bundle.manifest["checked_devices"], {"manufacturer": manufacturer, "model": model}]
    return Amendment("approve device", f"approved {device_name}", {"checked_devices": devices})


def build_threshold_amendment(bundle: Bundle, finding: str, probability: float) -> Amendment:
    """Return the change that moves the threshold of `finding` to `probability`, in (0, 1)."""
    current = get_thresholds(bundle)
    if finding not in current:
        raise MaculinkError(
            f"{bundle.name} has no finding {finding!r}. Its findings are {', '.join(current)}."
        )
    if not 0 < probability < 1:
        raise MaculinkError(
            f"A threshold is a probability between 0 and 1, such as 0.15, not {probability:g}."
        )
    if math.isclose(probability, current[finding]):
        raise MaculinkError(f"The threshold of {finding} is already {probability:g}.")
    thresholds = copy.deepcopy(bundle.thresholds)
    entry = _get_operating_point_entries(thresholds)[finding]
    if "logit" in entry:
        point = OperatingPoint.from_probability(probability, entry["slope"], entry["offset"])
        entry["logit"] = point.logit
    else:
        entry["probability"] = probability
    description = f"moved the {finding} threshold from {current[finding]:.3g} to {probability:g}"
    return Amendment("set threshold", description, {"thresholds": thresholds})


def _get_operating_point_entries(thresholds: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Fundus bundles nest the entries under `findings`; OCT bundles list them beside scalars."""
    entries = thresholds.get("findings", thresholds)
    return {
        key: entry for key, entry in entries.items() if isinstance(entry, dict) and "slope" in entry
    }
