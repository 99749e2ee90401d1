"""Finding an archive's eye studies by C-FIND, including where it truncates its results."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

from pydicom import Dataset
from pynetdicom.association import Association

from maculink.network.associations import PeerError, RemoteEntity, get_response_status
from maculink.network.service_classes import STUDY_ROOT_FIND
from maculink.network.status import DimseStatus, format_status

EYE_MODALITIES = ("OPT", "OP", "OCT")

_PENDING_STATUSES = (DimseStatus.PENDING, DimseStatus.PENDING_WITH_WARNING)
_REJECTED_QUERY_STATUSES = (
    DimseStatus.SOP_CLASS_UNSUPPORTED,
    DimseStatus.NOT_AUTHORIZED,
    DimseStatus.DATASET_MISMATCH,
)
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class FindResult:
    matches: list[Dataset]
    status: int

    @property
    def is_truncated(self) -> bool:
        """Archives report a result limit with a cancel, a warning or any failure status."""
        return self.status != DimseStatus.SUCCESS


@dataclass(frozen=True)
class ArchivedStudy:
    """A study-level match. Queries request no patient attribute."""

    date: str
    time: str
    uid: str
    series_count: int | None = None
    instance_count: int | None = None


@dataclass(frozen=True)
class Period:
    """An inclusive range of days, or a half-open range of seconds within one day."""

    first_day: date
    last_day: date
    start_second: int = 0
    end_second: int = _SECONDS_PER_DAY

    def to_matching_keys(self) -> dict[str, str]:
        time_range = ""
        if (self.start_second, self.end_second) != (0, _SECONDS_PER_DAY):
            start, end = _format_time(self.start_second), _format_time(self.end_second - 1)
            time_range = f"{start}-{end}.999999"
        date_range = f"{self.first_day:%Y%m%d}-{self.last_day:%Y%m%d}"
        return {"StudyDate": date_range, "StudyTime": time_range}

    def split_in_half(self) -> list[Period]:
        """Return the later half, then the earlier; nothing for a period of one second."""
        if self.first_day < self.last_day:
            middle_day = self.first_day + (self.last_day - self.first_day) // 2
            return [
                Period(middle_day + timedelta(days=1), self.last_day),
                Period(self.first_day, middle_day),
            ]
        if self.end_second - self.start_second == 1:
            return []
        middle_second = (self.start_second + self.end_second) // 2
        ranges = ((middle_second, self.end_second), (self.start_second, middle_second))
        return [Period(self.first_day, self.last_day, *seconds) for seconds in ranges]


def build_identifier(level: str, **keys: object) -> Dataset:
    """Build a query/retrieve identifier. `keys` are DICOM keywords; "" makes a return key."""
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    for keyword, value in keys.items():
        setattr(identifier, keyword, value)
    return identifier


def send_find(association: Association, remote: RemoteEntity, identifier: Dataset) -> FindResult:
    """Run one C-FIND. Raises PeerError if the archive rejects it or does not respond."""
    matches, status = [], 0
    for response, match in association.send_c_find(identifier, STUDY_ROOT_FIND):
        status = get_response_status(response, remote)
        if status in _PENDING_STATUSES and match is not None:
            matches.append(match)
    if status in _REJECTED_QUERY_STATUSES:
        raise PeerError(f"{remote} refused a C-FIND with {format_status(status)}.")
    return FindResult(matches, status)


def get_count(match: Dataset, keyword: str) -> int | None:
    """Return a "Number of ... Related ..." value, or None: these keys are optional."""
    try:
        return int(match[keyword].value) or None
    except KeyError, TypeError, ValueError:
        return None


def parse_archived_study(match: Dataset) -> ArchivedStudy:
    return ArchivedStudy(
        str(match.get("StudyDate") or ""),
        str(match.get("StudyTime") or ""),
        str(match.get("StudyInstanceUID") or ""),
        get_count(match, "NumberOfStudyRelatedSeries"),
        get_count(match, "NumberOfStudyRelatedInstances"),
    )


def iter_months(first_day: date, last_day: date) -> Iterator[Period]:
    """Yield the part of each calendar month that lies in the range, newest first."""
    while last_day >= first_day:
        month_start = max(first_day, last_day.replace(day=1))
        yield Period(month_start, last_day)
        last_day = month_start - timedelta(days=1)


@dataclass(frozen=True)
class _StudyListing:
    period: Period
    studies: dict[str, ArchivedStudy]
    status: int


class StudySearch:
    """Lists every study of a period by bisection.

    Many archives truncate a result with a success status, and its length does not reveal that:
    Orthanc counts series against its limit on studies. So each result is verified by querying
    both halves of its period. It is complete if both are shorter and add no study.
    """

    def __init__(self) -> None:
        self._min_truncated_length = math.inf
        self.truncated_days: set[date] = set()
        """Days whose results may still be truncated at the narrowest query."""

    def list_studies(
        self, run_query: Callable[[Dataset], FindResult], period: Period
    ) -> list[ArchivedStudy]:
        """Return the eye studies of `period`, newest first. Raises PeerError."""
        studies: dict[str, ArchivedStudy] = {}
        for modality in EYE_MODALITIES:  # not every archive matches a list of modalities
            query_period = partial(_query_studies, run_query, modality)
            studies |= self._complete_listing(query_period, query_period(period))
        return sorted(
            studies.values(), key=lambda study: (study.date, study.time, study.uid), reverse=True
        )

    def _complete_listing(
        self, query_period: Callable[[Period], _StudyListing], listing: _StudyListing
    ) -> dict[str, ArchivedStudy]:
        uids = listing.studies.keys()
        if not (uids or listing.status):
            return {}
        halves = [query_period(half) for half in listing.period.split_in_half()]
        if not (uids or halves):
            raise PeerError(
                f"The archive fails every C-FIND, with {format_status(listing.status)}."
            )
        if uids and all(half.studies.keys() == uids for half in halves):
            # The period is one second long, or the archive ignores the narrower key.
            if listing.status or len(uids) >= max(2, self._min_truncated_length):
                self.truncated_days.add(listing.period.last_day)
            return listing.studies
        is_truncated = listing.status or any(half.studies.keys() - uids for half in halves)
        if is_truncated and uids:
            self._min_truncated_length = min(self._min_truncated_length, len(uids))
            is_single_day = listing.period.first_day == listing.period.last_day
            if is_single_day and not all(study.time for study in listing.studies.values()):
                # A narrower query cannot reach the day's other studies without a Study Time.
                self.truncated_days.add(listing.period.last_day)
        studies = dict(listing.studies)
        for half in halves:
            if is_truncated or half.status or half.studies.keys() == uids:
                studies |= self._complete_listing(query_period, half)
        return studies


def _query_studies(
    run_query: Callable[[Dataset], FindResult], modality: str, period: Period
) -> _StudyListing:
    identifier = build_identifier(
        "STUDY",
        ModalitiesInStudy=modality,
        StudyInstanceUID="",
        NumberOfStudyRelatedSeries="",
        NumberOfStudyRelatedInstances="",
        **period.to_matching_keys(),
    )
    result = run_query(identifier)
    studies = {study.uid: study for study in map(parse_archived_study, result.matches) if study.uid}
    return _StudyListing(period, studies, result.status)


def _format_time(seconds: int) -> str:
    return f"{seconds // 3600:02}{seconds // 60 % 60:02}{seconds % 60:02}"
