"""Pages of the worklist.

Pagination is by keyset, not by offset: the last page costs the same as the first, and closing a
study between two requests does not cause another to be skipped.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import chain, islice
from typing import Any, NamedTuple, Self

from sqlalchemy import ColumnElement, Row, and_, case, exists, false, select, true, tuple_
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.studies import Delivery, DeliveryState, Study, StudyState
from maculink.domain.worklist import WorklistRank
from maculink.worklist import search
from maculink.worklist.counts import build_overdue_condition
from maculink.worklist.filters import Show, StudyGroup, WorklistFilter, build_visit_date_conditions

_CURSOR_EPOCH = datetime(1900, 1, 1, tzinfo=UTC)

type Visit = Sequence[Study]
"""One patient's listed studies of one day. The first determines the position of all."""


class KeysetPosition(NamedTuple):
    """A study's position in the list. `worklist_rank` is 0 where the order does not use it."""

    partition_index: int
    worklist_rank: int
    timestamp: datetime
    study_id: int

    @classmethod
    def from_cursor(cls, cursor: str) -> Self:
        partition_index, rank, microseconds, study_id = map(int, cursor.split("."))
        timestamp = _CURSOR_EPOCH + timedelta(microseconds=microseconds)
        return cls(partition_index, rank, timestamp, study_id)

    @property
    def cursor(self) -> str:
        microseconds = (self.timestamp - _CURSOR_EPOCH) // timedelta.resolution
        return f"{self.partition_index}.{self.worklist_rank}.{microseconds}.{self.study_id}"


@dataclass(frozen=True)
class WorklistPage:
    visits: Sequence[Visit]
    previous: str | None
    """The cursor to pass as `before`; None on the first page."""
    next: str | None
    """The cursor to pass as `after`; None on the last page."""


def get_worklist_page(
    session: Session, config: Config, worklist_filter: WorklistFilter, *, conceal: bool = False
) -> WorklistPage:
    """Return at most `worklist_filter.limit` visits, in worklist order.

    With `conceal`, open studies that await a blind read come first, by waiting time alone, and no
    filter on the result matches them.
    """
    limit, is_reversed = worklist_filter.limit, worklist_filter.before is not None
    cursor = worklist_filter.before or worklist_filter.after
    start = KeysetPosition.from_cursor(cursor) if cursor else None
    query = _WorklistQuery(session, config, worklist_filter, conceal)
    visits = list(islice(query.iter_visits(start, is_reversed), limit + 1))
    has_more, visits = len(visits) > limit, visits[:limit]
    if is_reversed and not has_more:
        first_page = worklist_filter.model_copy(update={"before": None, "after": None})
        return get_worklist_page(session, config, first_page, conceal=conceal)
    if not visits:
        return WorklistPage([], cursor, None)
    if is_reversed:
        visits.reverse()
    study_ids = [position.study_id for visit in visits for position in visit]
    studies = {row.id: row for row in session.scalars(select(Study).where(Study.id.in_(study_ids)))}
    return WorklistPage(
        [[studies[position.study_id] for position in visit] for visit in visits],
        visits[0][0].cursor if start else None,
        visits[-1][0].cursor if has_more or is_reversed else None,
    )


def list_following_study_ids(
    session: Session,
    config: Config,
    worklist_filter: WorklistFilter,
    study_id: int,
    *,
    conceal: bool = False,
) -> list[int]:
    """Return the rest of the study's visit, then one page of the studies listed after it.

    If the list does not hold that visit, the page starts at the top.
    """
    query = _WorklistQuery(session, config, worklist_filter, conceal)
    visit = query.find_visit(study_id)
    following = islice(query.iter_visits(visit[0] if visit else None, False), worklist_filter.limit)
    positions = chain(visit, *following)
    return [position.study_id for position in positions if position.study_id != study_id]


def find_first_open_study_id(session: Session, study_ids: Sequence[int]) -> int | None:
    query = select(Study.id, Study.is_open).where(Study.id.in_(study_ids))
    open_ids = {study_id for study_id, is_open in session.execute(query) if is_open}
    return next((study_id for study_id in study_ids if study_id in open_ids), None)


class _Partition(NamedTuple):
    """A contiguous part of the list, which one index returns in order.

    A study that matches several partitions is listed in the first.
    """

    condition: ColumnElement[bool]
    is_ranked: bool = True


