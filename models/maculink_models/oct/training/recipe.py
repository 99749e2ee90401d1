"""The recipe of the default OCT bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from maculink_models.oct.anatomy import CHANNELS, FINDING_CHANNELS
from maculink_models.oct.networks.segmentation import SegmentationNetwork
from maculink_models.oct.predictors.base import BSCAN_GRAPH
from maculink_models.oct.predictors.segmentation import OUTPUT_NAMES
from maculink_models.oct.training.dataset import (
    BAND_CONFIG,
    Example,
    build_example,
    trace_normal_example,
)
from maculink_models.oct.training.fitting import fit_segmentation_network
from maculink_models.oct.training.labels import (
    derive_labels,
    find_missing_class,
    require_both_classes,
)
from maculink_models.oct.training.loading import iter_bscans, load_parent_network
from maculink_models.oct.training.masks import load_mask
from maculink_models.oct.training.thresholds import (
    UNCALIBRATED,
    list_checked_devices,
    predict_logits,
    select_labelled_logits,
)
from maculink_models.oct.training.transforms import TRAINING_COLUMNS
from maculink_models.runtime.bundle import Bundle
from maculink_models.training.config import Hyperparameters, TrainingJob
from maculink_models.training.export import BundleSpec, Graph, calibrate_and_export
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import fit_calibration
from maculink_models.types import Kind

METHOD = "segmentation"
BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
FROM_IMAGENET = Hyperparameters(
    24, 100, batch_size=16, learning_rate=3e-3, weight_decay=0.05, use_muon=True
)
FROM_BUNDLE = Hyperparameters(5, 100, batch_size=32, learning_rate=1e-4, weight_decay=0.05)

_REQUIRED_FINDINGS = ("amd", "fluid")
# A calibrated probability of 1 / (n + 1) is the optimal threshold where one false negative costs
# as much as n false positives.
_THRESHOLD_PROBABILITIES = {"amd": 0.3, "wet_amd": 0.1, "other_disease": 0.12, "fluid": 0.4}
_GATES = {"no_retina_logit": 1.0, "disc_logit": 1.0, "fovea_logit": 0.0}

_LIMITS = (
    "It looks for AMD, signs of a neovascular lesion, intraretinal and subretinal fluid, and "
    "membranes, holes, traction, occlusions and serous chorioretinopathy. A scan with none of "
    "these findings is not thereby healthy.",
    "The segmentation was learnt from lesions drawn into real normal B-scans, and from the "
    "network's own masks where they passed consistency checks. No grader's mask was trained on "
    "in the shipped bundle.",
    "SRF and PED volumes have not been compared with any grader's. IRF has been compared only in "
    "diabetic oedema, on five patients' Spectralis scans.",
    "Whether a CNV scan shows IRF or SRF is model-labelled, from contact sheets, in training and "
    "in the figures. No clinician has checked those labels.",
    "Real examples of `other_disease` come from Optovue and Cirrus only. On a Spectralis it was "
    "learnt from drawn lesions, and its sensitivity there is unmeasured.",
    "The splits are by patient and are not the publishers'. OCTID names no patients, and OCTDL "
    "repeats some scans under several patients, so their `test` figures are optimistic.",
    "The public scans lie near the fovea. The outer B-scans of a volume have no labels to test on.",
    "Large turbid cysts are often outlined incompletely, and a scar is often outlined as a PED.",
    "Probabilities are calibrated at the prevalence in `val`, which is above a clinic's.",
)


def train(job: TrainingJob, rows: Sequence[ManifestRow]) -> Bundle:
    """Train on `train`, calibrate on `val`, and write the bundle."""
    for name in _REQUIRED_FINDINGS:
        require_both_classes(rows, name)
    torch.manual_seed(job.seed)
    network = (
        _load_network(job.start_from)
        if job.start_from
        else SegmentationNetwork(job.backbone or BACKBONE, pretrained=True)
    )
    teacher = _load_network(job.teacher) if job.teacher else None
    examples = _load_examples(job, rows)
    fit_segmentation_network(network, job, _resolve_hyperparameters(job), examples, rows, teacher)
    return export_network(network, job, rows)


def export_network(
    network: SegmentationNetwork, job: TrainingJob, rows: Sequence[ManifestRow]
) -> Bundle:
    """Calibrate each finding that has both classes in `rows`, and write the bundle.

    Any other finding keeps its threshold from `job.start_from`, or else is left out.
    """
    names = [name for name in (*FINDING_CHANNELS, "fluid") if not find_missing_class(rows, name)]
    validation = [row for row in rows if row.split == "val"]
    inherited = job.start_from.thresholds if job.start_from else _GATES

    def choose_thresholds(draft: Bundle) -> Mapping[str, Any]:
        logits = predict_logits(draft, job, validation)
        labels = [derive_labels(row) for row in validation]
        thresholds = dict(inherited)
        for name in names:
            slope, offset = fit_calibration(*select_labelled_logits(labels, logits, name))
            probability = _THRESHOLD_PROBABILITIES.get(name, 0.5)
            thresholds[name] = {"slope": slope, "offset": offset, "probability": probability}
        return thresholds

    backbone = (
        job.start_from.architecture["backbone"] if job.start_from else job.backbone or BACKBONE
    )
    hyperparameters = _resolve_hyperparameters(job)
    graph = Graph((1, BAND_CONFIG.band_rows, TRAINING_COLUMNS), OUTPUT_NAMES, any_width=True)
    spec = BundleSpec(
        kind=Kind.OCT,
        architecture={"method": METHOD, "backbone": backbone, "channels": CHANNELS},
        graphs={BSCAN_GRAPH: graph},
        trained_steps=hyperparameters.epochs * hyperparameters.steps_per_epoch,
        preprocessing=asdict(BAND_CONFIG),
        thresholds={**inherited, **dict.fromkeys(names, UNCALIBRATED)},
        checked_devices=list_checked_devices(job, rows),
        training=job.build_training_record(rows),
        summary="Classifies each OCT B-scan, and segments its surfaces, IRF, SRF and PED, with "
        f"one network whose encoder is timm's `{backbone}`, pretrained on ImageNet.",
        limits=_LIMITS,
    )
    return calibrate_and_export(nn.ModuleDict({BSCAN_GRAPH: network}), spec, job, choose_thresholds)


def _load_network(bundle: Bundle) -> SegmentationNetwork:
    network = load_parent_network(bundle, METHOD).get_submodule(BSCAN_GRAPH)
    assert isinstance(network, SegmentationNetwork)
    return network


def _load_examples(job: TrainingJob, rows: Sequence[ManifestRow]) -> list[Example]:
    examples = []
    for row, bscan in zip(rows, iter_bscans(job, rows, BAND_CONFIG), strict=True):
        mask = load_mask(row, bscan.pixels.shape)
        example = build_example(bscan.retina, derive_labels(row, mask), mask)
        is_traced = row.split == "train" and example.is_normal
        examples.append(trace_normal_example(example) if is_traced else example)
    return examples


def _resolve_hyperparameters(job: TrainingJob) -> Hyperparameters:
    return job.resolve_hyperparameters(FROM_BUNDLE if job.start_from else FROM_IMAGENET)
