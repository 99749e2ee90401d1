"""The figures of the Quality page and its PDF."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.domain.reference_reads import LabelSource
from maculink.domain.results import GradeStatus, ModelVersion, Urgency
from maculink.quality import queries
from maculink.quality.agreement import (
    Agreement,
    LabelledEye,
    ThresholdTrial,
    compute_agreements,
    iter_threshold_trials,
)
from maculink.quality.drift import DriftReport, compute_drift
from maculink.quality.statistics import Proportion, compute_wilson_interval, estimate_proportion
from maculink.site import Site

DEFAULT_PERIOD = timedelta(days=90)
MAX_DEFAULT_STUDY_COUNT = 1000


@dataclass(frozen=True)
class Miss:
    """An eye that a clinician ranked higher than the machine, or found disease in."""

    study_id: int
    patient_id: str
    visit_date: date
    labelled_eye: LabelledEye


@dataclass(frozen=True)
class QualityReport:
    since: date
    until: date
    created_at: datetime
    is_blind_only: bool
    models: list[ModelVersion]
    """The models that graded the labelled studies."""
    study_count: int
    eye_count: int
    blind_read_count: int
    agreements: list[Agreement]
    threshold_trials: list[ThresholdTrial]
    misses: list[Miss]
    """The clinician's most urgent first."""
    override_rates: dict[Urgency, Proportion]
    """Decided studies with an override, by the machine's urgency at the first decision."""
    decision_hours: dict[Urgency, list[float]]
    """Hours from arrival to the first decision, by the same urgency."""
    ungradable_rates: dict[str, Proportion]
    """Instances that were ungradable or failed, by device."""
    drift: DriftReport


def build_quality_report(
    site: Site, since: date | None = None, until: date | None = None, *, blind_only: bool = False
) -> QualityReport:
    """Score the stored results of the visits from `since` to `until` against clinicians' labels.

    `until` defaults to today, and `since` to `DEFAULT_PERIOD` earlier, or less if that holds over
    `MAX_DEFAULT_STUDY_COUNT` labelled studies. With `blind_only`, labels from decisions
    are left out of the agreement.
    """
    now = get_utc_now().astimezone(site.config.zone)
    until = until or max(now.date(), since or date.min)
    since = since or queries.limit_period(
        site, until - DEFAULT_PERIOD, until, MAX_DEFAULT_STUDY_COUNT
    )
    eyes, misses = [], []
    models: dict[ModelVersion, None] = {}
    overrides: dict[Urgency, list[tuple[int, bool]]] = defaultdict(list)
    decision_hours: dict[Urgency, list[float]] = defaultdict(list)
    for study, reads in queries.iter_labelled_studies(site, since, until):
        for summary in study.summary.eyes if study.summary else ():
            read = reads.get(summary.eye)
            if not read or (blind_only and read.source is not LabelSource.BLIND_READ):
                continue
            eyes.append(eye := LabelledEye.from_summary(study.patient_id, summary, read))
            if eye.is_miss:
                visit_date = study.visited_at.astimezone(site.config.zone).date()
                misses.append(Miss(study.id, study.identity.patient.id, visit_date, eye))
        models |= dict.fromkeys(study.summary.models if study.summary else ())
        if study.decisions:
            first = study.decisions[0]
            urgency = first.reviewed_summary.urgency
            overrides[urgency].append((study.patient_id, _has_override(study)))
            if not study.backfilled:
                delay = first.decided_at - study.received_at
                decision_hours[urgency].append(max(delay / timedelta(hours=1), 0))
    with site.read() as session:
        drift = compute_drift(session, site.config)
    urgencies = list(reversed(Urgency))
    return QualityReport(
        since=since,
        until=until,
        created_at=now,
        is_blind_only=blind_only,
        models=list(models),
        study_count=queries.count_studies(site, since, until),
        eye_count=len(eyes),
        blind_read_count=sum(eye.reference.source is LabelSource.BLIND_READ for eye in eyes),
        agreements=compute_agreements(eyes),
        threshold_trials=list(iter_threshold_trials(eyes)),
        misses=sorted(misses, key=_get_miss_priority, reverse=True),
        override_rates={u: rate for u in urgencies if (rate := estimate_proportion(overrides[u]))},
        decision_hours={u: decision_hours[u] for u in urgencies if decision_hours[u]},
        ungradable_rates={
            device: compute_wilson_interval(
                counts.total() - counts[GradeStatus.GRADED], counts.total()
            )
            for device, counts in queries.count_grade_statuses(site, since, until).items()
        },
        drift=drift,
    )


def _has_override(study: Study) -> bool:
    return any(
        decision.override_reason
        or any(eye.override_reason or eye.corrected_findings for eye in decision.details.eyes)
        for decision in study.decisions
    )


def _get_miss_priority(miss: Miss) -> tuple[int, date]:
    return (miss.labelled_eye.reference.urgency or Urgency.REVIEW).rank, miss.visit_date
