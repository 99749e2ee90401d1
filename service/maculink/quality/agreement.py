"""Agreement between the machine and reference labels, eye by eye."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from maculink.domain.findings import FINDING_LABELS
from maculink.domain.reference_reads import ReferenceRead
from maculink.domain.results import Eye, Urgency
from maculink.domain.summary import UNKNOWN_DEVICE, DeviceResult, EyeSummary
from maculink.quality.statistics import Proportion, estimate_proportion
from maculink_models.types import Finding, Kind

ALL_DEVICES = "All devices"
TASK_LABELS = {"urgent": "Urgent", "not_cleared": "Any disease, not cleared", **FINDING_LABELS}
"""What is scored: two triage outcomes, then each finding."""

_THRESHOLD_ODDS_FACTORS = (1 / 9, 1 / 3, 1, 3, 9)

type _Outcome = tuple[Hashable, bool, bool]
"""The patient, the label and the prediction."""


@dataclass(frozen=True)
class LabelledEye:
    """The machine's result for one eye of one visit, with its reference labels."""

    patient: Hashable
    eye: Eye | None
    urgency: Urgency
    findings: dict[str, bool]
    devices: tuple[DeviceResult, ...]
    reference: ReferenceRead

    @classmethod
    def from_summary(
        cls, patient: Hashable, summary: EyeSummary, reference: ReferenceRead
    ) -> LabelledEye:
        # Summaries of release 0.1 do not name their devices.
        unknown = DeviceResult(None, UNKNOWN_DEVICE, bool(summary.findings), summary.findings, None)
        presence = {key: finding.present for key, finding in summary.findings.items()}
        devices = summary.devices or (unknown,)
        return cls(patient, summary.eye, summary.urgency, presence, devices, reference)

    @property
    def missed_findings(self) -> list[str]:
        return self.reference.list_missed_findings(self.findings)

    @property
    def is_miss(self) -> bool:
        return bool(self.missed_findings) or self.reference.is_undertriaged(self.urgency)


@dataclass(frozen=True)
class Agreement:
    """The agreement on one task for one device. A proportion with no eyes is None."""

    task: str
    device: str
    sensitivity: Proportion | None
    specificity: Proportion | None
    ungradable_count: int
    """Labelled eyes for which this device gave no gradable image."""


@dataclass(frozen=True)
class ThresholdTrial:
    """The agreement that one finding would have had at another threshold."""

    kind: Kind
    finding: str
    threshold: float
    is_current: bool
    sensitivity: Proportion | None
    specificity: Proportion | None


def compute_agreements(eyes: Sequence[LabelledEye]) -> list[Agreement]:
    """Score each task over all devices, and then for each device.

    The triage tasks use the eye's urgency, so they include ungradable eyes. A finding is scored
    where the device's model assessed it.
    """
    outcomes: dict[tuple[str, str], list[_Outcome]] = defaultdict(list)
    ungradable_counts: dict[str, int] = defaultdict(int)
    for eye in eyes:
        triage = {"urgent": eye.urgency is Urgency.URGENT}
        triage["not_cleared"] = eye.urgency is not Urgency.NONE
        labels = {"urgent": eye.reference.is_urgent, "not_cleared": eye.reference.has_disease}
        labels |= eye.reference.findings
        predictions = {ALL_DEVICES: triage | eye.findings}
        ungradable_counts[ALL_DEVICES] += not any(device.is_graded for device in eye.devices)
        for device in eye.devices:
            name = format_with_modality(device.kind, device.name)
            predictions[name] = triage | {key: f.present for key, f in device.findings.items()}
            ungradable_counts[name] += not device.is_graded
        for name, predicted in predictions.items():
            for task in predicted:
                if (label := labels.get(task)) is not None:
                    outcomes[task, name].append((eye.patient, label, predicted[task]))
    tasks = list(TASK_LABELS)
    keys = sorted(outcomes, key=lambda key: (key[1] != ALL_DEVICES, key[1], tasks.index(key[0])))
    return [
        Agreement(task, name, *_estimate_rates(outcomes[task, name]), ungradable_counts[name])
        for task, name in keys
    ]


def iter_threshold_trials(eyes: Sequence[LabelledEye]) -> Iterator[ThresholdTrial]:
    """Rescore each finding at multiples of the odds of its latest threshold.

    Only eyes graded by the same model version as the last of `eyes` are used, and only findings
    with both positive and negative labels.
    """
    scores: dict[tuple[Kind, str], list[tuple[LabelledEye, DeviceResult, Finding]]]
    scores = defaultdict(list)
    for eye in eyes:
        for device in eye.devices:
            for key, finding in device.findings.items():
                if device.kind and finding.threshold and key in eye.reference.findings:
                    scores[device.kind, key].append((eye, device, finding))
    for (kind, key), scored in scores.items():
        _, latest_device, latest = scored[-1]
        cases = [
            (eye.patient, eye.reference.findings[key], finding)
            for eye, device, finding in scored
            if device.model_version == latest_device.model_version
        ]
        if len({label for _, label, _ in cases}) < 2:
            continue
        assert latest.threshold is not None
        for factor in _THRESHOLD_ODDS_FACTORS:
            threshold = factor * latest.threshold / (1 + (factor - 1) * latest.threshold)
            outcomes = [
                (patient, label, f.present if factor == 1 else f.probability >= threshold)
                for patient, label, f in cases
            ]
            yield ThresholdTrial(kind, key, threshold, factor == 1, *_estimate_rates(outcomes))


def format_with_modality(kind: Kind | None, name: str) -> str:
    """Append the modality to a device's or a finding's name, since both can have either."""
    suffix = {Kind.OCT: " (OCT)", Kind.FUNDUS: " (photograph)", None: ""}[kind]
    return (name or UNKNOWN_DEVICE) + suffix


def _estimate_rates(outcomes: Sequence[_Outcome]) -> tuple[Proportion | None, Proportion | None]:
    return (
        estimate_proportion((p, predicted) for p, label, predicted in outcomes if label),
        estimate_proportion((p, not predicted) for p, label, predicted in outcomes if not label),
    )
