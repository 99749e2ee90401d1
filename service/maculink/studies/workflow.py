"""Keeping each study's stored result, worklist entry and alerts up to date.

A change to one study reaches the other studies of its visit, and the patient's later visits.
Callers hold the lock from `lock_study`, which covers all of them.
"""

from dataclasses import dataclass
from datetime import date
from enum import Enum, auto

from sqlalchemy.orm import Session

from maculink.db.models.studies import AlertCause, Study, StudyState
from maculink.db.types import get_utc_now
from maculink.domain.alert_rules import build_raised_alert
from maculink.domain.history import is_follow_up_outdated
from maculink.domain.results import Eye, Urgency
from maculink.domain.review import (
    RETAINED_URGENT_CODE,
    WAITING_REASON,
    Review,
    build_retained_reason,
    compute_retained_reason,
    is_review_raised,
)
from maculink.domain.worklist import (
    WorklistRank,
    compute_worklist_rank,
    has_new_fluid,
    is_treatment_follow_up,
)
from maculink.outbox.enqueue import enqueue_alert
from maculink.site import Site
from maculink.studies.alerts import send_urgent_alert
from maculink.studies.review import review_summary
from maculink.studies.scheduling import schedule_report
from maculink.studies.timeline import PatientTimeline
from maculink.studies.visit import load_visit_images, store_result, triage_within_visit


class TriageTrigger(Enum):
    """Why a study is triaged again, which decides whether a closed study reopens."""

    ARRIVAL = auto()
    """New images. Anything unreviewed opens the study."""
    REGRADE = auto()
    """New grades or new triage code. A raise reopens only a current visit."""
    CONTEXT = auto()
    """The patient's other studies or treatment changed. A raise reopens only a current visit."""


@dataclass(frozen=True)
class TriageOutcome:
    is_raised: bool = False
    is_reopened: bool = False
    is_alerted: bool = False
    """Whether a `raised` alert was queued."""


def mark_awaiting_grading(study: Study) -> None:
    """Record an arrival. Until it is graded the study is open, and at least `review`."""
    study.revision += 1
    study.last_arrival_at = get_utc_now()
    study.unreported_since = study.unreported_since or study.last_arrival_at
    study.state = StudyState.GRADING
    if not study.backfilled:
        set_open(study, True)
    if study.urgency.rank < WAITING_REASON.urgency.rank:
        study.urgency, study.reason = WAITING_REASON.urgency, f"{WAITING_REASON.text}."
        study.worklist_rank = WorklistRank.TECHNICAL.value


def update_study_triage(
    site: Site, session: Session, study: Study, trigger: TriageTrigger = TriageTrigger.ARRIVAL
) -> TriageOutcome:
    """Triage the visit of `study` from the current grades, then the later visits that it affects.

    Reports are requested for the other studies that changed. The caller requests that of `study`.
    """
    timeline = PatientTimeline(session, study, site.config.zone)
    outcome = _triage_visit(site, session, timeline, study, trigger)
    _update_outdated_visits(site, session, timeline, timeline.get_visit_date(study.visited_at))
    return outcome


def update_later_visits(site: Site, session: Session, study: Study, after: date) -> None:
    """Triage the patient's visits later than `after` whose history or treatment has changed."""
    _update_outdated_visits(site, session, PatientTimeline(session, study, site.config.zone), after)


def update_triage_in_context(site: Site, session: Session, study: Study) -> None:
    """Triage a study again because its visit has other studies now, and report any change."""
    if study.summary:
        update_study_triage(site, session, study, TriageTrigger.CONTEXT)
        request_report(site, session, study)


def request_report(site: Site, session: Session, study: Study, *, nightly: bool = False) -> None:
    """Record a change that the study's report may have to reflect, and schedule the report job."""
    study.revision += 1
    study.state = StudyState.GRADING
    if study.failure:
        study.failure, study.failure_count = None, 0
        update_study_triage(site, session, study, TriageTrigger.CONTEXT)
    schedule_report(site, session, study, nightly=nightly)


def update_worklist_entry(study: Study, review: Review) -> None:
    """Copy the effective result to the columns that the worklist sorts and filters by."""
    effective = review.effective
    study.urgency, study.reason = effective.urgency, effective.reason
    study.worklist_rank = compute_worklist_rank(effective).value
    study.new_fluid = has_new_fluid(effective)
    study.is_treated = is_treatment_follow_up(effective)


