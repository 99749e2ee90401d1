"""The fundus recipes of `maculink train`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch
from torch import nn

from maculink_models.errors import MaculinkError
from maculink_models.fundus.config import (
    AMD,
    FINDINGS,
    SIGNS,
    FundusArchitecture,
    FundusThresholds,
    NetworkLayout,
)
from maculink_models.fundus.grader import open_graph
from maculink_models.fundus.landmarks import THUMBNAIL_PX
from maculink_models.fundus.networks.chen import INCEPTION, ChenNetwork
from maculink_models.fundus.networks.compact import CompactNetwork
from maculink_models.fundus.networks.factory import build_grading_network, load_networks
from maculink_models.fundus.networks.landmark_detector import LandmarkDetector
from maculink_models.fundus.training import descriptions, evaluation, landmark_trainer, trainer
from maculink_models.fundus.training.cross_validation import split_into_folds
from maculink_models.fundus.training.labels import get_terms
from maculink_models.fundus.training.samples import FundusSample, load_samples
from maculink_models.fundus.training.thresholds import can_assess, choose_thresholds
from maculink_models.runtime.bundle import Bundle, amend_bundle, open_default_bundle
from maculink_models.training.config import TrainingJob
from maculink_models.training.export import BundleSpec, Graph, write_bundle
from maculink_models.training.manifest import ManifestError, ManifestRow, select_split
from maculink_models.training.split_metrics import ScoredCase, compute_split_metrics
from maculink_models.training.trainer import move_to_device
from maculink_models.types import Kind

_LAYOUTS = {
    "fundus": NetworkLayout.COMPACT,
    "fundus-chen": NetworkLayout.MULTI_TASK,
    "fundus-chen-random": NetworkLayout.MULTI_TASK,
    "fundus-chen-single-task": NetworkLayout.SINGLE_TASK,
    "fundus-chen-direct": NetworkLayout.DIRECT,
}
_COMPACT_BACKBONE = "tf_efficientnet_b0.ns_jft_in1k"
_LANDMARK_GRAPH = Graph((3, THUMBNAIL_PX, THUMBNAIL_PX), LandmarkDetector.OUTPUTS)
_MIN_IMAGES_PER_TERM = 40
_MIN_RULE_OUT_SENSITIVITY = 0.8
_MIN_RULE_OUT_WET_EYES = 20


def train(job: TrainingJob, rows: Sequence[ManifestRow]) -> Bundle:
    """Train the recipe `job.recipe` on the `train` and `val` rows, and write its bundle.

    Raises:
        MaculinkError: The options conflict, or a split lacks the labels that the recipe needs.
    """
    if job.recipe == "fundus-survey":
        return _train_landmark_bundle(job, rows)
    if job.teacher and (job.folds or job.recipe != "fundus"):
        raise MaculinkError(
            "--teacher requires --recipe fundus, and excludes --folds: a teacher was trained on "
            "the patients that a fold holds out."
        )
    architecture = _select_architecture(job, rows)
    landmark_engine = open_graph(_get_landmark_bundle(job), "survey", "cpu", threads=1)
    samples = load_samples(job, rows, landmark_engine)
    fold_cases = _run_cross_validation(job, architecture, rows, samples) if job.folds else {}
    bundle = train_bundle(job, architecture, rows, samples)
    if not fold_cases:
        return bundle

    metrics = compute_split_metrics(fold_cases, rows)
    wet_amd = metrics["tasks"].get(evaluation.WET_TASK)
    rules_out_wet_amd = (
        wet_amd is not None
        and wet_amd["true_positives"] + wet_amd["false_negatives"] >= _MIN_RULE_OUT_WET_EYES
        and wet_amd["sensitivity"]["value"] >= _MIN_RULE_OUT_SENSITIVITY
    )
    thresholds = FundusThresholds.from_json(bundle.thresholds)
    return _write_thresholds(
        bundle,
        replace(thresholds, rules_out_wet_amd=rules_out_wet_amd),
        figures={f"{job.folds}-fold cross-validation": metrics},
    )


def train_bundle(
    job: TrainingJob,
    architecture: FundusArchitecture,
    rows: Sequence[ManifestRow],
    samples: Sequence[FundusSample],
) -> Bundle:
    """Train one bundle on the samples whose patients `rows` assigns to `train` and `val`."""
    train_samples, val_samples = (_select_samples(name, rows, samples) for name in ("train", "val"))
    torch.manual_seed(job.seed)
    parent = job.start_from if job.start_from and job.start_from.architecture else None
    network = _initialise_network(job, architecture, parent)
    if isinstance(network, CompactNetwork):
        is_fine_tuning = (
            parent and FundusArchitecture.from_json(parent.architecture) == architecture
        )
        hyperparameters = job.resolve_hyperparameters(
            trainer.FINE_TUNING_HYPERPARAMETERS
            if is_fine_tuning
            else trainer.COMPACT_HYPERPARAMETERS
        )
        teacher = _load_teacher(job, architecture)
        step_count = trainer.fit_compact_network(
            network, teacher, train_samples, val_samples, hyperparameters, job
        )
    else:
        step_count = trainer.fit_paper_network(network, train_samples, val_samples, job)

    landmark_bundle, size_px = _get_landmark_bundle(job), architecture.preprocessing.size_px
    notes = landmark_bundle.manifest["training"]["notes"]
    spec = BundleSpec(
        Kind.FUNDUS,
        asdict(architecture),
        {"survey": _LANDMARK_GRAPH, "grade": Graph((3, size_px, size_px), architecture.outputs)},
        step_count,
        preprocessing=asdict(architecture.preprocessing),
        training=job.build_training_record(rows) | {"notes": notes},
        summary=descriptions.describe_architecture(architecture),
    )
    networks = nn.ModuleDict({"survey": load_networks(landmark_bundle)["survey"], "grade": network})
    bundle = write_bundle(job.output_directory, networks, spec)
    inherited = FundusThresholds.from_json(parent.thresholds) if parent else None
    engine = open_graph(bundle, "grade", job.device)
    thresholds = choose_thresholds(engine, architecture, val_samples, inherited)
    return _write_thresholds(bundle, thresholds)


def _train_landmark_bundle(job: TrainingJob, rows: Sequence[ManifestRow]) -> Bundle:
    torch.manual_seed(job.seed)
    network, note = landmark_trainer.train_landmark_detector(job, rows)
    hyperparameters = job.resolve_hyperparameters(landmark_trainer.HYPERPARAMETERS)
    spec = BundleSpec(
        Kind.FUNDUS,
        {},
        {"survey": _LANDMARK_GRAPH},
        hyperparameters.epochs * hyperparameters.steps_per_epoch,
        training=job.build_training_record(rows) | {"notes": [note]},
        summary="The landmark detector alone. It grades nothing: pass it to `--start-from`.",
    )
    return write_bundle(job.output_directory, nn.ModuleDict({"survey": network}), spec)


def _run_cross_validation(
    job: TrainingJob,
    architecture: FundusArchitecture,
    rows: Sequence[ManifestRow],
    samples: Sequence[FundusSample],
) -> dict[str, list[ScoredCase]]:
    assert job.folds
    cases_by_task: dict[str, list[ScoredCase]] = {}
    for fold_number, fold_rows in enumerate(split_into_folds(rows, job.folds, job.seed), 1):
        job.log(f"Fold {fold_number} of {job.folds}")
        fold_job = replace(job, output_directory=job.checkpoint_directory / f"fold-{fold_number}")
        bundle = train_bundle(fold_job, architecture, fold_rows, samples)
        held_out = select_split(fold_rows, "test")
        for task, cases in evaluation.tasks(bundle, held_out, job.images, job.device).items():
            cases_by_task.setdefault(task, []).extend(cases)
    return cases_by_task


def _select_architecture(job: TrainingJob, rows: Sequence[ManifestRow]) -> FundusArchitecture:
    """Return the parent's outputs, if there is a parent, and every other that `rows` can train."""
    layout = _LAYOUTS[job.recipe]
    default_backbone = _COMPACT_BACKBONE if layout == NetworkLayout.COMPACT else INCEPTION
    base = FundusArchitecture(layout, job.backbone or default_backbone, (AMD,))
    if job.start_from and job.start_from.architecture:
        base = FundusArchitecture.from_json(job.start_from.architecture)
        if base.layout != layout or job.backbone not in (None, base.trunk):
            raise MaculinkError(
                f"{job.start_from.name} is a {base.layout} network on {base.trunk}. "
                "Use the recipe that trained it and no --backbone, or remove --start-from."
            )
        if layout != NetworkLayout.COMPACT:
            return base
    train_rows, val_rows = select_split(rows, "train"), select_split(rows, "val")

    def select_outputs(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            name
            for name in names
            if name in base.binary_outputs
            or (can_assess(name, train_rows) and can_assess(name, val_rows))
        )

    architecture = replace(base, findings=select_outputs(FINDINGS))
    if layout != NetworkLayout.COMPACT:
        return architecture
    counts = Counter(term for row in train_rows for term in get_terms(row))
    terms = {term for term, count in counts.items() if count >= _MIN_IMAGES_PER_TERM}
    terms = terms.union(base.terms).difference(FINDINGS, SIGNS)
    return replace(architecture, signs=select_outputs(SIGNS), terms=tuple(sorted(terms)))


