"""The options of `train` and `evaluate`, shared by `maculink` and `python -m`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from maculink_models.extras import require_extra

if TYPE_CHECKING:
    from maculink_models.training.image_loader import DicomReader

Manifest = Annotated[Path, Argument(help="CSV file that lists the labelled images.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Count = Annotated[int | None, Option(min=1, help="Default: the recipe's.")]
Splits = Annotated[list[str] | None, Option(help="May be repeated. Default: test and external.")]
EvaluationDirectory = Annotated[Path, Option("--out", help="Directory for figures.json and plots.")]
Record = Annotated[bool, Option(help="Write the figures into the bundle's card.")]

DEFAULT_EVALUATION_DIRECTORY = Path("maculink-evaluation")


def build_train_command(read_dicom: "DicomReader | None") -> Callable[..., None]:
    """Return the `train` command. Without `read_dicom` it rejects DICOM files."""

    def train(
        manifest: Manifest,
        output_directory: Annotated[Path, Option("--out", help="New directory for the bundle.")],
        recipe: Annotated[
            str | None,
            Option(
                help="oct, oct-motozawa, fundus, fundus-survey, fundus-chen, "
                "fundus-chen-single-task, fundus-chen-direct or fundus-chen-random. "
                "Default: the kind of --start-from, or else oct."
            ),
        ] = None,
        start_from: Annotated[
            str | None, Option(help="Adapt this bundle (a shipped name or a directory).")
        ] = None,
        teacher: Annotated[str | None, Option(help="Also learn from this larger bundle.")] = None,
        backbone: Annotated[str | None, Option(help="A pretrained timm network.")] = None,
        folds: Annotated[
            int | None, Option(min=2, help="Cross-validate by patient first (fundus recipes).")
        ] = None,
        epochs: Count = None,
        steps_per_epoch: Count = None,
        batch_size: Count = None,
        learning_rate: Annotated[float | None, Option(min=0, help="Default: the recipe's.")] = None,
        seed: Annotated[int, Option(min=0, max=2**31)] = 0,
        device: Device = "auto",
    ) -> None:
        """Train a bundle from a CSV manifest. Repeat the command to resume it."""
        require_extra("train", "Training")
        from maculink_models.runtime.bundle import find_bundle
        from maculink_models.runtime.devices import resolve_device
        from maculink_models.training import commands
        from maculink_models.training.config import TrainingJob
        from maculink_models.training.image_loader import ImageLoader

        parent = find_bundle(start_from) if start_from else None
        commands.train(
            TrainingJob(
                manifest=manifest,
                output_directory=output_directory,
                recipe=recipe or (parent.kind.value if parent else "oct"),
                device=resolve_device(device),
                seed=seed,
                epochs=epochs,
                steps_per_epoch=steps_per_epoch,
                batch_size=batch_size,
                learning_rate=learning_rate,
                backbone=backbone,
                folds=folds,
                start_from=parent,
                teacher=find_bundle(teacher) if teacher else None,
                images=ImageLoader(read_dicom),
                log=echo,
            )
        )

    return train


def build_evaluate_command(read_dicom: "DicomReader | None") -> Callable[..., None]:
    """Return the `evaluate` command. Without `read_dicom` it rejects DICOM files."""

    def evaluate(
        manifest: Manifest,
        bundle: Annotated[str, Option(help="A shipped name, such as oct-default, or a directory.")],
        split: Splits = None,
        output_directory: EvaluationDirectory = DEFAULT_EVALUATION_DIRECTORY,
        record: Record = False,
        device: Device = "auto",
    ) -> None:
        """Score a bundle on a CSV manifest, through the code that grades live scans."""
        require_extra("train", "Scoring a bundle")
        from maculink_models.runtime.bundle import find_bundle
        from maculink_models.runtime.devices import resolve_device
        from maculink_models.training import commands
        from maculink_models.training.image_loader import ImageLoader

        commands.evaluate(
            find_bundle(bundle),
            manifest,
            split or (),
            output_directory=output_directory,
            record=record,
            device=resolve_device(device),
            images=ImageLoader(read_dicom),
            log=echo,
        )
        echo(f"Figures and plots are in {output_directory}")

    return evaluate
