"""The times at which `regrade.cron` fires."""

from datetime import UTC, datetime, timedelta

from apscheduler.triggers.cron import CronTrigger

from maculink.config.settings import Config


def compute_next_run_time(config: Config, after: datetime) -> datetime | None:
    """Return, in UTC, the first time later than `after` that matches `regrade.cron`, if any.

    A local time that occurs twice when daylight saving time ends fires only the first time. One
    that is skipped when it starts fires as if the UTC offset had not changed yet.
    """
    # The trigger runs on local wall-clock times labelled as UTC, where no hour repeats.
    trigger = CronTrigger.from_crontab(config.regrade.cron, timezone=UTC)
    wall_time = after.astimezone(config.zone).replace(tzinfo=UTC)
    while wall_time := trigger.get_next_fire_time(None, wall_time + timedelta(microseconds=1)):
        run_time: datetime = wall_time.replace(tzinfo=config.zone, fold=0).astimezone(UTC)
        if run_time > after:
            return run_time
    return None
