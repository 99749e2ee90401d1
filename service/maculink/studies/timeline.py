"""One patient's studies, grouped into visits. A visit is all studies of one local day."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date, datetime, timedelta
from functools import cached_property
from itertools import chain
from zoneinfo import ZoneInfo

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.care import TreatmentMark
from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.domain.history import CURRENT_VISIT_MAX_AGE, build_earlier_scan, select_visit_scan
from maculink.domain.results import Eye
from maculink.domain.review import get_latest_eye_decisions
from maculink.domain.trend import MAX_BASELINE_AGE_DAYS, EarlierScan
from maculink.studies.review import load_decisions

MAX_VISIT_STUDIES = 16
"""Only this many studies of one day are triaged together, which bounds the cost of an arrival."""


class PatientTimeline:
    """The studies that belong to the patient of `study`.

    Scans and treatment marks are loaded once, so use an instance within one transaction.
    """

    def __init__(self, session: Session, study: Study, zone: ZoneInfo) -> None:
        self._session, self._zone = session, zone
        self._scans: dict[date, dict[Eye, EarlierScan | None]] = {}
        self._conflict_ids: set[int] = set()
        self.study_ids: dict[date, list[int]] = defaultdict(list)
        """The ids of each visit's studies that are not withdrawn, in order of arrival."""
        self.withdrawn_study_ids: list[int] = []
        columns = Study.visited_at, Study.identity, Study.matched_patient_id, Study.conflict
        rows = select(Study.id, Study.withdrawn_at, *columns).filter_by(patient_id=study.patient_id)
        for row in session.execute(rows.order_by(Study.id)):
            # Release 0.1 linked studies whose identities contradict each other. A merge overrules.
            is_merged = row.matched_patient_id != study.matched_patient_id
            if not is_merged and row.identity.patient.contradicts(study.identity.patient):
                continue
            if row.withdrawn_at:
                self.withdrawn_study_ids.append(row.id)
            else:
                self.study_ids[self.get_visit_date(row.visited_at)].append(row.id)
            if row.conflict:
                self._conflict_ids.add(row.id)

    @property
    def all_study_ids(self) -> list[int]:
        """Including withdrawn studies, on which treatment may have been recorded."""
        return list(chain(self.withdrawn_study_ids, *self.study_ids.values()))

    def get_visit_date(self, visited_at: datetime) -> date:
        """Return the local date of `visited_at`."""
        return visited_at.astimezone(self._zone).date()

    def is_current_visit(self, study: Study) -> bool:
        """Return whether `study` is of the patient's latest visit, and recent enough to act on."""
        visit_date = self.get_visit_date(study.visited_at)
        is_recent = study.visited_at >= get_utc_now() - CURRENT_VISIT_MAX_AGE
        return is_recent and all(other_date <= visit_date for other_date in self.study_ids)

    def load_studies(self, visit_dates: Iterable[date]) -> Sequence[Study]:
        """Return the studies of these visits, newest first."""
        ids = [i for day in visit_dates for i in self.study_ids.get(day, [])[-MAX_VISIT_STUDIES:]]
        if len(ids) < 2:
            return [self._session.get_one(Study, study_id) for study_id in ids]
        studies = select(Study).where(Study.id.in_(ids))
        return self._session.scalars(studies.order_by(Study.visited_at.desc(), Study.id)).all()

    def list_scans(self, eye: Eye, before: date) -> list[EarlierScan]:
        """Return the eye's primary scan at every visit before the date `before`, newest first."""
        return self._list_scans(eye, [day for day in self.study_ids if day < before])

    def list_baseline_scans(self, eye: Eye, before: date) -> list[EarlierScan]:
        """Return as much of `list_scans` as the trend can depend on."""
        oldest = before - timedelta(days=MAX_BASELINE_AGE_DAYS)
        recent = self._list_scans(eye, [day for day in self.study_ids if oldest <= day < before])
        return recent or self.list_scans(eye, before)

    def get_treated_eyes(self, visit_date: date) -> frozenset[Eye]:
        """Return the eyes that are under treatment on `visit_date`."""
        status = {m.eye: m.is_under_treatment for m in self._marks if m.effective_on <= visit_date}
        return frozenset(eye for eye, is_under_treatment in status.items() if is_under_treatment)

    @cached_property
    def _marks(self) -> Sequence[TreatmentMark]:
        marks = select(TreatmentMark).where(TreatmentMark.study_id.in_(self.all_study_ids))
        # A withdrawn study's images may have been the reason for a start, so only an end remains.
        return [
            mark
            for mark in self._session.scalars(marks.order_by(TreatmentMark.id))
            if not (mark.is_under_treatment and mark.study_id in self.withdrawn_study_ids)
        ]

    def _list_scans(self, eye: Eye, visit_dates: Collection[date]) -> list[EarlierScan]:
        if missing_dates := [day for day in visit_dates if day not in self._scans]:
            self._load_scans(missing_dates)
        scans = (self._scans[day][eye] for day in sorted(visit_dates, reverse=True))
        return [scan for scan in scans if scan]

    def _load_scans(self, visit_dates: Collection[date]) -> None:
        # A study with a UID conflict may hold another patient's images, so it is no baseline.
        dates = {
            study_id: day
            for day in visit_dates
            for study_id in self.study_ids[day]
            if study_id not in self._conflict_ids
        }
        decisions = load_decisions(self._session, dates)
        scans: dict[tuple[date, Eye | None], list[EarlierScan]] = defaultdict(list)
        rows = select(Study.id, Study.summary).where(Study.id.in_(dates)).order_by(Study.id)
        for study_id, summary in self._session.execute(rows):
            by_eye = get_latest_eye_decisions(decisions[study_id])
            for eye in summary.eyes if summary else ():
                if scan := build_earlier_scan(study_id, dates[study_id], eye, by_eye.get(eye.eye)):
                    scans[dates[study_id], eye.eye].append(scan)
        for day in visit_dates:
            self._scans[day] = {eye: select_visit_scan(scans[day, eye]) for eye in Eye}
