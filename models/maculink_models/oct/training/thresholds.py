"""Calibration on `val`, through the grader and the exported engine."""

from collections.abc import Mapping, Sequence

from maculink_models.oct.grader import OctGrader
from maculink_models.runtime.bundle import Bundle
from maculink_models.training.config import TrainingJob
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.trainer import TrainingError

UNCALIBRATED = {"slope": 1.0, "offset": 0.0, "probability": 0.5}
_SPECTRALIS = {"manufacturer": "Heidelberg", "model": "Spectralis"}


def predict_logits(
    bundle: Bundle, job: TrainingJob, rows: Sequence[ManifestRow]
) -> list[Mapping[str, float]]:
    """Return each row's uncalibrated logits by finding. A rejected B-scan has none."""
    grader = OctGrader(bundle, job.device)
    bscans = map(job.images.load_bscan, rows)
    return [next(grader.predict(pixels[None], spacing)).logits for pixels, spacing in bscans]


def select_labelled_logits(
    labels: Sequence[Mapping[str, float]], logits: Sequence[Mapping[str, float]], name: str
) -> tuple[list[bool], list[float]]:
    """Return the label and the logit of the finding `name` for each scan that has both.

    Raises `TrainingError` unless both classes remain.
    """
    pairs = [
        (bool(label[name]), logit[name])
        for label, logit in zip(labels, logits, strict=True)
        if name in label and name in logit
    ]
    if len({truth for truth, _ in pairs}) < 2:
        raise TrainingError(
            f"Too few val scans were gradable to set a threshold for {name}. "
            "Check them with `maculink grade`, and add more."
        )
    return [truth for truth, _ in pairs], [logit for _, logit in pairs]


def list_checked_devices(job: TrainingJob, rows: Sequence[ManifestRow]) -> list[dict[str, str]]:
    """Return the devices that `val` names, and those of the bundle that was adapted."""
    named = {
        (row.cells.get("manufacturer", ""), row.cells.get("model", ""))
        for row in rows
        if row.split == "val"
    }
    devices = [{"manufacturer": make, "model": model} for make, model in sorted(named) if make]
    inherited = job.start_from.manifest["checked_devices"] if job.start_from else []
    return devices + [device for device in inherited if device not in devices] or [_SPECTRALIS]
