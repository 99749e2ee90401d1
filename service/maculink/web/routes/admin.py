"""The administrator's pages: the audit trail and the export."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from maculink import audit
from maculink.auth.accounts import normalize_name
from maculink.web.dependencies import (
    AdministratorUser,
    CsrfCheckedAdministrator,
    CurrentSite,
)
from maculink.web.forms import FormError, FormState, FormValues, parse_form, parse_query
from maculink.web.templating import render_page
from maculink.worklist import study_details
from maculink.worklist.csv_export import export_csv
from maculink.worklist.filters import MAX_ROW_ID, MAX_SEARCH_LENGTH, DateRange
from maculink.worklist.search import build_search_condition

router = APIRouter()

_PAGE_SIZE = 100


class AuditQuery(DateRange):
    actor: str = Field("", max_length=MAX_SEARCH_LENGTH)
    patient: str = Field("", max_length=MAX_SEARCH_LENGTH)
    study: int = Field(0, ge=0, le=MAX_ROW_ID)
    before: int = Field(0, ge=0, le=MAX_ROW_ID)


class ExportForm(DateRange):
    decisions: bool = False


@router.get("/audit")
def get_audit_page(request: Request, site: CurrentSite, user: AdministratorUser) -> Response:
    query, form = parse_query(AuditQuery, request)
    audit.record_view(site, user.name, "view audit trail", detail=query.format_parameters())
    criteria = audit.AuditFilter(
        actor=normalize_name(query.actor),
        study_id=query.study,
        study_condition=build_search_condition(query.patient) if query.patient.strip() else None,
        since=query.since,
        until=query.until,
    )
    with site.read() as session:
        entries = audit.search_audit_entries(
            session, criteria, site.config.zone, _PAGE_SIZE + 1, query.before
        )
        study_ids = {entry.study_id for entry in entries if entry.study_id}
        return render_page(
            request,
            "audit.html",
            422 if form.errors else 200,
            entries=entries[:_PAGE_SIZE],
            patients=study_details.get_patient_identities(session, study_ids),
            has_more=len(entries) > _PAGE_SIZE,
            query=query.to_query(),
            form=form,
        )


@router.get("/export")
def get_export_page(request: Request, _: AdministratorUser) -> Response:
    return render_page(request, "export.html")


@router.post("/export")
def download_export(
    request: Request, site: CurrentSite, user: CsrfCheckedAdministrator, values: FormValues
) -> Response:
    try:
        form = parse_form(ExportForm, values)
    except FormError as error:
        return render_page(request, "export.html", 422, form=FormState(values, error.errors))
    name = "decisions" if form.decisions else "studies"
    return StreamingResponse(
        export_csv(site, user.name, form.since, form.until, decisions=form.decisions),
        media_type="text/csv",
        headers={"Content-Disposition": f'attachment; filename="maculink-{name}.csv"'},
    )
