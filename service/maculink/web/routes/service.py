"""Routes that describe the service: readiness, metrics, OpenAPI and the legend colours."""

import io
import json
import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from maculink.domain.findings import FINDING_COLOURS, FLUID_DEFINITIONS
from maculink.monitoring import health, metrics
from maculink.reports.rendering.scan_map import render_thickness_legend
from maculink.web.dependencies import CurrentSite, MetricsScope, ReadScope

router = APIRouter()

# Pydantic names a component after its class, and generated clients depend on the component names.
_PUBLIC_SCHEMA_NAMES = {
    "BScanSchema": "BScanGrade",
    "EyeHistorySchema": "EyeHistory",
    "EyeSummarySchema": "EyeSummary",
    "GradeStatus": "Status",
    "PatientIdentity": "Patient",
    "StudyState": "State",
    "StudySummarySchema": "Summary",
    "TriageReason": "Concern",
}


# `name` sets the OpenAPI operation id, which is public.
@router.head("/healthz", include_in_schema=False)
@router.get(
    "/healthz", name="readiness", responses={503: {"description": "Not ready; `causes` says why."}}
)
def get_readiness(site: CurrentSite) -> JSONResponse:
    """Returns 200 once the service can receive and grade a study. Needs no login."""
    causes = health.get_readiness_errors(site)
    return JSONResponse({"ready": not causes, "causes": causes}, 503 if causes else 200)


@router.get("/metrics", name="prometheus_metrics", response_class=Response)
def get_metrics(site: CurrentSite, _: MetricsScope) -> Response:
    return Response(metrics.render_metrics(site), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/openapi.json", include_in_schema=False)
def get_openapi_schema(request: Request, _: ReadScope) -> Response:
    document = json.dumps(request.app.openapi())
    for class_name, public_name in _PUBLIC_SCHEMA_NAMES.items():
        document = re.sub(rf'(?<=["/]){class_name}(?=")', public_name, document)
    return Response(document, media_type="application/json")


@router.get("/static/legend.css", include_in_schema=False)
def get_legend_stylesheet() -> Response:
    """Generate the legend colours from the table that the images are drawn with."""
    colours = FINDING_COLOURS | {fluid.key: fluid.colour for fluid in FLUID_DEFINITIONS}
    rules = (f".colour-{key} {{ --colour: rgb{colour}; }}" for key, colour in colours.items())
    return Response("\n".join(rules), media_type="text/css")


@router.get("/static/thickness-scale.png", include_in_schema=False)
def get_thickness_scale() -> Response:
    buffer = io.BytesIO()
    Image.fromarray(render_thickness_legend(256, 1)).save(buffer, "PNG")
    return Response(buffer.getvalue(), media_type="image/png")
