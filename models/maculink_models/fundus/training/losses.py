"""The fundus losses. An unknown target contributes nothing."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.fundus import areds
from maculink_models.fundus.config import ABNORMAL, AMD, FINDINGS
from maculink_models.fundus.networks.blocks import Predictions
from maculink_models.fundus.networks.compact import CompactNetwork
from maculink_models.fundus.training.data_loader import Batch
from maculink_models.training.losses import compute_distillation_loss, compute_masked_bce

_TASK_WEIGHTS = {AMD: 1.0, ABNORMAL: 0.7, "terms": 0.15}
_DEFAULT_TASK_WEIGHT = 0.5
_CHARACTERISTICS_WEIGHT = 0.25
_TEACHER_SHARE = 0.6
_NORMAL_COVERAGE_WEIGHT = 0.3
"""A normal eye may have a few unlabelled drusen, so its empty lesion map has a low weight."""


def compute_task_losses(predictions: Predictions, batch: Batch) -> Predictions:
    """Return the paper's cross-entropy for each head in `predictions`."""
    losses = {
        name: compute_masked_bce(predictions[name], batch[name]).mean()
        for name in FINDINGS
        if name in predictions
    }
    for name, grades in _get_grades_by_combination(batch["combinations"].device).items():
        if name in predictions:
            is_possible = batch["combinations"][..., None] & functional.one_hot(grades).bool()
            log_probabilities = predictions[name].float().log_softmax(1)
            losses[name] = _compute_partial_label_loss(log_probabilities, is_possible.any(1))
    return losses


def compute_compact_loss(
    network: CompactNetwork,
    predictions: Predictions,
    batch: Batch,
    teacher_predictions: Predictions | None,
) -> Tensor:
    """Return the weighted sum over binary outputs, characteristics, and lesion maps and areas."""
    total = _CHARACTERISTICS_WEIGHT * _compute_characteristics_loss(predictions, batch)
    total = total + _compute_lesion_loss(network, predictions["lesions"].float(), batch)
    for name in (*network.architecture.binary_outputs, "terms"):
        loss = compute_masked_bce(predictions[name], batch[name])
        if teacher_predictions is not None:
            distillation = compute_distillation_loss(predictions[name], teacher_predictions[name])
            loss = loss.lerp(distillation, _TEACHER_SHARE)
        total = total + _TASK_WEIGHTS.get(name, _DEFAULT_TASK_WEIGHT) * loss.sum(1).mean()
    return total


@cache
def _get_grades_by_combination(device: torch.device) -> Predictions:
    """Return, for each ordinal head, its class index in each of the 96 combinations."""
    columns = dict(zip(areds.CHARACTERISTICS, areds.COMBINATIONS.T, strict=True))
    columns[areds.STEP] = areds.STEP_OF_COMBINATION - 1
    return {name: torch.tensor(column, device=device) for name, column in columns.items()}


def _compute_partial_label_loss(log_probabilities: Tensor, is_possible: Tensor) -> Tensor:
    """Return the cross-entropy when the true class is any one of the possible classes."""
    return -log_probabilities.masked_fill(~is_possible, -torch.inf).logsumexp(1).mean()


def _compute_characteristics_loss(predictions: Predictions, batch: Batch) -> Tensor:
    """With exact grades this is the sum of the four heads' cross-entropies."""
    grades = _get_grades_by_combination(batch["combinations"].device)
    log_probabilities = [
        predictions[name].float().log_softmax(1)[:, grades[name]] for name in areds.CHARACTERISTICS
    ]
    return _compute_partial_label_loss(torch.stack(log_probabilities).sum(0), batch["combinations"])


def _compute_lesion_loss(network: CompactNetwork, logits: Tensor, batch: Batch) -> Tensor:
    is_known = ~batch["coverage"][:, 0, 0, 0].isnan()
    weights = torch.where(batch["is_composite"], 1.0, _NORMAL_COVERAGE_WEIGHT) * is_known
    coverage = batch["coverage"].nan_to_num()
    map_losses = functional.binary_cross_entropy_with_logits(logits, coverage, reduction="none")
    area_losses = functional.smooth_l1_loss(
        network.compute_log_areas(logits.sigmoid()),
        network.compute_log_areas(coverage),
        reduction="none",
    )
    return (weights * (20 * map_losses.mean((2, 3)) + 0.15 * area_losses).sum(1)).mean()
