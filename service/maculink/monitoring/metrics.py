"""Prometheus metrics, read from the tables at each scrape, since every role is its own process.

All are gauges. A label is a fixed word, a configured name, or one of a bounded set of devices.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from maculink.db.heartbeats import count_ready_processes
from maculink.db.models.operations import RegradeItem
from maculink.db.models.studies import (
    Delivery,
    DeliveryState,
    Grade,
    Instance,
    Report,
    Study,
    StudyState,
)
from maculink.db.types import get_utc_now
from maculink.domain.results import GradeStatus, Urgency
from maculink.monitoring.health import MISSING_ROLE_MESSAGES
from maculink.quality.drift import compute_drift
from maculink.quality.statistics import compute_quantile
from maculink.site import Site
from maculink.studies.backlog import select_ungraded_instances
from maculink.worklist.counts import count_studies

SAMPLE_ROW_LIMIT = 1000
"""Durations and ratios use this many of the newest rows, whatever the size of the archive."""
TIMING_WINDOW = timedelta(hours=1)
MAX_DEVICE_LABELS = 20
QUANTILES = (0.5, 0.95, 1.0)


def render_metrics(site: Site) -> bytes:
    """Return every metric in the Prometheus text format."""
    with site.read() as session:
        return generate_latest(_MetricsCollector(site, session))


@dataclass(frozen=True)
class _MetricsCollector:
    site: Site
    session: Session

    def collect(self) -> Iterator[Metric]:
        yield from _collect_service_metrics(self.site, self.session)
        yield from _collect_queue_metrics(self.session)
        yield from _collect_delivery_metrics(self.site, self.session)
        yield from _collect_stage_metrics(self.session)
        yield from _collect_device_metrics(self.session)
        yield from _collect_drift_metrics(self.site, self.session)


def _collect_service_metrics(site: Site, session: Session) -> Iterator[Metric]:
    process_counts = dict.fromkeys(MISSING_ROLE_MESSAGES, 0) | count_ready_processes(session)
    yield _build_labeled_gauge("processes", "Ready processes.", process_counts, "role")
    if site.data_directory.root.is_dir():
        disk = site.get_disk_status()
        yield _build_scalar_gauge("disk_free_bytes", "Free space in data_dir.", disk.free_bytes)
        if disk.free_inodes is not None:
            yield _build_scalar_gauge("disk_free_inodes", "Free inodes there.", disk.free_inodes)
    counts = count_studies(session, site.config)
    open_counts = {urgency.value: count for urgency, count in counts.open.items()}
    yield _build_labeled_gauge(
        "open_studies", "Studies that wait for a clinician.", open_counts, "urgency"
    )
    yield _build_scalar_gauge(
        "overdue_studies", "Open studies that have waited too long.", counts.overdue
    )
    yield _build_scalar_gauge("failed_studies", "Studies whose state is failed.", counts.failed)


def _collect_queue_metrics(session: Session) -> Iterator[Metric]:
    ungraded = select_ungraded_instances().with_only_columns(
        func.count(), func.min(Instance.received_at)
    )
    unreported = select(func.count(), func.min(Study.last_arrival_at))
    queries = {
        "grade": ungraded.where(~Study.backfilled),
        "backfill": ungraded.where(Study.backfilled),
        "report": unreported.where(Study.state == StudyState.GRADING, ~Study.backfilled),
    }
    rows = {queue: session.execute(query).one() for queue, query in queries.items()}
    regrade_count = session.scalar(select(func.count()).where(RegradeItem.outcome.is_(None)))
    depths = {queue: count for queue, (count, _) in rows.items()} | {"regrade": regrade_count or 0}
    yield _build_labeled_gauge("queue_depth", "Work that is not yet done.", depths, "queue")
    ages = {queue: _compute_age_seconds(oldest) for queue, (_, oldest) in rows.items()}
    yield _build_labeled_gauge(
        "queue_age_seconds", "How long the oldest has waited.", ages, "queue"
    )


def _collect_delivery_metrics(site: Site, session: Session) -> Iterator[Metric]:
    unsent = select(Delivery.destination, func.count(), func.min(Delivery.created_at))
    unsent = unsent.group_by(Delivery.destination)
    peers = (*site.config.destinations, *site.config.alerts)
    for state in (DeliveryState.PENDING, DeliveryState.FAILED):
        counts = {peer.name: 0 for peer in peers}
        ages = {peer.name: 0.0 for peer in peers}
        for name, count, oldest in session.execute(unsent.where(Delivery.state == state)):
            counts[name], ages[name] = count, _compute_age_seconds(oldest)
        name = f"{state}_deliveries"
        yield _build_labeled_gauge(
            name, f"Reports and alerts that are {state}.", counts, "destination"
        )
        yield _build_labeled_gauge(
            f"{name}_age_seconds", "The age of the oldest.", ages, "destination"
        )


def _collect_stage_metrics(session: Session) -> Iterator[Metric]:
    since = get_utc_now() - TIMING_WINDOW
    seconds: dict[str, list[float]] = defaultdict(list)
    grades = select(Grade.graded_at, Grade.status, Grade.kind, Grade.seconds, Instance.received_at)
    grades = grades.join(Instance, Instance.id == Grade.instance_id).where(Grade.graded_at > since)
    for graded_at, status, kind, duration, received_at in session.execute(
        grades.order_by(Grade.graded_at.desc()).limit(SAMPLE_ROW_LIMIT)
    ):
        if kind and status is GradeStatus.GRADED:
            seconds[f"grade_{kind}"].append(duration)
        if received_at > since - TIMING_WINDOW:  # a re-graded instance has not waited since then
            seconds["arrival_to_grade"].append((graded_at - received_at).total_seconds())
    reports = select(Report.seconds).where(Report.created_at > since)
    seconds["report"] += session.scalars(
        reports.order_by(Report.created_at.desc()).limit(SAMPLE_ROW_LIMIT)
    )
    deliveries = select(Delivery.created_at, Delivery.sent_at).order_by(Delivery.id.desc())
    for created_at, sent_at in session.execute(deliveries.limit(SAMPLE_ROW_LIMIT)):
        if sent_at and sent_at > since:
            seconds["deliver"].append((sent_at - created_at).total_seconds())
    gauge = GaugeMetricFamily(
        "maculink_stage_seconds", "Time taken, in the last hour.", labels=("stage", "quantile")
    )
    for stage, times in seconds.items():
        for quantile in QUANTILES if times else ():
            gauge.add_metric((stage, str(quantile)), compute_quantile(times, quantile))
    yield gauge


def _collect_device_metrics(session: Session) -> Iterator[Metric]:
    latest_ids = select(Study.id).where(~Study.backfilled, Study.withdrawn_at.is_(None))
    study_ids = session.scalars(latest_ids.order_by(Study.id.desc()).limit(SAMPLE_ROW_LIMIT)).all()
    group_columns = (Grade.device, Grade.status, Study.id, Study.urgency)
    query = select(*group_columns, func.count()).select_from(Study).where(Study.id.in_(study_ids))
    query = query.join(Instance, Instance.study_id == Study.id)
    query = query.join(Grade, Grade.id == Instance.grade_id).group_by(*group_columns)
    rows = [row for row in session.execute(query) if row.status is not GradeStatus.SKIPPED]
    labels = _build_device_labels([row.device for row in rows])
    images: dict[str, Counter[GradeStatus]] = defaultdict(Counter)
    urgent: dict[str, dict[int, bool]] = defaultdict(dict)
    for device, status, study_id, urgency, count in rows:
        label = labels.get(device, "other")
        images[label][status] += count
        urgent[label][study_id] = urgency is Urgency.URGENT
    studies = {label: len(flags) for label, flags in urgent.items()}
    yield _build_labeled_gauge(
        "recent_studies", "Recent studies with this device's images.", studies, "device"
    )
    ratios = {label: sum(flags.values()) / len(flags) for label, flags in urgent.items()}
    yield _build_labeled_gauge(
        "urgent_ratio", "The share of those studies that is urgent.", ratios, "device"
    )
    for status in (GradeStatus.UNGRADABLE, GradeStatus.FAILED):
        ratios = {label: counts[status] / counts.total() for label, counts in images.items()}
        yield _build_labeled_gauge(
            f"{status}_ratio", f"The share of their images: {status}.", ratios, "device"
        )


def _collect_drift_metrics(site: Site, session: Session) -> Iterator[Metric]:
    scores = compute_drift(session, site.config).scores
    distance = GaugeMetricFamily(
        "maculink_score_drift_distance",
        "Kolmogorov-Smirnov distance of recent scores from the baseline period.",
        labels=("device", "finding"),
    )
    for score in scores:
        distance.add_metric((score.device, score.finding), score.distance)
    yield distance
    drifted_count = sum(score.has_drifted for score in scores)
    yield _build_scalar_gauge("drifted_scores", "Scores past their drift limit.", drifted_count)


def _build_device_labels(devices: Sequence[str]) -> dict[str, str]:
    most_common = Counter(devices).most_common(MAX_DEVICE_LABELS)
    return {device: device[:64] or "unknown" for device, _ in most_common}


def _compute_age_seconds(timestamp: datetime | None) -> float:
    return (get_utc_now() - timestamp).total_seconds() if timestamp else 0


def _build_scalar_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"maculink_{name}", description, value)


def _build_labeled_gauge(
    name: str, description: str, samples: Mapping[str, float], label: str
) -> Metric:
    gauge = GaugeMetricFamily(f"maculink_{name}", description, labels=[label])
    for key, value in samples.items():
        gauge.add_metric([key], value)
    return gauge
