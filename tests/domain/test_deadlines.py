from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from hypothesis import given
from hypothesis import strategies as st

from maculink.domain.deadlines import compute_deadline, compute_overdue_cutoff

ZONE = ZoneInfo("Europe/London")


def test_deadline_skips_weekend():
    friday = datetime(2027, 1, 8, 15, tzinfo=UTC)
    assert compute_deadline(friday, 1, ZONE) == friday + timedelta(days=3)


@given(st.integers(0, 365 * 24), st.sampled_from([0.5, 1, 7]))
def test_study_is_overdue_exactly_after_deadline(hour_count, working_days):
    waiting_since = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(hours=hour_count)
    deadline, second = compute_deadline(waiting_since, working_days, ZONE), timedelta(seconds=1)
    assert waiting_since < compute_overdue_cutoff(deadline + second, working_days, ZONE)
    assert waiting_since >= compute_overdue_cutoff(deadline - second, working_days, ZONE)
