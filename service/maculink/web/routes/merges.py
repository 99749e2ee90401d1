"""The administrator's page for merging two patient records, and for undoing a merge."""

from collections.abc import Mapping
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from maculink import audit
from maculink.domain.decisions import DecisionRejectedError
from maculink.studies import merges
from maculink.web.dependencies import (
    AdministratorUser,
    CsrfCheckedAdministrator,
    CurrentSite,
    RowId,
    StudyId,
    get_site,
    get_study_or_404,
)
from maculink.web.forms import FormError, FormState, FormValues, parse_form
from maculink.web.navigation import get_list_filter
from maculink.web.templating import render_page
from maculink.worklist import patient_records
from maculink.worklist.filters import MAX_ROW_ID, QueryModel

router = APIRouter(prefix="/studies/{study_id}")


class MergeForm(QueryModel):
    source: int = Field(ge=1, le=MAX_ROW_ID)
    confirmed: Literal["true"]


@router.get("/merge")
def get_merge_page(request: Request, _: AdministratorUser, study_id: RowId) -> Response:
    return _render_merge_page(request, study_id)


@router.post("/merge")
def submit_merge(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedAdministrator,
    study_id: RowId,
    values: FormValues,
) -> Response:
    with site.read() as session:
        target_id = get_study_or_404(session, study_id).patient_id
    try:
        merges.merge_patients(site, parse_form(MergeForm, values).source, target_id, user.name)
    except FormError as error:
        return _render_merge_page(request, study_id, errors=error.errors)
    except DecisionRejectedError as error:
        return _render_merge_page(request, study_id, rejection=error)
    return RedirectResponse(f"/studies/{study_id}/merge", 303)


@router.post("/merges/{merge_id}/undo")
def submit_merge_undo(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedAdministrator,
    study_id: StudyId,
    merge_id: RowId,
) -> Response:
    try:
        merges.undo_merge(site, merge_id, user.name)
    except DecisionRejectedError as error:
        return _render_merge_page(request, study_id, rejection=error)
    return RedirectResponse(f"/studies/{study_id}/merge", 303)


def _render_merge_page(
    request: Request,
    study_id: int,
    errors: Mapping[str, str] | None = None,
    rejection: Exception | None = None,
) -> Response:
    """With no search text, the candidates are the records with the same family name."""
    site = get_site(request)
    with site.read() as session:
        study = get_study_or_404(session, study_id)
        search_text = get_list_filter(request).q or study.identity.patient.name.split("^")[0]
        active_merges = merges.list_active_merges(session, study.patient_id)
        response = render_page(
            request,
            "merge.html",
            409 if rejection else 422 if errors else 200,
            study_id=study_id,
            identity=study.identity.patient,
            current=patient_records.get_record(session, study.patient_id, study.patient_id),
            merges=[
                (m, patient_records.get_record(session, study.patient_id, m.source_patient_id))
                for m in active_merges
            ],
            candidates=patient_records.search_records(session, search_text, study.patient_id),
            search_text=search_text,
            form=FormState(errors=errors or {}),
            rejection=rejection,
        )
    audit.record_view(site, request.state.user.name, "view merge", study_id, f"q: {search_text}")
    return response
