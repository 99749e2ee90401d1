"""The two training stages of the default network: synthetic lesions, then self-training."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from maculink_models.arrays import Floats
from maculink_models.oct.anatomy import CHANNELS, FINDING_CHANNELS
from maculink_models.oct.networks.segmentation import SegmentationNetwork
from maculink_models.oct.training.batches import BatchSampler
from maculink_models.oct.training.dataset import Example, generate_mirrored_edges
from maculink_models.oct.training.inference import iter_band_batches
from maculink_models.oct.training.labels import compute_sampling_weights
from maculink_models.oct.training.losses import (
    compute_classification_loss,
    compute_segmentation_loss,
    compute_teacher_loss,
)
from maculink_models.oct.training.pseudo_labels import add_pseudo_labels
from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.freezing import freeze_costly_layers
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import compute_auroc
from maculink_models.training.trainer import fit_network, move_to_device, use_mixed_precision

_MIRRORED_EDGE_SHARE = 0.04
_MAX_VALIDATION_EXAMPLES = 150
"""The score after each epoch is only logged, so a sample of `val` is sufficient."""


def fit_segmentation_network(
    network: SegmentationNetwork,
    job: TrainingJob,
    hyperparameters: Hyperparameters,
    examples: Sequence[Example],
    rows: Sequence[ManifestRow],
    teacher: SegmentationNetwork | None = None,
) -> None:
    """Train `network` in place. `examples` has one entry for each of `rows`, train and val."""
    move_to_device(network, job.device)
    if job.device == "cpu":
        freeze_costly_layers(network.encoder, first_weights=1000)
    if teacher:
        move_to_device(teacher, job.device).requires_grad_(False)
    training, validation = (
        [example for example, row in zip(examples, rows, strict=True) if row.split == split]
        for split in ("train", "val")
    )
    validation = validation[:: -(-len(validation) // _MAX_VALIDATION_EXAMPLES)]
    weights = _compute_weights(training, [row for row in rows if row.split == "train"])
    edges = list(generate_mirrored_edges(training))
    edge_weight = min(_MIRRORED_EDGE_SHARE * weights.sum() / max(len(edges), 1), weights.mean())
    weights = np.pad(weights, (0, len(edges)), constant_values=edge_weight)

    def fit_stage(name: str, stage_examples: Sequence[Example], settings: Hyperparameters) -> None:
        sampler = BatchSampler([*stage_examples, *edges], weights, job.device)

        def compute_batch_loss() -> Tensor:
            batch = sampler.sample_batch(settings.batch_size)
            with use_mixed_precision(job.device):
                cells, maps = network.compute_logits(batch.bands)
                targets = teacher.compute_logits(batch.bands) if teacher else None
            maps = maps.float()
            loss = compute_classification_loss(cells, batch) + compute_segmentation_loss(
                maps, batch
            )
            return loss + compute_teacher_loss(cells, maps, *targets) if targets else loss

        fit_network(
            network,
            compute_batch_loss,
            lambda: _compute_mean_auroc(network, validation, job.device),
            settings,
            job,
            name,
        )

    first_epochs = math.ceil(hyperparameters.epochs / 2)
    fit_stage("synthetic", training, replace(hyperparameters, epochs=first_epochs))
    if remaining_epochs := hyperparameters.epochs - first_epochs:
        labelled = add_pseudo_labels(network, training, weights, job.device)
        accepted = sum(new is not old for new, old in zip(labelled, training, strict=True))
        job.log(f"self-training: {accepted} segmentations passed the checks")
        # The other diseases are few and varied, so they converge last.
        weights[: len(training)] *= [
            1 + example.labels.get("other_disease", 0) for example in training
        ]
        rate = hyperparameters.learning_rate / 2
        fit_stage(
            "self-training",
            labelled,
            replace(hyperparameters, epochs=remaining_epochs, learning_rate=rate),
        )


def _compute_weights(examples: Sequence[Example], rows: Sequence[ManifestRow]) -> Floats:
    """Balance sources and diagnoses, and favour the scans that specificity depends on."""
    groups = [
        (row.cells.get("source"), *map(example.labels.get, (*FINDING_CHANNELS, "fluid")))
        for example, row in zip(examples, rows, strict=True)
    ]
    factors = [
        1
        + (example.labels.get("fluid") == 0) * 0.5
        + example.is_normal * 0.7
        + (example.mask is not None)
        for example in examples
    ]
    return compute_sampling_weights(rows, groups, balance=0.45) * np.array(factors, np.float32)


def _compute_mean_auroc(network: nn.Module, examples: Sequence[Example], device: str) -> float:
    logits = np.zeros((len(examples), len(CHANNELS)))
    for indices, bands in iter_band_batches(examples, device):
        logits[indices] = network(bands)[0].flatten(2).logsumexp(dim=2).cpu().numpy()
    aurocs = []
    for name in (*FINDING_CHANNELS, "fluid"):
        truth = np.array([example.labels.get(name, -1) for example in examples])
        if {0, 1} <= set(truth):
            aurocs.append(
                compute_auroc(truth[truth >= 0], logits[truth >= 0, CHANNELS.index(name)])
            )
    return float(np.mean(aurocs or [0.5]))
