"""The periodic job that alerts studies which have missed their deadline."""

from datetime import datetime

from maculink.db.types import get_utc_now
from maculink.site import Site
from maculink.studies.overdue import list_overdue_study_ids, send_overdue_alert


def send_overdue_alerts(site: Site, timestamp: datetime | None = None) -> None:
    """Send the overdue alerts that are due at `timestamp`, by default now."""
    timestamp = timestamp or get_utc_now()
    with site.read() as session:
        study_ids = list_overdue_study_ids(site.config, session, timestamp)
    for study_id in study_ids:
        send_overdue_alert(site, study_id, timestamp)
