"""Training as in the paper: the AMD network first, then the fluid network from its weights."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from maculink_models.arrays import Pixels
from maculink_models.calibration import OperatingPoint
from maculink_models.oct.motozawa_crops import (
    CASCADE_STAGES,
    PAPER_CROPS,
    TRACING_BAND,
    extract_crops,
)
from maculink_models.oct.networks.motozawa import MotozawaNetwork, build_cascade
from maculink_models.oct.training.labels import (
    compute_sampling_weights,
    derive_labels,
    is_normal,
    require_both_classes,
)
from maculink_models.oct.training.loading import iter_bscans, load_parent_network
from maculink_models.oct.training.thresholds import (
    UNCALIBRATED,
    list_checked_devices,
    predict_logits,
    select_labelled_logits,
)
from maculink_models.runtime.bundle import Bundle
from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.export import BundleSpec, Graph, calibrate_and_export
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import compute_auroc, find_roc_threshold, fit_calibration
from maculink_models.training.plots import plot_learning_curves
from maculink_models.training.trainer import (
    TrainingError,
    fit_network,
    move_to_device,
    use_mixed_precision,
)
from maculink_models.types import Kind

HYPERPARAMETERS = Hyperparameters(
    12, 40, batch_size=11, learning_rate=3e-4, anneal=False, keep_best=True
)
"""Eleven B-scans give 33 crops, the nearest to the paper's batch of 32."""

type LearningCurves = Mapping[str, Sequence[tuple[float, float]]]
"""For each run, the loss and the AUROC on `val` of each epoch."""

_LIMITS = (
    "Fluid is looked for only in a B-scan with AMD, and is otherwise reported as not assessed. "
    "Oedema without AMD is therefore missed, and counts as missed in the figures.",
    "Only the central 6 mm of a B-scan is graded, and a disc-centred scan is not recognised.",
    "It is shipped for comparison with the paper. Use `oct-default` on patients: a scan in which "
    "fluid was not assessed cannot clear an eye, so nearly every normal eye needs review.",
    "The splits are by patient and are not the publishers'. CNV stands in for the paper's "
    "exudative AMD, and DRUSEN for its dry AMD.",
)


def train(job: TrainingJob, rows: Sequence[ManifestRow]) -> Bundle:
    """Train both networks on `train`, set their thresholds on `val`, and write the bundle."""
    if job.backbone or job.teacher:
        raise TrainingError(
            "The paper's method has its own network: omit --backbone and --teacher."
        )
    require_both_classes([row for row in rows if _is_used_by("amd", row)], "amd")
    require_both_classes(
        [row for row in rows if _is_used_by("fluid", row)], "fluid", " with amd = 1"
    )
    crops = np.stack(
        [extract_crops(bscan).pixels for bscan in iter_bscans(job, rows, TRACING_BAND)]
    )
    network, curves = _fit_cascade(job, crops, rows)
    plot_learning_curves(curves, job.output_directory / "transfer.png")
    return _export_cascade(network, curves, job, rows)


def _fit_cascade(
    job: TrainingJob, crops: Pixels, rows: Sequence[ManifestRow]
) -> tuple[nn.Module, LearningCurves]:
    """Also train a fluid network from scratch, for the paper's comparison, and discard it."""
    torch.manual_seed(job.seed)
    network = load_parent_network(job.start_from, "motozawa") if job.start_from else build_cascade()
    untrained = MotozawaNetwork()
    amd, fluid = (network.get_submodule(name) for name in CASCADE_STAGES)
    scans = torch.from_numpy(crops).to(job.device)
    _fit_stage(amd, "amd", "amd", job, scans, rows)
    if not job.start_from:
        fluid.load_state_dict(copy.deepcopy(amd.state_dict()))
    return network, {
        "transfer": _fit_stage(fluid, "fluid", "fluid", job, scans, rows),
        "from scratch": _fit_stage(untrained, "fluid", "fluid-from-scratch", job, scans, rows),
    }


