"""Queries of what re-grade runs did, for the worklist and the command."""

from collections import Counter

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from maculink.db.models.operations import RegradeCounts, RegradeItem, RegradeRun
from maculink.db.models.studies import Study
from maculink.regrade.outcomes import RegradeOutcome

_HAS_ITEMS = exists().where(RegradeItem.run_id == RegradeRun.id)


def get_run(session: Session, run_id: int) -> RegradeRun | None:
    """Return the run with this id, or None."""
    return session.get(RegradeRun, run_id)


def get_latest_run(session: Session) -> RegradeRun | None:
    """Return the latest run that took any study, or the latest run if none did."""
    runs = select(RegradeRun).order_by(RegradeRun.id.desc()).limit(1)
    return session.scalar(runs.where(_HAS_ITEMS)) or session.scalar(runs)


def list_adjacent_runs(session: Session, run: RegradeRun, count_per_side: int) -> list[RegradeRun]:
    """Return `run` among the nearest runs that took any study, newest first."""
    runs = select(RegradeRun).where(_HAS_ITEMS).limit(count_per_side)
    later = session.scalars(runs.where(RegradeRun.id > run.id).order_by(RegradeRun.id)).all()
    earlier = session.scalars(runs.where(RegradeRun.id < run.id).order_by(RegradeRun.id.desc()))
    return [*reversed(later), run, *earlier]


def get_run_counts(session: Session, run: RegradeRun) -> RegradeCounts:
    """Return the counts of the finished studies of `run`. A finished run has them stored."""
    if run.counts is not None:
        return run.counts
    columns = RegradeItem.outcome, RegradeItem.is_alerted
    query = select(*columns, func.count()).where(RegradeItem.run_id == run.id).group_by(*columns)
    outcomes: Counter[str] = Counter()
    alerted_count = 0
    for outcome, is_alerted, count in session.execute(query):
        if outcome:
            outcomes[outcome] += count
            alerted_count += count if is_alerted else 0
    return RegradeCounts(dict(outcomes), alerted_count)


def count_outcomes(session: Session, run: RegradeRun) -> dict[str, int]:
    """Return the number of finished studies by `RegradeOutcome` value, without zeros."""
    return get_run_counts(session, run).outcomes


def list_flagged_items(
    session: Session, run: RegradeRun, count: int, after: int = 0
) -> list[tuple[RegradeItem, Study]]:
    """Return up to `count` changed or failed studies of `run`, from the item id `after` on."""
    outcomes = [item.value for item in RegradeOutcome if item is not RegradeOutcome.UNCHANGED]
    query = (
        select(RegradeItem, Study)
        .join(Study, Study.id == RegradeItem.study_id)
        .where(RegradeItem.run_id == run.id, RegradeItem.outcome.in_(outcomes))
        .where(RegradeItem.id > after)
    )
    rows = session.execute(query.order_by(RegradeItem.id).limit(count))
    return [(item, study) for item, study in rows]
