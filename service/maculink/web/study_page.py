"""Rendering the study page from the stored result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import quote

from fastapi import Request, Response
from sqlalchemy.orm import Session

from maculink import audit
from maculink.config.field_types import PLACEHOLDER
from maculink.config.settings import Config
from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.domain.decisions import DecisionRejectedError, InvalidDecisionError
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import Eye, StudyResult
from maculink.domain.visit_comparison import compare_with_earlier_visits
from maculink.monitoring import health
from maculink.outbox.enqueue import is_withheld
from maculink.reports.chart_layout import build_history_chart
from maculink.studies import history
from maculink.studies.blind_reads import list_blind_reads
from maculink.studies.results import load_effective_result
from maculink.studies.treatment import MAX_DRUG_LENGTH
from maculink.web.decision_forms import to_field_errors
from maculink.web.dependencies import get_site, get_study_or_404
from maculink.web.entries import build_entries, is_concealed, is_concealment_active
from maculink.web.forms import FormError, FormState
from maculink.web.navigation import find_decided_study, get_list_filter
from maculink.web.schemas import MAX_REASON_LENGTH
from maculink.web.templating import render_page
from maculink.web.view_models import EyeView, build_concealed_viewers, build_viewers
from maculink.worklist import study_details

_MAX_SHOWN_VISITS = 24
"""The chart and the table of earlier visits show this many, unless all are requested."""
_MIN_DATE_LABEL_SPACING = 0.55


def render_study_page(
    request: Request,
    study_id: int,
    form_name: str = "",
    form: FormState | None = None,
    rejection: Exception | None = None,
) -> Response:
    """Render the page, and audit the view.

    After a failed submission of the form `form_name`, `form` holds the values to show again. The
    status is 409 with a `rejection`, and 422 with errors in `form`.
    """
    site, form = get_site(request), form or FormState()
    config = site.config
    with site.read() as session:
        study = get_study_or_404(session, study_id)
        result = load_effective_result(session, study)
        earlier = history.list_earlier_studies(session, study, config.zone)
        same_day = study_details.list_same_day_studies(session, study, config.zone)
        max_visits = None if "all_visits" in request.query_params else _MAX_SHOWN_VISITS
        entry, *related = build_entries(
            session,
            config,
            [study, *same_day, *earlier[:max_visits]],
            conceal=is_concealment_active(config),
        )
        response = render_page(
            request,
            "study.html",
            409 if rejection else 422 if form.errors else 200,
            study=study,
            study_url=f"/studies/{study.id}",
            entry=entry,
            result=result,
            eye_views=_build_eye_views(session, config, study, result, earlier, max_visits),
            same_day=related[: len(same_day)],
            earlier=related[len(same_day) :],
            earlier_count=len(earlier),
            alerts=study_details.list_alert_deliveries(session, study),
            has_pdf=study_details.find_pdf_file(session, study.id) is not None,
            is_withheld=is_withheld(session, study),
            viewer_url=build_viewer_url(config, study.identity),
            health_issues=health.list_health_issues(site, session),
            list_query=get_list_filter(request).to_query(),
            decided_study=find_decided_study(request, session),
            form=form,
            form_name=form_name,
            rejection=rejection,
            today=get_utc_now().astimezone(config.zone).date(),
            max_reason_length=MAX_REASON_LENGTH,
            max_drug_length=MAX_DRUG_LENGTH,
        )
    audit.record_view(site, request.state.user.name, "view study", study_id)
    return response


def render_failed_form(
    request: Request,
    study_id: int,
    form_name: str,
    values: Mapping[str, str],
    error: FormError | DecisionRejectedError,
) -> Response:
    """Render the page with the submitted `values`, and with `error` beside its field if any."""
    if isinstance(error, FormError):
        return render_study_page(request, study_id, form_name, FormState(values, error.errors))
    if isinstance(error, InvalidDecisionError):
        form = FormState(values, to_field_errors(error))
        return render_study_page(request, study_id, form_name, form)
    # An urgency or a correction was chosen for a state of the study that no longer holds.
    kept_names = [name for name in values if name.endswith(("reason", "included", "outcome"))]
    form = FormState({name: values[name] for name in kept_names})
    return render_study_page(request, study_id, form_name, form, error)


def build_viewer_url(config: Config, study: StudyIdentity) -> str | None:
    """Return `web.viewer_url` for `study`.

    None if it is unset, or if it uses a value that is blank, which could match another patient.
    """
    values = {
        "study_instance_uid": study.study_instance_uid,
        "accession_number": study.accession_number,
        "patient_id": study.patient.id,
        "issuer": study.patient.issuer,
    }
    url = config.web.viewer_url
    if url is None or not all(values[name].strip() for name in PLACEHOLDER.findall(url)):
        return None
    return PLACEHOLDER.sub(lambda match: quote(values[match[1]], safe="", errors="replace"), url)


def _build_eye_views(
    session: Session,
    config: Config,
    study: Study,
    result: StudyResult,
    earlier: Sequence[Study],
    max_visits: int | None,
) -> list[EyeView]:
    """Return the right eye, the left eye, and the unknown eye if it has images."""
    views = {eye: EyeView(eye) for eye in Eye} | {e.eye: EyeView(e.eye, e) for e in result.eyes}
    deleted_keys = study_details.find_deleted_instance_keys(session, study.id)
    if is_concealed(config, study):
        for eye in result.eyes:
            viewers = build_concealed_viewers(eye, study.id, deleted_keys)
            views[eye.eye] = EyeView(eye.eye, eye, viewers)
        return list(views.values())

    # A comparison with a visit that awaits a blind read would reveal that visit's result.
    concealed_ids = {other.id for other in earlier if is_concealed(config, other)}
    histories = history.load_eye_histories(session, study, config.zone)
    reads = {read.eye: read for read in list_blind_reads(session, study.id)}
    for eye in result.eyes:
        eye_history = histories[eye.eye] if eye.eye else None
        previous, chart = eye_history.previous if eye_history else None, None
        if eye_history:
            points = tuple(p for p in eye_history.points if p.study_id not in concealed_ids)
            chart = build_history_chart(
                replace(eye_history, points=points), max_visits, _MIN_DATE_LABEL_SPACING
            )
        if previous:
            deleted_keys |= study_details.find_deleted_instance_keys(session, previous.study_id)
        trend = (
            eye.trend if eye.trend and eye.trend.previous_study_id not in concealed_ids else None
        )
        summary = study.summary.get_eye(eye.eye) if study.summary else None
        changes = compare_with_earlier_visits(summary, earlier) if summary else []
        if trend and trend.fluid:  # the trend describes the fluid
            changes = [change for change in changes if "fluid" not in change.title.lower()]
        views[eye.eye] = EyeView(
            eye.eye,
            eye,
            build_viewers(eye, study.id, deleted_keys, previous),
            trend,
            () if concealed_ids else changes,
            eye_history,
            chart,
            reads.get(eye.eye),
        )
    return list(views.values())
