"""Deadlines in working days: Monday to Friday, in the site's time zone."""

from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

_FRIDAY = 4


def compute_deadline(waiting_since: datetime, working_days: float, zone: ZoneInfo) -> datetime:
    """Return the time at which a study that opened at `waiting_since` becomes overdue."""
    cursor, remaining = waiting_since.astimezone(zone), timedelta(days=working_days)
    while True:
        midnight = datetime.combine(cursor.date() + timedelta(days=1), time(), zone)
        if cursor.weekday() <= _FRIDAY:
            if midnight - cursor > remaining:
                return cursor + remaining
            remaining -= midnight - cursor
        cursor = midnight


def compute_overdue_cutoff(timestamp: datetime, working_days: float, zone: ZoneInfo) -> datetime:
    """Return the time before which a study must have opened to be overdue at `timestamp`."""
    cursor, remaining = timestamp.astimezone(zone), timedelta(days=working_days)
    while True:
        day = (cursor - timedelta.resolution).date()
        midnight = datetime.combine(day, time(), zone)
        if day.weekday() <= _FRIDAY:
            if cursor - midnight >= remaining:
                return cursor - remaining
            remaining -= cursor - midnight
        cursor = midnight
