"""A conservative current time, for decisions that delete data.

Each call compares the system clock with the kernel's uptime, which no one can set. A difference
since the previous call is a clock jump, and does not count towards the age of stored data.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import accumulate
from pathlib import Path

from sqlalchemy import select

from maculink.db.engine import Database, acquire_advisory_locks
from maculink.db.models.operations import ClockJump, ClockReading
from maculink.db.types import get_utc_now

MAX_TRUSTED_DOWNTIME = timedelta(days=4)
"""Across a reboot, downtime and a clock jump look alike. A longer gap counts as a jump."""
_MIN_JUMP_SECONDS = 60


def get_trusted_time(database: Database, horizon: timedelta) -> datetime:
    """Return the current time minus any net forward jump of the clock within `horizon`.

    A timestamp that lies more than `horizon` before the result is really that old, even if the
    clock was wrong when it was written or is wrong now.
    """
    with database.write() as session:
        acquire_advisory_locks(session, "clock")
        boot_id, uptime_seconds = read_uptime()
        current_time = get_utc_now()
        reading = session.scalar(select(ClockReading).where(ClockReading.boot_id == boot_id))
        if reading is None:
            latest = session.scalar(select(ClockReading).order_by(ClockReading.read_at.desc()))
            reading = ClockReading(boot_id=boot_id, jumps=())
            if latest:
                gap = current_time - latest.read_at
                downtime = gap if timedelta() <= gap <= MAX_TRUSTED_DOWNTIME else timedelta()
                reading.jumps = _update_jumps(latest.jumps, gap, downtime, horizon)
        else:
            elapsed = timedelta(seconds=uptime_seconds - reading.uptime_seconds)
            gap = current_time - reading.read_at
            reading.jumps = _update_jumps(reading.jumps, gap, elapsed, horizon)
        reading.read_at, reading.uptime_seconds = current_time, uptime_seconds
        session.add(reading)
    # A timestamp is in error by the sum of the jumps that followed it.
    errors = accumulate((jump.seconds for jump in reversed(reading.jumps)), initial=0.0)
    return current_time - timedelta(seconds=max(errors))


def read_uptime() -> tuple[str, float]:
    """Return the kernel's boot id and the seconds since that boot, including suspension."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return boot_id, float(Path("/proc/uptime").read_text().split()[0])


def _update_jumps(
    jumps: Sequence[ClockJump], clock_gap: timedelta, elapsed: timedelta, horizon: timedelta
) -> tuple[ClockJump, ...]:
    """Age `jumps` by `elapsed`, drop those past `horizon`, and append a new one if there is one."""
    aged = [ClockJump(jump.seconds, jump.age_seconds + elapsed.total_seconds()) for jump in jumps]
    if abs(jump_seconds := (clock_gap - elapsed).total_seconds()) >= _MIN_JUMP_SECONDS:
        aged.append(ClockJump(jump_seconds, 0))
    return tuple(jump for jump in aged if jump.age_seconds <= horizon.total_seconds())