def set_open(study: Study, is_open: bool) -> None:
    """Open or close a study. Opening it starts the time to its deadline."""
    if is_open and not study.is_open:
        study.waiting_since = get_utc_now()
    study.is_open = is_open


def _triage_visit(
    site: Site, session: Session, timeline: PatientTimeline, study: Study, trigger: TriageTrigger
) -> TriageOutcome:
    own_outcome, changed_studies = TriageOutcome(), []
    visit = load_visit_images(session, timeline, study)
    for images in visit:
        member, previous_summary = images.study, images.study.summary
        before = review_summary(session, member, previous_summary) if previous_summary else None
        store_result(images, triage_within_visit(session, timeline, images, visit))
        if trigger is TriageTrigger.REGRADE and before:
            _retain_urgency(session, member, before)
        # An archived study is history for the rest of its visit, not news.
        is_context = member is not study and study.backfilled and trigger is TriageTrigger.ARRIVAL
        member_trigger = TriageTrigger.CONTEXT if is_context else trigger
        outcome = _apply_result(site, session, timeline, member, before, member_trigger)
        if member is study:
            own_outcome = outcome
        elif member.summary != previous_summary:
            changed_studies.append(member)
    for member in changed_studies:
        request_report(site, session, member, nightly=trigger is TriageTrigger.REGRADE)
    return own_outcome


def _retain_urgency(session: Session, study: Study, before: Review) -> None:
    assert study.summary is not None
    summary = study.summary.remove_reason(RETAINED_URGENT_CODE)
    after = review_summary(session, study, summary)
    retained = compute_retained_reason(before, after, study.retained_urgent_reason)
    study.retained_urgent_reason = retained
    study.summary = summary.add_reason(build_retained_reason(retained)) if retained else summary


def _apply_result(
    site: Site,
    session: Session,
    timeline: PatientTimeline,
    study: Study,
    before: Review | None,
    trigger: TriageTrigger,
) -> TriageOutcome:
    """Update the worklist entry of a study that has just been triaged, and send its alerts."""
    assert study.summary is not None
    review, was_open = review_summary(session, study, study.summary), study.is_open
    update_worklist_entry(study, review)
    is_current = timeline.is_current_visit(study)
    if trigger is TriageTrigger.ARRIVAL or before is None:
        graded = review.effective.remove_reason(WAITING_REASON.code)
        is_actionable = graded.urgency.rank >= Urgency.REVIEW.rank and (was_open or is_current)
        set_open(study, review.is_required and (is_actionable or not study.backfilled))
        send_urgent_alert(site, session, study, review)
        return TriageOutcome()
    is_raised = is_review_raised(before, review)
    set_open(study, review.is_required and (was_open or (is_raised and is_current)))
    is_alerted = False
    if trigger is TriageTrigger.CONTEXT:
        send_urgent_alert(site, session, study, review)
    elif study.is_open and is_current and (alert := build_raised_alert(before, review)):
        is_alerted = enqueue_alert(site, session, study, AlertCause.RAISED, alert)
    return TriageOutcome(is_raised, study.is_open and not was_open, is_alerted)


def _update_outdated_visits(
    site: Site, session: Session, timeline: PatientTimeline, after: date
) -> None:
    visits: dict[date, list[Study]] = {}
    for study in reversed(timeline.load_studies(day for day in timeline.study_ids if day > after)):
        if study.summary and not study.conflict:
            visits.setdefault(timeline.get_visit_date(study.visited_at), []).append(study)
    for visit_date, studies in visits.items():
        if any(_is_eye_outdated(timeline, visit_date, studies, eye) for eye in Eye):
            _triage_visit(site, session, timeline, studies[0], TriageTrigger.CONTEXT)
            request_report(site, session, studies[0], nightly=not studies[0].is_open)


def _is_eye_outdated(
    timeline: PatientTimeline, visit_date: date, studies: list[Study], eye: Eye
) -> bool:
    summaries = [found for s in studies if s.summary and (found := s.summary.get_eye(eye))]
    return bool(summaries) and is_follow_up_outdated(
        summaries,
        visit_date,
        timeline.list_baseline_scans(eye, visit_date),
        eye in timeline.get_treated_eyes(visit_date),
    )
