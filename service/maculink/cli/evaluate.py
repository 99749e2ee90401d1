"""`maculink evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maculink.cli.options import ConfigFile, create_output_directory, open_site
from maculink.cli.training import evaluate_images
from maculink_models.errors import MaculinkError
from maculink_models.training.cli import (
    DEFAULT_EVALUATION_DIRECTORY,
    Device,
    EvaluationDirectory,
    Record,
    Splits,
)

if TYPE_CHECKING:
    from maculink.grading.graders import Graders
    from maculink.quality.evaluation import LocatedEye
    from maculink.quality.eye_labels import EyeLabelRow


def evaluate(
    manifest: Annotated[
        Path, typer.Argument(help="CSV file of labelled images or eyes, or one from `export`.")
    ],
    bundle: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|DIR", help="Score this bundle. Give one for each kind."),
    ] = None,
    split: Splits = None,
    output_directory: EvaluationDirectory = DEFAULT_EVALUATION_DIRECTORY,
    record: Record = False,
    by_eye: Annotated[
        bool, typer.Option("--by-eye", help="The labels describe whole eyes, not single images.")
    ] = False,
    device: Device = "auto",
    config: ConfigFile = None,
) -> None:
    """Score the models on labelled images, or the triage on labelled eyes."""
    from maculink.cli.options import create_graders
    from maculink.quality import evaluation, eye_labels

    bundle_names = bundle or []
    header, records = eye_labels.read_label_records(manifest)
    is_export = eye_labels.EXPORT_KEY_COLUMN in header
    could_be_by_image = not by_eye and len(bundle_names) == 1 and {"path", "split"} <= set(header)
    if could_be_by_image and not evaluation.has_whole_eye_rows(manifest.parent, records):
        evaluate_images(manifest, bundle_names[0], split, output_directory, record, device)
        return
    if record:
        raise MaculinkError("--record needs one --bundle, a split column and labels by image.")
    create_output_directory(output_directory)

    if is_export and not bundle_names:
        labels = eye_labels.iter_exported_labels(records)
        eyes = [(label[0].location, eye_labels.parse_exported_eye(*label)) for label in labels]
        models = {}
    else:
        graders = create_graders(config, bundle_names, device)
        models = {model.name: model.version for model in graders.bundles.values()}
        if is_export:
            rows = evaluation.locate_exported_images(open_site(config), records)
        else:
            rows = eye_labels.parse_eye_label_rows(manifest, records, split or ())
        eyes = _grade_eyes(rows, graders)
    if not eyes:
        raise MaculinkError(f"No eye in {manifest} has a label, such as a clinician's decision.")
    _report_figures(eyes, models, output_directory)


def _grade_eyes(rows: list[EyeLabelRow], graders: Graders) -> list[LocatedEye]:
    from maculink.cli.console import show_progress
    from maculink.quality.evaluation import iter_graded_eyes

    labelled_rows = [row for row in rows if row.reference.has_disease is not None]
    with show_progress("Grading", len(labelled_rows)) as advance:
        return list(iter_graded_eyes(labelled_rows, graders, advance))


def _report_figures(eyes: list[LocatedEye], models: dict[str, str], directory: Path) -> None:
    from rich.table import Table

    from maculink.cli.console import build_text_cell, print_table
    from maculink.quality.agreement import compute_agreements
    from maculink.quality.evaluation import format_figures
    from maculink.quality.plots import render_svg
    from maculink.quality.sections import build_agreement_section

    agreements = compute_agreements([eye for _, eye in eyes])
    section = build_agreement_section(agreements)
    table = Table(*section.header, box=None)
    for row in section.rows:
        table.add_row(*map(build_text_cell, row))
    print_table(table)
    figures = json.dumps(format_figures(eyes, agreements, models), indent=1)
    (directory / "figures.json").write_text(figures + "\n", encoding="utf-8")
    for name, plot in zip(("sensitivity", "specificity"), section.plots, strict=True):
        (directory / f"{name}.svg").write_text(render_svg(plot), encoding="utf-8")
    miss_count = sum(eye.is_miss for _, eye in eyes)
    print(
        f"\nEyes: {len(eyes)}. Misses: {miss_count}. Figures, misses and plots are in {directory}"
    )
