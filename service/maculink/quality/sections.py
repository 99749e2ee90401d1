"""The text, tables and plots that the Quality page, its PDF and `evaluate` share."""

from collections.abc import Sequence
from dataclasses import dataclass

from reportlab.graphics.shapes import Drawing

from maculink.domain.findings import FINDING_LABELS
from maculink.domain.formatting import URGENCY_TITLES, format_model_versions
from maculink.domain.results import format_eye_name
from maculink.quality import plots
from maculink.quality.agreement import ALL_DEVICES, TASK_LABELS, Agreement, format_with_modality
from maculink.quality.drift import MIN_SAMPLE_SIZE, DriftReport
from maculink.quality.report import Miss, QualityReport
from maculink.quality.statistics import Proportion, compute_quantile

MAX_LISTED_MISSES = 500
MAX_DRIFT_PLOTS = 8


@dataclass(frozen=True)
class Section:
    title: str
    description: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    plots: Sequence[Drawing] = ()
    study_ids: Sequence[int] = ()
    """The study that each row links to, if any."""
    empty_text: str = "None in this period."


def format_scope(report: QualityReport) -> str:
    """Describe the period, the labels and the models in a few sentences."""
    models = f" Models: {format_model_versions(report.models)}." if report.models else ""
    return (
        f"Visits from {report.since} to {report.until}. Studies: {report.study_count:,}. Eyes "
        f"with a clinician's labels: {report.eye_count:,}, of which read blind: "
        f"{report.blind_read_count:,}.{models}"
    )


def build_sections(report: QualityReport) -> list[Section]:
    """Lay out `report`, in reading order."""
    return [
        build_agreement_section(report.agreements),
        _build_miss_section(report.misses),
        _build_override_section(report),
        _build_ungradable_section(report),
        _build_decision_time_section(report),
        _build_drift_section(report.drift),
        _build_threshold_section(report),
    ]


def build_agreement_section(agreements: Sequence[Agreement]) -> Section:
    """Lay out the sensitivity and specificity of each task and device."""
    overall = [row for row in agreements if row.device == ALL_DEVICES]
    sensitivities = {TASK_LABELS[row.task]: row.sensitivity for row in overall}
    specificities = {TASK_LABELS[row.task]: row.specificity for row in overall}
    return Section(
        "Agreement with clinicians",
        "Each eye's stored result against its blind read, or else its latest decision, with 95% "
        "intervals. A decision is made with the result in view, so it overstates agreement.",
        ("Device", "Result", "Sensitivity", "Specificity", "Ungradable eyes"),
        [
            (
                row.device,
                TASK_LABELS[row.task],
                format_proportion(row.sensitivity),
                format_proportion(row.specificity),
                str(row.ungradable_count),
            )
            for row in agreements
        ],
        [
            plots.plot_proportions("Sensitivity, all devices", sensitivities),
            plots.plot_proportions("Specificity, all devices", specificities),
        ],
        empty_text="No clinician has read or decided a study of this period.",
    )


def format_proportion(proportion: Proportion | None) -> str:
    """Format as "90.0% (60 to 98), 9 of 10"."""
    if proportion is None:
        return "no eyes"
    interval = f"{100 * proportion.low:.0f} to {100 * proportion.high:.0f}"
    return f"{proportion.value:.1%} ({interval}), {proportion.count:,} of {proportion.total:,}"


def _build_miss_section(misses: Sequence[Miss]) -> Section:
    listed = misses[:MAX_LISTED_MISSES]
    description = "Eyes that a clinician ranked higher, or in which the machine missed a finding."
    if len(listed) < len(misses):
        description += f" The {len(listed)} most urgent are listed; shorten the period for all."
    return Section(
        f"Misses ({len(misses):,})",
        description,
        ("Patient ID", "Visit", "Eye", "Machine", "Clinician", "Missed findings"),
        [_format_miss(miss) for miss in listed],
        study_ids=[miss.study_id for miss in listed],
    )


