"""`train` and `evaluate`, for either kind of image."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from maculink_models.errors import MaculinkError
from maculink_models.fundus.training import evaluation as fundus_evaluation
from maculink_models.oct.training import evaluation as oct_evaluation
from maculink_models.runtime.bundle import MANIFEST_FILE, Bundle, amend_bundle
from maculink_models.training.config import LogFunction, TrainingJob
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import (
    SPLITS,
    ManifestError,
    ManifestRow,
    read_manifest,
    select_split,
)
from maculink_models.training.model_card import format_split_tables, write_model_card
from maculink_models.training.plots import plot_confusion, plot_roc, plot_scales
from maculink_models.training.split_metrics import (
    ScoredCase,
    compute_split_metrics,
    select_binary_tasks,
)
from maculink_models.types import Kind

RECIPES = {
    "oct": Kind.OCT,
    "oct-motozawa": Kind.OCT,
    "fundus": Kind.FUNDUS,
    "fundus-survey": Kind.FUNDUS,
    "fundus-chen": Kind.FUNDUS,
    "fundus-chen-single-task": Kind.FUNDUS,
    "fundus-chen-direct": Kind.FUNDUS,
    "fundus-chen-random": Kind.FUNDUS,
}


class Recipe(Protocol):
    """A module that trains one type of bundle."""

    def train(self, job: TrainingJob, rows: Sequence[ManifestRow]) -> Bundle:
        """Train on `train`, set thresholds on `val`, and write the bundle. Gets no other rows."""


class Evaluator(Protocol):
    """The module `training.evaluation` of a modality's package."""

    @property
    def LABELS(self) -> Mapping[str, range]:  # noqa: N802
        """The valid grades of each label column."""

    def tasks(
        self, bundle: Bundle, rows: Sequence[ManifestRow], images: ImageLoader, device: str
    ) -> Mapping[str, Sequence[ScoredCase]]:
        """Grade the rows with the grader that the service uses, and sort them into tasks."""


def train(job: TrainingJob) -> Bundle:
    """Run or resume `job` and write its model card. Raises `MaculinkError` for invalid input."""
    if job.recipe not in RECIPES:
        raise MaculinkError(f"Unknown recipe {job.recipe!r}. Use {', '.join(RECIPES)}.")
    kind = RECIPES[job.recipe]
    if job.folds and (kind != Kind.FUNDUS or job.recipe == "fundus-survey"):
        raise MaculinkError(f"The recipe {job.recipe} has no cross-validation. Drop --folds.")
    for parent in filter(None, (job.start_from, job.teacher)):
        parent.require_kind(kind)
    rows = read_manifest(job.manifest, _get_evaluator(kind).LABELS, kind)
    rows = select_split(rows, "train") + select_split(rows, "val")
    if (job.output_directory / MANIFEST_FILE).exists() and not job.checkpoint_directory.exists():
        raise MaculinkError(
            f"{job.output_directory} already holds a bundle. Give --out a new directory."
        )
    _create_directory(job.output_directory)
    bundle = _get_recipe(job.recipe).train(job, rows)
    write_model_card(bundle)
    shutil.rmtree(job.checkpoint_directory, ignore_errors=True)
    job.log(f"Wrote {bundle.name} {bundle.version} to {bundle.path}. Score it with `evaluate`.")
    return bundle


def evaluate(
    bundle: Bundle,
    manifest: Path,
    splits: Sequence[str] = (),
    *,
    output_directory: Path | None = None,
    record: bool = False,
    device: str = "cpu",
    images: ImageLoader | None = None,
    log: LogFunction = print,
) -> dict[str, Any]:
    """Score the splits, by default whichever of `test` and `external` the manifest has."""
    for split in splits:
        if split not in SPLITS:
            raise MaculinkError(f"Unknown split {split!r}. Use {', '.join(SPLITS)}.")
    evaluator = _get_evaluator(bundle.kind)
    rows = read_manifest(manifest, evaluator.LABELS, bundle.kind)
    held_out = [name for name in ("test", "external") if any(row.split == name for row in rows)]
    if output_directory:
        _create_directory(output_directory)
    figures = {}
    for split in splits or held_out or ["test"]:
        split_rows = select_split(rows, split)
        log(f"Grading {len(split_rows)} images of {split} with {bundle.name} {bundle.version}")
        cases_by_task = evaluator.tasks(bundle, split_rows, images or ImageLoader(), device)
        tasks = select_binary_tasks(cases_by_task)
        figures[split] = compute_split_metrics(cases_by_task, split_rows)
        if not (tasks or figures[split]["masks"]):
            raise ManifestError(f"No label of {split} has both a 0 and a 1, so nothing is scored.")
        log(format_split_tables(figures[split]))
        if output_directory and tasks:
            plot_roc(tasks, output_directory / f"{split}-roc.png")
            plot_confusion(tasks, output_directory / f"{split}-confusion.png")
            if scales := figures[split]["scales"]:
                plot_scales(scales, output_directory / f"{split}-scales.png")
    if output_directory:
        report = {"bundle": bundle.name, "version": bundle.version, "figures": figures}
        (output_directory / "figures.json").write_text(
            json.dumps(report, indent=1) + "\n", encoding="utf-8"
        )
    if record:
        write_model_card(amend_bundle(bundle, figures={**bundle.manifest["figures"], **figures}))
    return figures


def _get_recipe(name: str) -> Recipe:
    # Imported here so that `evaluate` does not load torch.
    from maculink_models.fundus.training import recipe as fundus_recipe
    from maculink_models.oct.training import motozawa_recipe
    from maculink_models.oct.training import recipe as oct_recipe

    oct_recipes: dict[str, Recipe] = {"oct": oct_recipe, "oct-motozawa": motozawa_recipe}
    return oct_recipes.get(name, fundus_recipe)


def _get_evaluator(kind: Kind) -> Evaluator:
    evaluators: dict[Kind, Evaluator] = {Kind.OCT: oct_evaluation, Kind.FUNDUS: fundus_evaluation}
    return evaluators[kind]


def _create_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MaculinkError(f"Cannot create the directory {path}: {error.strerror}.") from error
