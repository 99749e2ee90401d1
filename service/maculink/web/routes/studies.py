"""The study page, its PDF, and the forms for treatment and release."""

from datetime import date

from fastapi import APIRouter, Request, Response

from maculink.domain.decisions import DecisionRejectedError
from maculink.domain.results import Eye
from maculink.studies import treatment
from maculink.studies.release import release_study
from maculink.web.decision_forms import FIELD_PREFIXES
from maculink.web.dependencies import (
    CsrfCheckedAdministrator,
    CsrfCheckedUser,
    CurrentSite,
    CurrentUser,
    RowId,
    StudyId,
)
from maculink.web.forms import FormError, FormValues, parse_form
from maculink.web.navigation import build_redirect
from maculink.web.report_download import build_pdf_response
from maculink.web.study_page import render_failed_form, render_study_page
from maculink.worklist.filters import QueryModel

router = APIRouter(prefix="/studies/{study_id}")


class TreatmentForm(QueryModel):
    under_treatment: bool


class InjectionForm(QueryModel):
    injected_on: date
    drug: str = ""


@router.get("")
def get_study_page(request: Request, _: CurrentUser, study_id: RowId) -> Response:
    return render_study_page(request, study_id)


@router.get("/report.pdf")
def download_report(site: CurrentSite, user: CurrentUser, study_id: RowId) -> Response:
    return build_pdf_response(site, user.name, study_id, conceal=True)


@router.post("/eyes/{eye}/treatment")
def submit_treatment_status(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedUser,
    study_id: StudyId,
    eye: Eye,
    values: FormValues,
) -> Response:
    try:
        form = parse_form(TreatmentForm, values, FIELD_PREFIXES[eye])
        treatment.set_treatment_status(site, study_id, eye, form.under_treatment, user.name)
    except (FormError, DecisionRejectedError) as error:
        return render_failed_form(request, study_id, "treatment", values, error)
    return build_redirect(request, f"/studies/{study_id}")


@router.post("/eyes/{eye}/injections")
def submit_injection(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedUser,
    study_id: StudyId,
    eye: Eye,
    values: FormValues,
) -> Response:
    prefix = FIELD_PREFIXES[eye]
    try:
        form = parse_form(InjectionForm, values, prefix)
        treatment.record_injection(site, study_id, eye, form.injected_on, form.drug, user.name)
    except (FormError, DecisionRejectedError) as error:
        return render_failed_form(request, study_id, f"{prefix}injection", values, error)
    return build_redirect(request, f"/studies/{study_id}")


@router.post("/injections/{injection_id}/delete")
def submit_injection_deletion(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedUser,
    study_id: StudyId,
    injection_id: RowId,
) -> Response:
    treatment.delete_injection(site, injection_id, user.name)
    return build_redirect(request, f"/studies/{study_id}")


@router.post("/release")
def submit_release(
    request: Request, site: CurrentSite, user: CsrfCheckedAdministrator, study_id: StudyId
) -> Response:
    try:
        release_study(site, study_id, user.name)
    except DecisionRejectedError as error:
        return render_failed_form(request, study_id, "release", {}, error)
    return build_redirect(request, f"/studies/{study_id}")
