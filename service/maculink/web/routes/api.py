"""The JSON API. Function names become OpenAPI operation ids, which are public."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from maculink import audit
from maculink.domain.history import Injection
from maculink.domain.results import Eye
from maculink.site import Site
from maculink.studies import blind_reads, decisions, history, treatment
from maculink.studies.results import load_acquisitions
from maculink.web import schemas
from maculink.web.dependencies import (
    CurrentSite,
    DecideScope,
    ReadScope,
    RowId,
    StudyId,
    get_study_or_404,
)
from maculink.web.entries import build_entries, load_worklist_entries
from maculink.web.report_download import build_pdf_response
from maculink.web.schemas import StudyDetail
from maculink.web.study_page import build_viewer_url
from maculink.worklist import study_details
from maculink.worklist.filters import WorklistFilter

router = APIRouter(
    prefix="/api",
    responses={
        401: {"description": "No valid token or login."},
        403: {"description": "The token lacks the scope."},
    },
)


@router.get("/studies")
def list_studies(
    site: CurrentSite, reader: ReadScope, worklist_filter: Annotated[WorklistFilter, Query()]
) -> schemas.Worklist:
    """The worklist: by urgency, new fluid above known, then by waiting time."""
    visits, page = load_worklist_entries(site, reader.name, worklist_filter)
    studies = [entry for visit in visits for entry in visit]
    return schemas.Worklist(studies=studies, next=page.next, previous=page.previous)


@router.get("/studies/{study_id}", responses={404: {"description": "No such study."}})
def read_study(site: CurrentSite, reader: ReadScope, study_id: RowId) -> StudyDetail:
    detail = _build_study_detail(site, study_id)
    audit.record_view(site, reader.name, "view study", study_id)
    return detail


@router.get(
    "/studies/{study_id}/report.pdf",
    response_class=Response,
    responses={
        200: {"content": {"application/pdf": {"schema": {"type": "string", "format": "binary"}}}},
        404: {"description": "No PDF."},
    },
)
def read_report_pdf(site: CurrentSite, reader: ReadScope, study_id: RowId) -> Response:
    """The PDF of the current report."""
    return build_pdf_response(site, reader.name, study_id)


@router.post(
    "/studies/{study_id}/decisions",
    status_code=201,
    responses={409: {"description": "The study has changed, or has nothing to decide on."}},
)
def add_decision(
    site: CurrentSite, decider: DecideScope, study_id: StudyId, decision: schemas.NewDecision
) -> StudyDetail:
    """Decide for some eyes, or acknowledge or override the study. It covers only what was seen."""
    if bool(decision.urgency) != bool(decision.reason.strip()):
        raise HTTPException(422, "An override needs both an urgency and a reason.")
    decisions.record_decision(
        site,
        study_id,
        decider.name,
        decision.findings_token,
        decision.urgency,
        decision.reason,
        eyes=[eye.to_request() for eye in decision.eyes],
    )
    return _build_study_detail(site, study_id)


@router.post("/acknowledgements")
def add_acknowledgements(
    site: CurrentSite, decider: DecideScope, body: schemas.NewAcknowledgements
) -> schemas.Acknowledgements:
    """Acknowledge several unflagged studies. Each is accepted or refused on its own."""
    tokens = {study.id: study.findings_token for study in body.studies}
    refused_ids = decisions.acknowledge_studies(site, tokens, decider.name)
    acknowledged_ids = [study_id for study_id in tokens if study_id not in refused_ids]
    return schemas.Acknowledgements(acknowledged=acknowledged_ids, refused=refused_ids)


@router.post(
    "/studies/{study_id}/reads",
    status_code=201,
    responses={409: {"description": "The study does not await a read."}},
)
def add_blind_read(
    site: CurrentSite, decider: DecideScope, study_id: StudyId, read: schemas.NewBlindRead
) -> StudyDetail:
    """Record a read of a silent study that was made without the machine's result."""
    eyes = [eye.to_request() for eye in read.eyes]
    blind_reads.record_blind_read(site, study_id, decider.name, eyes)
    return _build_study_detail(site, study_id)


@router.put("/studies/{study_id}/eyes/{eye}/treatment")
def set_treatment_status(
    site: CurrentSite,
    decider: DecideScope,
    study_id: StudyId,
    eye: Eye,
    status: schemas.TreatmentStatus,
) -> StudyDetail:
    """Start or end the treatment of one eye of the study's patient."""
    treatment.set_treatment_status(site, study_id, eye, status.under_treatment, decider.name)
    return _build_study_detail(site, study_id)


@router.post("/studies/{study_id}/eyes/{eye}/injections", status_code=201)
def add_injection(
    site: CurrentSite,
    decider: DecideScope,
    study_id: StudyId,
    eye: Eye,
    injection: schemas.NewInjection,
) -> Injection:
    """Record an injection for the study's patient. An identical one is not recorded twice."""
    injection_id = treatment.record_injection(
        site, study_id, eye, injection.injected_on, injection.drug, decider.name
    )
    with site.read() as session:
        return study_details.get_injection(session, injection_id)


@router.delete("/injections/{injection_id}", status_code=204)
def delete_injection(site: CurrentSite, decider: DecideScope, injection_id: RowId) -> None:
    """Delete an injection that was recorded by mistake."""
    treatment.delete_injection(site, injection_id, decider.name)


def _build_study_detail(site: Site, study_id: int) -> StudyDetail:
    config = site.config
    with site.read() as session:
        study = get_study_or_404(session, study_id)
        same_day = study_details.list_same_day_studies(session, study, config.zone)
        earlier = history.list_earlier_studies(session, study, config.zone)
        entry, *related = build_entries(session, config, [study, *same_day, *earlier])
        acquisitions = load_acquisitions(session, study)
        fields = {
            "acquisitions": list(map(schemas.AcquisitionGraded.from_acquisition, acquisitions)),
            "reports": study.reports,
            "decisions": study.decisions,
            "reads": blind_reads.list_blind_reads(session, study.id),
            "histories": list(history.load_eye_histories(session, study, config.zone).values()),
            "same_day": related[: len(same_day)],
            "earlier": related[len(same_day) :],
            "viewer_url": build_viewer_url(config, study.identity),
        }
        return StudyDetail.model_validate(dict(entry) | fields)
