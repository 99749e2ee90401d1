"""The options and hyperparameters of a training run."""

import hashlib
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maculink_models.runtime.bundle import Bundle
from maculink_models.training.image_loader import ImageLoader
from maculink_models.training.manifest import ManifestRow

LogFunction = Callable[[str], None]


@dataclass(frozen=True)
class Hyperparameters:
    epochs: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    anneal: bool = True
    """Warm up, then follow a cosine down to zero. Otherwise the rate is constant."""
    keep_best: bool = False
    """Keep the epoch that scored best on `val`, not the last."""
    early_stopping_epochs: int | None = None
    """Stop once this many epochs have passed since the best."""
    use_muon: bool = False
    """Optimise dense kernels with Muon instead of AdamW."""


@dataclass(frozen=True)
class TrainingJob:
    """An option that is None takes the recipe's default."""

    manifest: Path
    output_directory: Path
    recipe: str
    device: str = "cpu"
    seed: int = 0
    epochs: int | None = None
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    backbone: str | None = None
    folds: int | None = None
    start_from: Bundle | None = None
    teacher: Bundle | None = None
    images: ImageLoader = field(default_factory=ImageLoader)
    log: LogFunction = print

    @property
    def checkpoint_directory(self) -> Path:
        """The state of an interrupted run. It is removed once the bundle is written."""
        return self.output_directory / ".checkpoints"

    def resolve_hyperparameters(self, default: Hyperparameters) -> Hyperparameters:
        """Return `default` with the options that this job sets."""
        names = ("epochs", "steps_per_epoch", "batch_size", "learning_rate")
        requested = {name: getattr(self, name) for name in names}
        return replace(default, **{name: value for name, value in requested.items() if value})

    @property
    def command(self) -> str:
        """The command that repeats this job, without absolute paths."""
        options = {
            "--recipe": self.recipe,
            "--out": self.output_directory.resolve().name,
            "--seed": self.seed,
            "--epochs": self.epochs,
            "--steps-per-epoch": self.steps_per_epoch,
            "--batch-size": self.batch_size,
            "--learning-rate": self.learning_rate,
            "--backbone": self.backbone,
            "--folds": self.folds,
            "--start-from": self.start_from and self.start_from.name,
            "--teacher": self.teacher and self.teacher.name,
        }
        given = [str(word) for pair in options.items() if pair[1] is not None for word in pair]
        return shlex.join(["maculink", "train", self.manifest.name, *given])

    @property
    def fingerprint(self) -> str:
        """A digest of the options and the manifest, which identifies this job's checkpoints."""
        versions = [bundle.version for bundle in (self.start_from, self.teacher) if bundle]
        described = " ".join([self.command, *versions]).encode()
        return hashlib.sha256(described + self.manifest.read_bytes()).hexdigest()

    def build_training_record(self, rows: Sequence[ManifestRow]) -> dict[str, Any]:
        """Return the bundle manifest's `training` entry. It contains no patient identifiers."""
        used = [row for row in rows if row.split in ("train", "val")]
        counts = Counter((row.split, row.cells.get("source") or "unnamed") for row in used)
        parents = [bundle for bundle in (self.teacher, self.start_from) if bundle]
        parent_records = [parent.manifest["training"] for parent in parents]
        return {
            "commands": [
                *(line for record in parent_records for line in record["commands"]),
                self.command,
            ],
            "data": [
                {"split": split, "source": source, "images": images}
                for (split, source), images in sorted(counts.items())
            ],
            "sources": sorted(
                {source for _, source in counts}.union(
                    *(record["sources"] for record in parent_records)
                )
            ),
        }