class _WorklistQuery:
    def __init__(
        self, session: Session, config: Config, worklist_filter: WorklistFilter, conceal: bool
    ) -> None:
        self._session, self._zone = session, config.zone
        self._batch_size = worklist_filter.limit + 1
        self._is_newest_first = worklist_filter.show is Show.ALL
        self._timestamp = Study.visited_at if self._is_newest_first else Study.waiting_since
        self._partitions = _build_partitions(config, worklist_filter, conceal)

    def iter_visits(
        self, start: KeysetPosition | None, is_reversed: bool
    ) -> Iterator[Sequence[KeysetPosition]]:
        """Yield the positions of each visit's studies, from the visit after `start`."""
        for batch in filter(None, self._iter_batches(start, is_reversed)):
            visits = self._group_by_visit({position.study_id for position in batch})
            yield from (visits[position] for position in batch if position in visits)

    def find_visit(self, study_id: int) -> Sequence[KeysetPosition]:
        """Return the positions of the listed studies in the same visit as `study_id`."""
        return next(iter(self._group_by_visit({study_id}).values()), [])

    def _select_columns(self) -> tuple[Any, ...]:
        """Only columns that the worklist's indexes cover."""
        return Study.id, Study.worklist_rank, self._timestamp

    def _get_position(self, partition_index: int, row: Row[*tuple[Any, ...]]) -> KeysetPosition:
        study_id, rank, timestamp = row[:3]
        is_ranked = self._partitions[partition_index].is_ranked
        return KeysetPosition(partition_index, rank if is_ranked else 0, timestamp, study_id)

    def _iter_batches(
        self, start: KeysetPosition | None, is_reversed: bool
    ) -> Iterator[Sequence[KeysetPosition]]:
        is_descending = self._is_newest_first != is_reversed
        indices = range(len(self._partitions))
        if start:
            first = start.partition_index
            indices = indices[: first + 1][::-1] if is_reversed else indices[first:]
        for index in indices:
            condition, is_ranked = self._partitions[index]
            key = (Study.worklist_rank, self._timestamp, Study.id)[0 if is_ranked else 1 :]
            query = select(*self._select_columns()).where(condition).limit(self._batch_size)
            query = query.order_by(*(column.desc() if is_descending else column for column in key))
            last = start if start and start.partition_index == index else None
            while True:
                batch_query = query
                if last:
                    columns, bound = tuple_(*key), last[-len(key) :]
                    batch_query = query.where(columns < bound if is_descending else columns > bound)
                batch = [
                    self._get_position(index, row) for row in self._session.execute(batch_query)
                ]
                yield batch
                if len(batch) < self._batch_size:
                    break
                last = batch[-1]

    def _group_by_visit(self, study_ids: set[int]) -> dict[KeysetPosition, list[KeysetPosition]]:
        """Return the visits that `study_ids` belong to, each keyed by its first position."""
        # The filter is a result column, so that the planner always uses the index on patient_id.
        partition_index = case(
            *((partition.condition, index) for index, partition in enumerate(self._partitions))
        )
        query = select(*self._select_columns(), partition_index.label("partition_index"))
        query = query.add_columns(Study.patient_id, Study.visited_at.label("visit_time"))
        patient_ids = select(Study.patient_id).where(Study.id.in_(study_ids))
        rows = self._session.execute(query.where(Study.patient_id.in_(patient_ids))).all()
        visit_keys = {self._get_visit_key(row) for row in rows if row.id in study_ids}
        visits: dict[tuple[int, date], list[KeysetPosition]] = defaultdict(list)
        for row in rows:
            if row.partition_index is not None and (key := self._get_visit_key(row)) in visit_keys:
                visits[key].append(self._get_position(row.partition_index, row))
        for positions in visits.values():
            positions.sort(reverse=self._is_newest_first)
            positions.sort(key=lambda position: position.partition_index)
        return {positions[0]: positions for positions in visits.values()}

    def _get_visit_key(self, row: Row[*tuple[Any, ...]]) -> tuple[int, date]:
        return row.patient_id, row.visit_time.astimezone(self._zone).date()


def _build_partitions(
    config: Config, worklist_filter: WorklistFilter, conceal: bool
) -> list[_Partition]:
    """Return the parts of the list, in display order. An exact ID comes first."""
    partitions = _build_state_partitions(config, worklist_filter.show)
    result_conditions = _build_result_conditions(worklist_filter)
    is_concealed, is_visible = Study.is_awaiting_read == true(), Study.is_awaiting_read == false()
    if conceal and result_conditions:
        result_conditions.append(is_visible)
    elif conceal and worklist_filter.show is not Show.ALL:
        partitions = [
            _Partition(partitions[0].condition & is_concealed, is_ranked=False),
            _Partition(partitions[0].condition & is_visible),
            *(_Partition(condition, is_ranked=False) for condition, _ in partitions[1:]),
        ]
    conditions = [
        *build_visit_date_conditions(worklist_filter.since, worklist_filter.until, config.zone),
        *result_conditions,
    ]
    match_classes: list[ColumnElement[bool]] = [true()]
    if text := worklist_filter.q.strip():
        match_classes = [search.build_exact_condition(text), search.build_words_condition(text)]
    return [
        _Partition(and_(match_class, condition, *conditions), is_ranked)
        for match_class in match_classes
        for condition, is_ranked in partitions
    ]


def _build_state_partitions(config: Config, show: Show) -> list[_Partition]:
    is_open, is_closed = Study.is_open == true(), Study.is_open == false()
    has_failed = Study.state == StudyState.FAILED
    match show:
        case Show.OPEN:
            is_undelivered = exists().where(
                Delivery.study_id == Study.id, Delivery.state == DeliveryState.FAILED
            )
            is_unreported = has_failed & (Study.failure.is_not(None) | is_undelivered)
            return [_Partition(is_open), _Partition(is_closed & is_unreported)]
        case Show.OVERDUE:
            return [_Partition(is_open & build_overdue_condition(config))]
        case Show.FAILED:
            return [_Partition(is_open & has_failed), _Partition(is_closed & has_failed)]
        case Show.ALL:
            return [_Partition(true(), is_ranked=False)]


def _build_result_conditions(worklist_filter: WorklistFilter) -> list[ColumnElement[bool]]:
    """Return the conditions that depend on a study's result."""
    conditions: list[ColumnElement[bool]] = []
    urgency, review_kind = worklist_filter.urgency, worklist_filter.review_kind
    if urgency or review_kind:
        ranks = [
            rank.value
            for rank in WorklistRank
            if urgency in (None, rank.urgency) and review_kind in (None, rank.review_kind)
        ]
        conditions.append(Study.worklist_rank.in_(ranks))
    if group := worklist_filter.group:
        conditions.append(Study.is_treated == (true() if group is StudyGroup.TREATED else false()))
    return conditions
