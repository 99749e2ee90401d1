"""Tracks which studies a transfer has delivered instances of, until it is known to be complete.

A transfer is one association, one STOW-RS request or one retrieval. If it ends abnormally, its
studies may lack images, so none of their eyes may be cleared. Each transfer keeps a locked journal
file. If its process is killed or the database is unavailable, `recover_abandoned_transfers`
replays the journal.
"""

import fcntl
import logging
import os
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from maculink.db.engine import DatabaseUnavailableError
from maculink.domain.identity import InstanceHeader
from maculink.site import Site
from maculink.studies.transfers import (
    record_completed_transfer,
    record_interrupted_transfer,
    record_refused_instance,
)

log = logging.getLogger(__name__)

PAUSE_SECONDS = 60
"""An instance that follows a pause this long begins a new transfer on the same association."""
MAX_INTERRUPTED_STUDIES = 20
"""An interruption counts against this many most recent studies, not against a whole backlog."""
_MAX_REMEMBERED_COMPLETIONS = 1000
_JOURNAL_DIRECTORY = "transfers"


@dataclass(frozen=True)
class _Series:
    study_instance_uid: str
    series_instance_uid: str


@dataclass(frozen=True)
class _Refusal:
    header: InstanceHeader
    reason: str
    is_retrieved: bool


_JOURNAL_ENTRY: TypeAdapter[_Series | _Refusal] = TypeAdapter(_Series | _Refusal)

_completion_lock = threading.Lock()
_completed_start_times: dict[_Series, float] = {}
"""For recent series, when the latest transfer that completed them began (monotonic seconds)."""


class Transfer:
    """Not thread-safe: one thread adds to it, and it is closed after that thread has finished."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._reset()

    def _reset(self) -> None:
        self._arrival_times: dict[_Series, float] = {}
        """Of each series' latest instance, in ascending order."""
        self._start_time = self._last_arrival_time = 0.0
        self._unrecorded_refusals: list[_Refusal] = []
        self._has_lost_image = False
        self._journal: tuple[Path, int] | None = None

    @property
    def has_series(self) -> bool:
        return bool(self._arrival_times)

    def add_series(self, study_instance_uid: str, series_instance_uid: str) -> None:
        """Call before committing each instance. Raises OSError if the journal cannot be written."""
        if self._arrival_times and time.monotonic() - self._last_arrival_time > PAUSE_SECONDS:
            self.close(is_complete=True)
        series = _Series(study_instance_uid, series_instance_uid)
        if series != next(reversed(self._arrival_times), None):
            self._append_to_journal(series)
        self._start_time = self._start_time or time.monotonic()
        self._arrival_times.pop(series, None)
        self._arrival_times[series] = self._last_arrival_time = time.monotonic()

    def add_refusal(self, header: InstanceHeader, reason: str, is_retrieved: bool) -> None:
        """Count a refused or truncated instance against its study, now or after an outage."""
        refusal = _Refusal(header, reason, is_retrieved)
        try:
            _record_refusal(self._site, refusal)
        except DatabaseUnavailableError:
            self._unrecorded_refusals.append(refusal)
            with suppress(OSError):  # with a full disk too, only `close` can still record it
                self._append_to_journal(refusal)

    def mark_incomplete(self) -> None:
        """An image was lost whose study is unknown, so it counts against all of this transfer's."""
        self._has_lost_image = True

    def close(self, *, is_complete: bool) -> None:
        """Record the outcome. `is_complete` means that the sender ended the transfer normally."""
        is_complete = is_complete and not self._has_lost_image
        is_journal_needed = not is_complete or bool(self._unrecorded_refusals)
        try:
            for refusal in self._unrecorded_refusals:
                _record_refusal(self._site, refusal)
            if is_complete:
                self._record_completion()
            else:
                _record_interruption(self._site, self._list_unsuperseded_series())
            is_journal_needed = False
        except DatabaseUnavailableError as error:
            log.error("%s", error)
        finally:
            if self._journal:
                path, descriptor = self._journal
                if not is_journal_needed:
                    path.unlink(missing_ok=True)
                os.close(descriptor)
            self._reset()

    def _append_to_journal(self, entry: _Series | _Refusal) -> None:
        if self._journal is None:
            directory = self._site.data_directory.get_path(_JOURNAL_DIRECTORY)
            directory.mkdir(mode=0o700, exist_ok=True)
            path = directory / uuid.uuid4().hex
            self._journal = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(self._journal[1], fcntl.LOCK_EX)
        # The separator comes first, so that a torn entry cannot corrupt the next one.
        os.write(self._journal[1], b"\n" + _JOURNAL_ENTRY.dump_json(entry))
        os.fdatasync(self._journal[1])

    def _record_completion(self) -> None:
        series_uids_by_study: dict[str, list[str]] = {}
        with _completion_lock:
            for series in self._arrival_times:
                _completed_start_times.pop(series, None)
                _completed_start_times[series] = self._start_time
                series_uids = series_uids_by_study.setdefault(series.study_instance_uid, [])
                series_uids.append(series.series_instance_uid)
            while len(_completed_start_times) > _MAX_REMEMBERED_COMPLETIONS:
                del _completed_start_times[next(iter(_completed_start_times))]
        for study_instance_uid, series_uids in series_uids_by_study.items():
            record_completed_transfer(self._site, study_instance_uid, series_uids)

    def _list_unsuperseded_series(self) -> list[_Series]:
        """Leave out the studies that the sender resent before its lost connection was detected."""
        last_series = {series.study_instance_uid: series for series in self._arrival_times}
        return [
            series
            for series, arrival_time in self._arrival_times.items()
            if series is last_series[series.study_instance_uid]
            and _completed_start_times.get(series, 0) < arrival_time
        ]


def recover_abandoned_transfers(site: Site) -> None:
    """Record every journal that no process has locked as an interrupted transfer, and delete it.

    Raises DatabaseUnavailableError or OSError, and then keeps the journal.
    """
    for path in site.data_directory.get_path(_JOURNAL_DIRECTORY).glob("*"):
        with suppress(FileNotFoundError, BlockingIOError), path.open("r+b") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lines = journal.read().splitlines()
            # An empty journal is about to be locked by its writer. An unlinked one was recorded.
            if not (lines and path.exists()):
                continue
            all_series = []
            for entry in filter(None, map(_parse_entry, lines)):
                if isinstance(entry, _Refusal):
                    _record_refusal(site, entry)
                else:
                    all_series.append(entry)
            _record_interruption(site, all_series)
            path.unlink()


def _parse_entry(line: bytes) -> _Series | _Refusal | None:
    try:
        return _JOURNAL_ENTRY.validate_json(line)
    except ValidationError:  # a blank line, or a write that a crash or a full disk cut off
        return None


def _record_refusal(site: Site, refusal: _Refusal) -> None:
    record_refused_instance(site, refusal.header, refusal.reason, retrieved=refusal.is_retrieved)


def _record_interruption(site: Site, all_series: list[_Series]) -> None:
    """Record the last series of each of the most recent studies. `all_series` is oldest first."""
    last_series_uids: dict[str, str] = {}
    for series in reversed(all_series):
        if len(last_series_uids) < MAX_INTERRUPTED_STUDIES:
            last_series_uids.setdefault(series.study_instance_uid, series.series_instance_uid)
    for study_instance_uid, series_instance_uid in last_series_uids.items():
        record_interrupted_transfer(site, study_instance_uid, series_instance_uid)
