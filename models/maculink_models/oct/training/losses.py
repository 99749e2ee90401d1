"""Losses of the default network, over partly labelled batches."""

import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.oct.anatomy import CHANNELS, FLUID_CHANNELS, OUTPUT_STRIDE, Layer
from maculink_models.oct.training.batches import TrainingBatch
from maculink_models.training.losses import compute_distillation_loss, compute_masked_bce

_LABEL_SMOOTHING = 0.005
_LAYER_WEIGHT, _LESION_WEIGHT, _PRESENCE_WEIGHT = 12.0, 25.0, 0.25
_PRESENCE_PIXELS = 6
_EPSILON = 1e-5


def compute_classification_loss(cells: Tensor, batch: TrainingBatch) -> Tensor:
    """Return the cross-entropy of the B-scan labels plus that of the labelled cells."""
    labels = batch.labels * (1 - 2 * _LABEL_SMOOTHING) + _LABEL_SMOOTHING
    scan_losses = compute_masked_bce(cells.flatten(2).logsumexp(dim=2), labels)
    cell_losses, is_positive = compute_masked_bce(cells, batch.cells), batch.cells == 1
    positive = (cell_losses * is_positive).sum(dim=(2, 3)) / is_positive.sum(dim=(2, 3)).clamp(
        min=1
    )
    negative = (cell_losses * ~is_positive).sum(dim=(2, 3)) / 10
    return (scan_losses + (positive + negative) / 3).sum(dim=1).mean()


def compute_segmentation_loss(maps: Tensor, batch: TrainingBatch) -> Tensor:
    """Return the loss of the layer and fluid logits from `SegmentationNetwork.compute_logits`."""
    maps = maps.contiguous()
    log_layers = maps[:, : len(Layer)].log_softmax(dim=1)
    log_fluid = log_layers[:, Layer.RETINA : Layer.RPE] + functional.logsigmoid(
        maps[:, len(Layer) :]
    )
    log_lesions = torch.cat([log_fluid, log_layers[:, Layer.SUB_RPE, None]], dim=1)
    lesions = log_lesions.exp()

    # Fluid of unknown type is divided between IRF and SRF as the network now divides it.
    shares = functional.pad(log_fluid.detach().softmax(dim=1), (0, 0, 0, 0, 0, 1))
    targets = torch.where(batch.untyped_fluid, shares, batch.lesions)
    is_known, targets = ~targets.isnan(), targets.nan_to_num()
    log_absent = torch.log1p(_EPSILON - lesions)
    cross_entropy = -((targets * log_lesions + (1 - targets) * log_absent) * is_known).mean()
    fluid, fluid_targets = (lesions * is_known)[:, :2], targets[:, :2]
    # The per-image term gives a small pocket the same weight as a large detachment.
    overlaps, totals = (
        (fluid * fluid_targets).sum(dim=(2, 3)),
        (fluid + fluid_targets).sum(dim=(2, 3)),
    )
    has_fluid = fluid_targets.sum(dim=(2, 3)) > 4
    image_dice = ((1 - 2 * overlaps / (totals + 1)) * has_fluid).sum() / has_fluid.sum().clamp(
        min=1
    )
    batch_dice = (1 - (2 * overlaps.sum(dim=0) + 50) / (totals.sum(dim=0) + 50)).mean()
    return (
        _LAYER_WEIGHT * _compute_layer_loss(log_layers, batch.surfaces)
        + _LESION_WEIGHT * cross_entropy
        + (image_dice + batch_dice) / 2
        + _PRESENCE_WEIGHT * _compute_presence_loss(lesions[:, :2], batch.labels)
    )


def compute_teacher_loss(
    cells: Tensor, maps: Tensor, teacher_cells: Tensor, teacher_maps: Tensor
) -> Tensor:
    """Return the distillation loss of the cell logits and of the layer probabilities."""
    layers = slice(len(Layer))
    layer_loss = functional.cross_entropy(
        maps[:, layers], teacher_maps[:, layers].float().softmax(dim=1)
    )
    cell_loss = compute_distillation_loss(cells, teacher_cells).mean(dim=(0, 2, 3)).sum()
    return cell_loss + _LAYER_WEIGHT / 2 * layer_loss


def _compute_layer_loss(log_layers: Tensor, surfaces: Tensor) -> Tensor:
    """Return the cross-entropy against each layer's fractional coverage of each pixel."""
    rows = torch.arange(log_layers.shape[2], device=surfaces.device)[:, None]
    above = ((surfaces.nan_to_num() + 0.5) / OUTPUT_STRIDE - rows).clamp(0, 1)
    ones = torch.ones_like(above[:, :1])
    coverage = torch.diff(above, dim=1, prepend=0 * ones, append=ones).clamp(min=0)
    return -((coverage * log_layers).sum(dim=1) * ~surfaces[:, 0].isnan()).mean()


def _compute_presence_loss(fluid: Tensor, labels: Tensor) -> Tensor:
    """Return a multiple-instance loss that ties the most probable pixels to the scan's labels."""
    maps = torch.cat([fluid, fluid.sum(dim=1, keepdim=True)], dim=1)
    peaks = maps.flatten(2).topk(_PRESENCE_PIXELS, dim=2)[0].mean(dim=2)
    targets = labels[:, [CHANNELS.index(name) for name in (*FLUID_CHANNELS, "fluid")]]
    return compute_masked_bce((0.01 + 0.98 * peaks).logit(), targets).sum(dim=1).mean()
