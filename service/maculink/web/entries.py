"""Building worklist entries from study rows."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm import Session

from maculink import audit
from maculink.config.settings import Config
from maculink.db.models.studies import Decision, Study
from maculink.db.types import get_utc_now
from maculink.domain.review import apply_decisions
from maculink.domain.worklist import WorklistRank
from maculink.site import Site
from maculink.studies.decisions import compute_findings_token
from maculink.studies.overdue import compute_deadline
from maculink.studies.review import review_summary
from maculink.web.schemas import ConcealedEntry, DecisionMade, Entry, EyeSummarySchema
from maculink.worklist import queries, study_details
from maculink.worklist.filters import WorklistFilter


def is_concealment_active(config: Config) -> bool:
    """Return whether pages hide the result of each study that awaits a blind read.

    Once the site is live, nothing is hidden: an unread study may be urgent.
    """
    return config.mode == "silent"


def is_concealed(config: Config, study: Study) -> bool:
    return is_concealment_active(config) and study.is_awaiting_read


def build_entries(
    session: Session, config: Config, studies: Sequence[Study], *, conceal: bool = False
) -> list[Entry]:
    """Return an entry for each study; with `conceal`, a `ConcealedEntry` if it awaits a read."""
    now = get_utc_now()
    undelivered_ids = study_details.find_undelivered_study_ids(session, studies)
    decisions = study_details.list_decisions(session, studies)
    entries: list[Entry] = []
    for study in studies:
        deadline = compute_deadline(config, study.waiting_since) if study.is_open else None
        fields: dict[str, Any] = {
            "id": study.id,
            "study_instance_uid": study.study_instance_uid,
            "accession_number": study.identity.accession_number,
            "description": study.identity.description,
            "patient": study.identity.patient,
            "visited_at": study.visited_at,
            "state": study.state,
            "delivery_failed": study.id in undelivered_ids,
            "open": study.is_open,
            "waiting_since": study.waiting_since if study.is_open else None,
            "deadline": deadline,
            "overdue": deadline is not None and deadline < now,
            "withdrawn": study.withdrawn_at is not None,
            "silent": study.is_silent and study.released_at is None,
            "awaiting_read": study.is_awaiting_read,
            "findings_token": compute_findings_token(study),
        }
        if conceal and study.is_awaiting_read:
            entries.append(ConcealedEntry(**fields))
        else:
            result_fields = _build_result_fields(session, study, decisions[study.id])
            entries.append(Entry(**fields, **result_fields))
    return entries


def load_worklist_entries(
    site: Site, reader: str, worklist_filter: WorklistFilter, *, conceal: bool = False
) -> tuple[list[list[Entry]], queries.WorklistPage]:
    """Audit the view, and return one page with its entries grouped by visit."""
    audit.record_view(site, reader, "view worklist", detail=worklist_filter.format_parameters())
    with site.read() as session:
        page = queries.get_worklist_page(session, site.config, worklist_filter, conceal=conceal)
        studies = [study for visit in page.visits for study in visit]
        entries = iter(build_entries(session, site.config, studies, conceal=conceal))
    return [[next(entries) for _ in visit] for visit in page.visits], page


def _build_result_fields(
    session: Session, study: Study, decisions: Sequence[Decision]
) -> dict[str, Any]:
    rank = WorklistRank(study.worklist_rank)
    fields: dict[str, Any] = {
        "urgency": study.urgency,
        "reason": study.reason,
        "review_kind": rank.review_kind,
        "new_fluid": study.new_fluid,
        "known_fluid": rank is WorklistRank.KNOWN_FLUID,
        "treated": study.is_treated,
        "decision": DecisionMade.model_validate(decisions[-1]) if decisions else None,
    }
    if (summary := study.summary) is None:
        return fields
    effective = summary
    if decisions:
        effective = apply_decisions(summary, [decision.details for decision in decisions]).effective
    # The urgencies differ if a decision on another study of the visit applies, which takes queries.
    if effective.urgency is not study.urgency:
        effective = review_summary(session, study, summary).effective
    return fields | {
        "machine_urgency": summary.urgency,
        "eyes": tuple(
            map(EyeSummarySchema.from_summaries, summary.eyes, effective.eyes, strict=True)
        ),
        "concerns": summary.concerns,
    }