def _select_samples(
    split: str, rows: Sequence[ManifestRow], samples: Sequence[FundusSample]
) -> list[FundusSample]:
    patients = {row.patient for row in select_split(rows, split)}
    selected = [sample for sample in samples if sample.row.patient in patients]
    if not can_assess(AMD, [sample.row for sample in selected]):
        raise ManifestError(
            f"The split {split} needs gradable photographs both with AMD and without. Give them "
            "an amd of 1 or 0, or their AREDS grades."
        )
    return selected


def _get_landmark_bundle(job: TrainingJob) -> Bundle:
    """Return the bundle whose landmark detector is reused: it does not depend on the labels."""
    return job.start_from or job.teacher or open_default_bundle(Kind.FUNDUS)


def _initialise_network(
    job: TrainingJob, architecture: FundusArchitecture, parent: Bundle | None
) -> CompactNetwork | ChenNetwork:
    pretrained = parent is None and job.recipe != "fundus-chen-random"
    network = build_grading_network(architecture, pretrained=pretrained)
    if parent:
        parent_network = load_networks(parent)["grade"]
        if isinstance(network, CompactNetwork) and isinstance(parent_network, CompactNetwork):
            network.copy_weights_from(parent_network)
        else:
            network.load_state_dict(parent_network.state_dict())
    return move_to_device(network, job.device)


def _load_teacher(job: TrainingJob, student: FundusArchitecture) -> CompactNetwork | None:
    if job.teacher is None:
        return None
    network = load_networks(job.teacher)["grade"] if job.teacher.architecture else None
    if (
        not isinstance(network, CompactNetwork)
        or replace(network.architecture, trunk=student.trunk) != student
    ):
        raise MaculinkError(
            f"--teacher {job.teacher.name} has other outputs than this network. Train a teacher "
            "on the same manifest, with --recipe fundus and a larger --backbone."
        )
    return move_to_device(network, job.device)


def _write_thresholds(bundle: Bundle, thresholds: FundusThresholds, **changes: object) -> Bundle:
    limits = descriptions.describe_limits(thresholds)
    return amend_bundle(bundle, thresholds=asdict(thresholds), limits=limits, **changes)