def _format_miss(miss: Miss) -> tuple[str, ...]:
    eye = miss.labelled_eye
    return (
        miss.patient_id or "No ID",
        str(miss.visit_date),
        format_eye_name(eye.eye),
        URGENCY_TITLES[eye.urgency],
        URGENCY_TITLES[eye.reference.urgency] if eye.reference.urgency else "",
        ", ".join(FINDING_LABELS[key] for key in eye.missed_findings),
    )


def _build_override_section(report: QualityReport) -> Section:
    rates = {URGENCY_TITLES[urgency]: rate for urgency, rate in report.override_rates.items()}
    return Section(
        "Override rate",
        "Decided studies in which a clinician changed the urgency or corrected a finding.",
        ("Machine's urgency", "Overridden"),
        [(name, format_proportion(rate)) for name, rate in rates.items()],
        [plots.plot_proportions("Overridden studies", rates)],
    )


def _build_ungradable_section(report: QualityReport) -> Section:
    return Section(
        "Ungradable rate",
        "DICOM instances that were ungradable or failed. Skipped instances are not counted.",
        ("Device", "Ungradable"),
        [(name, format_proportion(rate)) for name, rate in report.ungradable_rates.items()],
        [plots.plot_proportions("Ungradable instances", report.ungradable_rates)],
    )


def _build_decision_time_section(report: QualityReport) -> Section:
    hours = {URGENCY_TITLES[urgency]: values for urgency, values in report.decision_hours.items()}
    medians = {name: compute_quantile(values, 0.5) for name, values in hours.items()}
    return Section(
        "Time to a decision",
        "From a study's arrival to its first decision, in hours. Undecided studies are on the "
        "worklist, and are not counted.",
        ("Machine's urgency", "Studies", "Median", "90th percentile", "Longest"),
        [
            (
                name,
                f"{len(values):,}",
                *(f"{compute_quantile(values, q):.1f}" for q in (0.5, 0.9, 1)),
            )
            for name, values in hours.items()
        ],
        [plots.plot_bars("Median hours to a decision", medians)],
    )


def _build_drift_section(drift: DriftReport) -> Section:
    largest = sorted(drift.scores, key=lambda score: score.limit - score.distance)
    return Section(
        "Drift of scores",
        f"Visits since {drift.recent_since} against the baseline, {drift.baseline_since} to "
        f"{drift.baseline_until}, for the active models. The distance is the largest gap between "
        "the two cumulative distributions. A drift can mean a changed device or other patients.",
        ("Device", "Finding", "Baseline studies", "Recent studies", "Distance", "Limit", "Status"),
        [
            (
                score.device,
                FINDING_LABELS[score.finding],
                str(len(score.baseline)),
                str(len(score.recent)),
                f"{score.distance:.2f}",
                f"{score.limit:.2f}",
                "Drifted" if score.has_drifted else "Stable",
            )
            for score in drift.scores
        ],
        [
            plots.plot_distributions(
                f"{FINDING_LABELS[score.finding]}, {score.device}", score.baseline, score.recent
            )
            for score in largest[:MAX_DRIFT_PLOTS]
        ],
        empty_text=f"No device has {MIN_SAMPLE_SIZE} studies in both periods yet.",
    )


def _build_threshold_section(report: QualityReport) -> Section:
    return Section(
        "Other thresholds",
        "The stored probabilities against other thresholds. For a volume this is an estimate; "
        "rehearse a change with maculink regrade --dry-run.",
        ("Finding", "Threshold", "Sensitivity", "Specificity"),
        [
            (
                format_with_modality(trial.kind, FINDING_LABELS[trial.finding]),
                f"{trial.threshold:.3f}" + (" (current)" if trial.is_current else ""),
                format_proportion(trial.sensitivity),
                format_proportion(trial.specificity),
            )
            for trial in report.threshold_trials
        ],
        empty_text="No finding has both positive and negative labels yet.",
    )
