"""The forms for decisions, acknowledging several studies, and blind reads."""

import re

from fastapi import APIRouter, Request, Response

from maculink.domain.decisions import DecisionRejectedError
from maculink.studies import blind_reads
from maculink.studies.decisions import acknowledge_studies, record_decision
from maculink.web.decision_forms import DecisionForm, parse_eye_requests
from maculink.web.dependencies import CsrfCheckedUser, CurrentSite, StudyId, get_study_or_404
from maculink.web.entries import is_concealment_active
from maculink.web.forms import FormError, FormValues, parse_form
from maculink.web.navigation import build_redirect, get_list_filter
from maculink.web.study_page import render_failed_form
from maculink.worklist import queries

router = APIRouter()

_SELECTED_STUDY_FIELD = re.compile(r"study_([0-9]{1,9})")


@router.post("/studies/{study_id}/decisions")
def submit_decision(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedUser,
    study_id: StudyId,
    values: FormValues,
) -> Response:
    """Record the decision, and redirect to the next open study of the user's list."""
    # A decision can remove the study from the list, so its position is read first.
    with site.read() as session:
        following_ids = queries.list_following_study_ids(
            session,
            site.config,
            get_list_filter(request),
            study_id,
            conceal=is_concealment_active(site.config),
        )
    try:
        form = parse_form(DecisionForm, values)
        eyes = parse_eye_requests(values, form.reason) if form.scope and not form.urgency else []
        reason = "" if eyes else form.reason
        record_decision(
            site, study_id, user.name, form.findings_token, form.urgency, reason, eyes=eyes
        )
    except (FormError, DecisionRejectedError) as error:
        return render_failed_form(request, study_id, "decision", values, error)
    with site.read() as session:
        summary = get_study_or_404(session, study_id).summary
        if summary and 0 < len(eyes) < len(summary.eyes):
            following_ids.insert(0, study_id)  # the other eye may still need a decision
        next_id = queries.find_first_open_study_id(session, following_ids)
    return build_redirect(request, f"/studies/{next_id}" if next_id else "/", decided=study_id)


@router.post("/acknowledgements")
def submit_acknowledgements(
    request: Request, site: CurrentSite, user: CsrfCheckedUser, values: FormValues
) -> Response:
    tokens = {
        int(match[1]): token
        for name, token in values.items()
        if (match := _SELECTED_STUDY_FIELD.fullmatch(name))
    }
    refused_count = len(acknowledge_studies(site, tokens, user.name))
    return build_redirect(
        request, "/", acknowledged=len(tokens) - refused_count, refused=refused_count
    )


@router.post("/studies/{study_id}/reads")
def submit_blind_read(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedUser,
    study_id: StudyId,
    values: FormValues,
) -> Response:
    try:
        blind_reads.record_blind_read(site, study_id, user.name, parse_eye_requests(values))
    except (FormError, DecisionRejectedError) as error:
        return render_failed_form(request, study_id, "read", values, error)
    return build_redirect(request, f"/studies/{study_id}")


@router.post("/studies/{study_id}/reveal")
def submit_reveal(
    request: Request, site: CurrentSite, user: CsrfCheckedUser, study_id: StudyId
) -> Response:
    blind_reads.reveal_result(site, study_id, user.name)
    return build_redirect(request, f"/studies/{study_id}")
