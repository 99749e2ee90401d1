"""Page rendering. Autoescaping is on, and no template marks a value as safe."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from maculink.db.types import get_utc_now
from maculink.domain import findings, formatting
from maculink.domain.results import Eye, Urgency, format_eye_name
from maculink.reports.rendering.scan_map import THICKNESS_COLOURS
from maculink.web.dependencies import build_csrf_token, get_site
from maculink.web.forms import FormState
from maculink.worklist.counts import MAX_DISPLAYED_COUNT


def render_page(
    request: Request, template: str, status_code: int = 200, **values: Any
) -> HTMLResponse:
    context = {
        "user": getattr(request.state, "user", None),
        "csrf": build_csrf_token(request),
        "form": FormState(),
        "is_silent_mode": get_site(request).config.mode == "silent",
        "path": request.url.path,
        "zone": get_site(request).config.zone,
        "now": get_utc_now(),
    }
    return HTMLResponse(_templates.get_template(template).render(context | values), status_code)


def build_url(path: str, fields: Mapping[str, object], **changes: object) -> str:
    query = urlencode({name: value for name, value in {**fields, **changes}.items() if value})
    return f"{path}?{query}" if query else path


def format_duration(duration: timedelta) -> str:
    hours, minutes = divmod(max(duration // timedelta(minutes=1), 0), 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_patient_name(name: str) -> str:
    """Format each component group (alphabetic, ideographic, phonetic) of a DICOM person name."""
    return (
        " · ".join(filter(None, map(formatting.format_person_name, name.split("=")))) or "No name"
    )


def _format_capped_count(count: int) -> str:
    return f"{count:,}" if count < MAX_DISPLAYED_COUNT else f"{MAX_DISPLAYED_COUNT:,}+"


@pass_context
def _format_date(context: Context, timestamp: datetime) -> str:
    return formatting.format_date(timestamp.astimezone(context["zone"]))


@pass_context
def _format_weekday(context: Context, timestamp: datetime) -> str:
    return timestamp.astimezone(context["zone"]).strftime("%a")


@pass_context
def _format_time(context: Context, timestamp: datetime, seconds: bool = False) -> str:
    return timestamp.astimezone(context["zone"]).strftime("%H:%M:%S" if seconds else "%H:%M")


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
# Listed one by one, so that a type checker sees every function that a template calls.
_TEMPLATE_GLOBALS = (
    Eye,
    Urgency,
    build_url,
    format_eye_name,
    formatting.format_area,
    formatting.format_date,
    formatting.format_decision,
    formatting.format_acquisition_name,
    formatting.format_acquisition_title,
    formatting.format_areds_range,
    formatting.format_areds_title,
    formatting.format_dicom_date,
    formatting.format_missing_step_reason,
    formatting.format_model_versions,
    formatting.format_sentence,
    formatting.format_skipped_reasons,
    formatting.format_ungraded_reason,
    formatting.format_trend_details,
    formatting.format_trend_headline,
    formatting.format_verification,
    formatting.format_volume,
    formatting.get_unassessed_signs,
    formatting.list_areds_characteristics,
    formatting.list_limitations,
    formatting.list_study_remarks,
)
_templates.globals.update({value.__name__: value for value in _TEMPLATE_GLOBALS})
_templates.globals.update(
    DISCLAIMER=formatting.DISCLAIMER,
    FINDING_LABELS=findings.FINDING_LABELS,
    FLUID_DEFINITIONS=findings.FLUID_DEFINITIONS,
    OUTCOME_TITLES=formatting.OUTCOME_TITLES,
    REVIEW_KIND_TITLES=formatting.REVIEW_KIND_TITLES,
    THICKNESS_COLOURS=THICKNESS_COLOURS,
    THRESHOLD_SCORE=findings.THRESHOLD_SCORE,
    URGENCY_TITLES=formatting.URGENCY_TITLES,
)
_templates.filters.update(
    date=_format_date,
    time=_format_time,
    weekday=_format_weekday,
    capped=_format_capped_count,
    thousands="{:,}".format,
    duration=format_duration,
    patient_name=format_patient_name,
    sentence=formatting.capitalize_first,
)
