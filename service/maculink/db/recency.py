"""Comparisons of stored timestamps with the system clock that tolerate clock jumps."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, SQLColumnExpression

from maculink.db.types import get_utc_now


def is_recent(timestamp: SQLColumnExpression[datetime], window: timedelta) -> ColumnElement[bool]:
    """Return the condition that `timestamp` lies within `window` of the current time.

    The upper bound matters after the clock is set back: a timestamp far in the future would
    otherwise count as recent until the clock reaches it again.
    """
    current_time = get_utc_now()
    return (timestamp > current_time - window) & (timestamp < current_time + window)