def _export_cascade(
    network: nn.Module, curves: LearningCurves, job: TrainingJob, rows: Sequence[ManifestRow]
) -> Bundle:
    validation = [row for row in rows if row.split == "val"]

    def choose_thresholds(draft: Bundle) -> Mapping[str, Any]:
        predictions, thresholds = predict_logits(draft, job, validation), {}
        for name in CASCADE_STAGES:
            labels = [derive_labels(row) if _is_used_by(name, row) else {} for row in validation]
            truth, logits = select_labelled_logits(labels, predictions, name)
            point = OperatingPoint(
                find_roc_threshold(truth, logits), *fit_calibration(truth, logits)
            )
            thresholds[name] = asdict(point)
        return thresholds

    hyperparameters = job.resolve_hyperparameters(HYPERPARAMETERS)
    graph = Graph((1, PAPER_CROPS.crop, PAPER_CROPS.crop), ("logits", "maps"))
    spec = BundleSpec(
        kind=Kind.OCT,
        architecture={"method": "motozawa"},
        graphs=dict.fromkeys(CASCADE_STAGES, graph),
        trained_steps=hyperparameters.epochs * hyperparameters.steps_per_epoch,
        preprocessing=asdict(PAPER_CROPS),
        # With a threshold of 0, the draft runs both networks on every scan.
        thresholds=dict.fromkeys(CASCADE_STAGES, UNCALIBRATED | {"probability": 0.0}),
        checked_devices=list_checked_devices(job, rows),
        training={**job.build_training_record(rows), "notes": _format_comparison(curves)},
        summary="The two-network cascade of Motozawa et al., 2019, on three crops of a B-scan.",
        limits=_LIMITS,
    )
    return calibrate_and_export(network, spec, job, choose_thresholds)


def _is_used_by(name: str, row: ManifestRow) -> bool:
    """Return whether the stage `name` uses `row`. The paper has only normal eyes and AMD."""
    labels = derive_labels(row)
    if name == "amd":
        return labels.get("amd") == 1 or is_normal({"fluid": 0, **labels})
    return labels.get("amd") == 1 and "fluid" in labels


def _fit_stage(
    network: nn.Module,
    name: str,
    stage: str,
    job: TrainingJob,
    scans: Tensor,
    rows: Sequence[ManifestRow],
) -> list[tuple[float, float]]:
    move_to_device(network, job.device)
    hyperparameters = job.resolve_hyperparameters(HYPERPARAMETERS)
    truth = torch.tensor(
        [derive_labels(row).get(name, 0.0) for row in rows], device=job.device
    ).float()
    is_training, is_validation = (
        torch.tensor([_is_used_by(name, row) and row.split == split for row in rows]).to(job.device)
        for split in ("train", "val")
    )
    diagnoses = [(row.labels["amd"], row.labels["fluid"]) for row in rows]
    weights = torch.from_numpy(compute_sampling_weights(rows, diagnoses, balance=0.75))
    weights = weights.to(job.device) * is_training
    balanced = weights / torch.where(truth == 1, weights @ truth, weights @ (1 - truth))

    def compute_max_logits(batch: Tensor) -> Tensor:
        with use_mixed_precision(job.device, on_cpu=True):
            logits: Tensor = network(batch.flatten(0, 1)[:, None])[0]
        return logits.float().view(len(batch), -1).amax(dim=1)

    def compute_batch_loss() -> Tensor:
        indices = torch.multinomial(balanced, hyperparameters.batch_size, replacement=True)
        logits = compute_max_logits(_augment_crops(scans[indices].float()))
        return functional.binary_cross_entropy_with_logits(logits, truth[indices])

    def compute_validation_auroc() -> float:
        batches = scans[is_validation].split(hyperparameters.batch_size)  # type: ignore[no-untyped-call]
        logits = torch.cat([compute_max_logits(batch.float()) for batch in batches])
        return compute_auroc(truth[is_validation].cpu().numpy(), logits.cpu().numpy())

    history = fit_network(
        network, compute_batch_loss, compute_validation_auroc, hyperparameters, job, stage
    )
    return [(epoch.loss, epoch.score) for epoch in history]


def _augment_crops(scans: Tensor) -> Tensor:
    """Mirror half the scans, and move each by up to 22 pixels and 15 degrees."""
    flip, angle, shift_x, shift_y = torch.rand(4, len(scans), device=scans.device) * 2 - 1
    cos, sin = (angle * math.radians(15)).cos(), (angle * math.radians(15)).sin()
    matrix = [cos * flip.sign(), -sin, shift_x / 10, sin * flip.sign(), cos, shift_y / 5]
    grid = functional.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), list(scans.shape), False)
    return functional.grid_sample(scans, grid, padding_mode="reflection", align_corners=False)


def _format_comparison(curves: LearningCurves) -> list[str]:
    lines = [
        f"- {name.capitalize()}: AUROC on `val` {epochs[0][1]:.3f} after the first epoch and "
        f"{max(score for _, score in epochs):.3f} at best; last training loss {epochs[-1][0]:.3f}."
        for name, epochs in curves.items()
    ]
    return [
        "## The fluid network, by transfer and from scratch",
        "\n".join(lines),
        "![Training loss and AUROC by epoch](transfer.png)",
    ]
