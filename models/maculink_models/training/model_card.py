"""The model card, written from a bundle's manifest so that the two cannot disagree."""

from collections.abc import Mapping
from typing import Any

from maculink_models.runtime.bundle import CARD_FILE, Bundle

_KERMANY = "Kermany et al., Cell 172(5), 2018", "CC BY 4.0; some mirrors say non-commercial"
_PUBLIC_SOURCES = {
    "kermany": _KERMANY,
    "kermany_c8": _KERMANY,
    "noor_rasti2018": ("Rasti et al., IEEE TMI 37(4), 2018", "none found; evaluate only"),
    "octdl": ("Kulyabin et al., Scientific Data, 2024", "CC BY 4.0"),
    "octid": ("Gholami et al., 2020", "CC0"),
    "duke_chiu2015": ("Chiu et al., Biomed Opt Express, 2015", "research only; evaluate only"),
    "duke_farsiu2014": ("Farsiu et al., Ophthalmology, 2014", "research only; evaluate only"),
    "mexico": ("Hughes Cano et al., OCT and Eye Fundus Dataset", "none stated; evaluate only"),
    "rfmid2": ("Panchal et al., RFMiD 2.0, 2023", "CC BY 4.0"),
    "amdnet23": ("AMDNet23, compiled from RFMiD, ARIA and others", "CC BY 4.0"),
    "deepdrid": ("Liu et al., Patterns, 2022", "CC BY-SA 4.0"),
    "odir5k": ("Li et al., arXiv:2102.07978", "open download, no licence stated"),
}


def write_model_card(bundle: Bundle) -> None:
    """Write CARD.md into the directory of `bundle`."""
    manifest, training = bundle.manifest, bundle.manifest["training"]
    devices = [" ".join(device.values()).strip() for device in manifest["checked_devices"]]
    sections = [
        f"# {bundle.name}",
        f"Version `{bundle.version}`. {manifest['summary']}",
        "Its results are unverified machine results. It is not a certified medical device.",
        f"Checked on: {', '.join(devices) or 'no named device'}.",
        "## Data",
        _format_table(
            ["Split", "Source", "Images"],
            [[entry["split"], entry["source"], entry["images"]] for entry in training["data"]],
        ),
        *_format_credits(manifest),
        "## Figures",
        "Thresholds were chosen on `val`. A refused image counts as wrong. Brackets hold 95% "
        "intervals from resampling patients. ECE is the expected calibration error over ten bins.",
        *(
            f"### `{split}`\n\n{format_split_tables(measured)}"
            for split, measured in manifest["figures"].items()
        ),
        "## Limits",
        "\n".join(f"- {limit}" for limit in manifest["limits"]),
        "## Made by",
        "\n".join(f"    {command}" for command in training["commands"]),
        *training.get("notes", []),
    ]
    (bundle.path / CARD_FILE).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def format_split_tables(figures: Mapping[str, Any]) -> str:
    """Format the binary tasks, ordinal scales and masks of one split as Markdown tables."""
    keys = ("precision", "recall", "f1", "kappa", "accuracy", "within_one")
    scales = [
        [name, entry["images"], *(f"{entry[key]:.3f}" for key in keys)]
        for name, entry in figures.get("scales", {}).items()
    ]
    header = ["Scale", "Images", "Precision", "Recall", "F1", "Kappa", "Accuracy", "Within one"]
    mask_keys = ("dice", "area_correlation", "area_ratio")
    masks = [
        [
            name,
            entry["images"],
            *("" if entry[key] is None else f"{entry[key]:.3f}" for key in mask_keys),
        ]
        for name, entry in figures.get("masks", {}).items()
    ]
    mask_header = ["Mask", "Images", "Pooled Dice", "Area correlation", "Area over true area"]
    tables = [
        figures["tasks"] and format_metrics_table(figures["tasks"]),
        scales and _format_table(header, scales),
        masks and _format_table(mask_header, masks),
    ]
    return "\n\n".join(table for table in tables if table)


def format_metrics_table(tasks: Mapping[str, Mapping[str, Any]]) -> str:
    """Format `BinaryMetrics`, given as dictionaries, as a Markdown table."""
    counts = ("true_positives", "false_positives", "false_negatives", "true_negatives")
    return _format_table(
        [
            *("Task", "Images (patients)", "Refused", "Sensitivity %", "Specificity %"),
            *("Accuracy %", "AUROC", "TP/FP/FN/TN", "ECE"),
        ],
        [
            [
                name,
                f"{entry['images']} ({entry['patients']})",
                f"{entry['refused'] / entry['images']:.1%}",
                *(
                    _format_interval(entry[key], 100, 1)
                    for key in ("sensitivity", "specificity", "accuracy")
                ),
                _format_interval(entry["auroc"], 1, 4),
                "/".join(str(entry[key]) for key in counts),
                f"{entry['calibration_error']:.3f}",
            ]
            for name, entry in tasks.items()
        ],
    )


def _format_credits(manifest: Mapping[str, Any]) -> list[str]:
    scored = (measured["sources"] for measured in manifest["figures"].values())
    public = sorted(set(manifest["training"]["sources"]).union(*scored) & set(_PUBLIC_SOURCES))
    if not public:
        return []
    return [
        "The public images were labelled by their publishers' graders. All but DeepDRiD and the "
        "Mexican set came from third parties' copies, whose terms were read second-hand.",
        _format_table(
            ["Source", "Credit", "Terms"], [[name, *_PUBLIC_SOURCES[name]] for name in public]
        ),
    ]


def _format_interval(estimate: Mapping[str, float], scale: int, digits: int) -> str:
    value, low, high = (f"{estimate[key] * scale:.{digits}f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _format_table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
