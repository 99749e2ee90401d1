"""The training procedures of the default network and of the paper's network."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from maculink_models.fundus.config import AMD
from maculink_models.fundus.networks.chen import Branch, ChenNetwork
from maculink_models.fundus.networks.compact import CompactNetwork
from maculink_models.fundus.training.data_loader import (
    Batch,
    SeededBatchLoader,
    move_batch_to_device,
)
from maculink_models.fundus.training.dataset import FundusDataset
from maculink_models.fundus.training.labels import get_label
from maculink_models.fundus.training.losses import compute_compact_loss, compute_task_losses
from maculink_models.fundus.training.samples import FundusSample
from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.freezing import freeze_costly_layers
from maculink_models.training.metrics import compute_auroc
from maculink_models.training.trainer import fit_network, use_mixed_precision

COMPACT_HYPERPARAMETERS = Hyperparameters(
    epochs=5, steps_per_epoch=300, batch_size=64, learning_rate=1e-3, weight_decay=0.05
)
FINE_TUNING_HYPERPARAMETERS = replace(
    COMPACT_HYPERPARAMETERS, steps_per_epoch=100, batch_size=32, learning_rate=1e-4, keep_best=True
)
PAPER_HYPERPARAMETERS = Hyperparameters(
    epochs=200,
    steps_per_epoch=1,
    batch_size=16,
    learning_rate=1e-4,
    anneal=False,
    keep_best=True,
    early_stopping_epochs=10,
)
_HEAD_EARLY_STOPPING_EPOCHS = 5
_CPU_FROZEN_WEIGHT_COUNT = 65_800
"""EfficientNet-B0's stem and first three stages."""


def fit_compact_network(
    network: CompactNetwork,
    teacher: CompactNetwork | None,
    train_samples: Sequence[FundusSample],
    val_samples: Sequence[FundusSample],
    hyperparameters: Hyperparameters,
    job: TrainingJob,
) -> int:
    """Train `network` in place, and return the number of optimiser steps."""
    dataset = FundusDataset(train_samples, network.architecture)
    loader = SeededBatchLoader(dataset.draw_example, hyperparameters, job.device)
    labelled = [sample for sample in val_samples if get_label(sample.row, AMD) is not None]
    val_dataset = FundusDataset(labelled, network.architecture)
    if job.device == "cpu":
        freeze_costly_layers(network.trunk, first_weights=_CPU_FROZEN_WEIGHT_COUNT)

    def compute_batch_loss() -> Tensor:
        batch = loader.get_batch()
        with use_mixed_precision(job.device, on_cpu=True):
            with torch.no_grad():
                teacher_predictions = teacher.predict(batch["image"]) if teacher else None
            predictions = network.predict(batch["image"])
        return compute_compact_loss(network, predictions, batch, teacher_predictions)

    def compute_val_auroc() -> float:
        logits = []
        for batch in val_dataset.iter_batches(hyperparameters.batch_size, include_composites=False):
            with use_mixed_precision(job.device):
                images = move_batch_to_device(batch, job.device)["image"]
                logits.append(network.predict(images)[AMD][:, 0].float().cpu())
        labels = torch.tensor([get_label(sample.row, AMD) for sample in labelled])
        return compute_auroc(labels.numpy(), torch.cat(logits).numpy())

    history = fit_network(
        network, compute_batch_loss, compute_val_auroc, hyperparameters, job, "grade"
    )
    return len(history) * hyperparameters.steps_per_epoch


def fit_paper_network(
    network: ChenNetwork,
    train_samples: Sequence[FundusSample],
    val_samples: Sequence[FundusSample],
    job: TrainingJob,
) -> int:
    """Train each branch on all its tasks, then each head alone. Return the number of steps."""
    hyperparameters = job.resolve_hyperparameters(PAPER_HYPERPARAMETERS)
    if not job.steps_per_epoch:
        step_count = math.ceil(len(train_samples) / hyperparameters.batch_size)
        hyperparameters = replace(hyperparameters, steps_per_epoch=step_count)
    dataset = FundusDataset(train_samples, network.architecture)
    loader = SeededBatchLoader(dataset.draw_example, hyperparameters, job.device)
    val_dataset = FundusDataset(val_samples, network.architecture)

    def run_stage(
        branch: Branch,
        trainable: nn.Module,
        tasks: Collection[str],
        stage: str,
        early_stopping_epochs: int | None,
    ) -> int:
        def compute_loss(batch: Batch) -> Tensor:
            with use_mixed_precision(job.device, on_cpu=True):
                losses = compute_task_losses(branch.predict(batch["image"]), batch)
            return torch.stack([losses[name] for name in tasks]).sum()

        def compute_val_score() -> float:
            batches = val_dataset.iter_batches(hyperparameters.batch_size, include_composites=True)
            losses = [compute_loss(move_batch_to_device(batch, job.device)) for batch in batches]
            return -float(torch.stack(losses).mean())

        branch.eval().requires_grad_(False)
        trainable.requires_grad_(True)
        history = fit_network(
            trainable,
            lambda: compute_loss(loader.get_batch()),
            compute_val_score,
            replace(hyperparameters, early_stopping_epochs=early_stopping_epochs),
            job,
            stage,
        )
        return len(history)

    epoch_count = 0
    for branch in network.branches:
        tasks = list(branch.heads)
        is_multi_task = len(tasks) > 1
        stage = "shared" if is_multi_task else tasks[0]
        epoch_count += run_stage(
            branch, branch, tasks, stage, hyperparameters.early_stopping_epochs
        )
        for name in tasks if is_multi_task else ():
            epoch_count += run_stage(
                branch, branch.heads[name], [name], f"head-{name}", _HEAD_EARLY_STOPPING_EPOCHS
            )
    return epoch_count * hyperparameters.steps_per_epoch
