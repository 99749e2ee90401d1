"""ROC curves, confusion matrices and learning curves, as image files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import ConfusionMatrixDisplay, RocCurveDisplay

from maculink_models.training.metrics import BinaryCase


def plot_roc(tasks: Mapping[str, Sequence[BinaryCase]], path: Path) -> None:
    """Save the ROC curves of all `tasks` in one plot."""
    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.subplots()
    for name, cases in tasks.items():
        truth, scores = [case.truth for case in cases], [case.score for case in cases]
        RocCurveDisplay.from_predictions(truth, scores, name=name, ax=axes)
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
    axes.legend(fontsize="small", loc="lower right")
    figure.savefig(path, dpi=110)


def plot_confusion(tasks: Mapping[str, Sequence[BinaryCase]], path: Path) -> None:
    """Save a confusion matrix for each task."""
    columns = min(len(tasks), 4)
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(3.6 * columns, 3.4 * rows), layout="constrained")
    for index, (name, cases) in enumerate(tasks.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        ConfusionMatrixDisplay.from_predictions(
            [case.truth for case in cases],
            [case.predicted for case in cases],
            display_labels=["no", "yes"],
            cmap="Blues",
            colorbar=False,
            ax=axes,
        )
        axes.set_title(name.replace(", ", ",\n", 1), fontsize="small")
        axes.set(xlabel="Model", ylabel="Label")
    figure.savefig(path, dpi=110)


def plot_scales(scales: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    """Save a confusion matrix for each `Agreement`, given as a dictionary."""
    figure = Figure(figsize=(4.2 * len(scales), 4.2), layout="constrained")
    for index, (name, metrics) in enumerate(scales.items(), 1):
        axes = figure.add_subplot(1, len(scales), index)
        matrix = ConfusionMatrixDisplay(
            np.array(metrics["confusion"]), display_labels=metrics["grades"]
        )
        matrix.plot(cmap="Blues", colorbar=False, ax=axes)
        axes.set(title=name, xlabel="Model", ylabel="Label")
    figure.savefig(path, dpi=110)


def plot_learning_curves(runs: Mapping[str, Sequence[tuple[float, float]]], path: Path) -> None:
    """Save learning curves. Each run lists its epochs' (training loss, validation AUROC)."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for column, label in enumerate(("Training loss", "AUROC on val")):
        axes = figure.add_subplot(1, 2, column + 1, xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for name, epochs in runs.items():
            axes.plot(range(1, len(epochs) + 1), [epoch[column] for epoch in epochs], label=name)
        axes.legend()
    figure.savefig(path, dpi=90)
