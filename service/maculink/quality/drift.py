"""Drift of the models' scores against a baseline period. It needs no labels."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.domain.findings import FINDING_LABELS
from maculink.domain.summary import StudySummary
from maculink.grading.model_registry import get_active_versions
from maculink.quality.agreement import format_with_modality
from maculink.quality.statistics import compute_ks_critical_distance, compute_ks_distance
from maculink.worklist.filters import build_visit_date_conditions

PERIOD_DAYS = 30
MAX_SAMPLE_SIZE = 300
"""The number of studies that are sampled from the end of each period."""
MIN_SAMPLE_SIZE = 30
# A large sample makes a harmless shift significant, so a drift must also be this large.
_MIN_DISTANCE = 0.2
_SIGNIFICANCE = 0.001


@dataclass(frozen=True)
class ScoreDrift:
    """The scores of one finding on one device: one probability for each study."""

    device: str
    finding: str
    baseline: list[float]
    recent: list[float]
    distance: float
    """The Kolmogorov-Smirnov distance between the two samples."""
    limit: float

    @property
    def has_drifted(self) -> bool:
        return self.distance > self.limit


@dataclass(frozen=True)
class DriftReport:
    baseline_since: date
    baseline_until: date
    recent_since: date
    scores: list[ScoreDrift]
    """Only those with `MIN_SAMPLE_SIZE` studies in both periods."""

    @property
    def warning(self) -> str | None:
        """The text of the banner, if any score has drifted."""
        drifted = [
            f"{FINDING_LABELS[score.finding]} on {score.device}"
            for score in self.scores
            if score.has_drifted
        ]
        if not drifted:
            return None
        return f"Scores have drifted from the baseline period: {'; '.join(drifted)}."


def compute_drift(session: Session, config: Config) -> DriftReport:
    """Compare the last `PERIOD_DAYS` with the baseline period, for the active model versions.

    The baseline defaults to the first `PERIOD_DAYS` in which the site received studies.
    """
    today = get_utc_now().astimezone(config.zone).date()
    since = config.quality.baseline_since or _find_first_arrival_date(session, config) or today
    until = config.quality.baseline_until or since + timedelta(PERIOD_DAYS - 1)
    recent_since = max(today - timedelta(PERIOD_DAYS - 1), until + timedelta(1))
    versions = get_active_versions(session).values()
    baseline, recent = (
        _collect_scores(_sample_summaries(session, config, *period), versions)
        for period in ((since, until), (recent_since, today))
    )
    scores = []
    for key in sorted(baseline.keys() & recent.keys()):
        sizes = len(baseline[key]), len(recent[key])
        if min(sizes) >= MIN_SAMPLE_SIZE:
            distance = compute_ks_distance(baseline[key], recent[key])
            limit = max(compute_ks_critical_distance(*sizes, _SIGNIFICANCE), _MIN_DISTANCE)
            scores.append(ScoreDrift(*key, baseline[key], recent[key], distance, limit))
    return DriftReport(since, until, recent_since, scores)


def _find_first_arrival_date(session: Session, config: Config) -> date | None:
    query = select(Study.received_at).where(~Study.backfilled).order_by(Study.id).limit(1)
    first: datetime | None = session.scalar(query)
    return first.astimezone(config.zone).date() if first else None


def _sample_summaries(
    session: Session, config: Config, since: date, until: date
) -> list[StudySummary]:
    query = select(Study.summary).where(
        Study.withdrawn_at.is_(None), *build_visit_date_conditions(since, until, config.zone)
    )
    summaries = session.scalars(query.order_by(Study.visited_at.desc()).limit(MAX_SAMPLE_SIZE))
    return [summary for summary in summaries if summary]


def _collect_scores(
    summaries: Iterable[StudySummary], model_versions: Collection[str]
) -> dict[tuple[str, str], list[float]]:
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    for summary in summaries:
        # Two eyes of a patient are correlated, so a study contributes one score: its higher.
        highest: dict[tuple[str, str], float] = defaultdict(float)
        for device in (device for eye in summary.eyes for device in eye.devices):
            if device.model_version in model_versions:
                for name, finding in device.findings.items():
                    key = format_with_modality(device.kind, device.name), name
                    highest[key] = max(highest[key], finding.probability)
        for key, probability in highest.items():
            scores[key].append(probability)
    return scores
