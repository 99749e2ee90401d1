"""Parsing the study page's forms for a decision and for a blind read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import Field, create_model

from maculink.domain.decisions import EyeDecisionRequest, InvalidDecisionError
from maculink.domain.findings import FINDING_LABELS
from maculink.domain.results import Eye, Outcome, Urgency
from maculink.web.forms import FormError, parse_form
from maculink.web.schemas import MAX_REASON_LENGTH
from maculink.worklist.filters import QueryModel

FIELD_PREFIXES = {Eye.RIGHT: "right_", Eye.LEFT: "left_", None: "unknown_eye_"}
"""The prefix of the names of each eye's form fields."""

_EYE_FIELD_NAMES = ("urgency", "outcome", "injected_on", "drug")


class DecisionForm(QueryModel):
    findings_token: str = ""
    scope: str = ""
    """`eyes` if the form has fields for each eye."""
    urgency: Urgency | None = None
    """For the whole study."""
    reason: str = Field("", max_length=MAX_REASON_LENGTH)


class _EyeForm(QueryModel):
    included: bool = False
    urgency: Urgency | None = None
    outcome: Outcome | None = None


_finding_fields: dict[str, Any] = dict.fromkeys(FINDING_LABELS, (bool | None, None))
_FindingsForm = create_model("FindingsForm", __base__=QueryModel, **_finding_fields)


def parse_eye_requests(values: Mapping[str, str], reason: str = "") -> list[EyeDecisionRequest]:
    """Return a request for each included eye.

    `reason` goes to the eyes whose urgency or findings are set, or to all if there are none.

    Raises:
        FormError: A value is invalid, or no eye is included.
    """
    requests = []
    for eye, prefix in FIELD_PREFIXES.items():
        if (form := parse_form(_EyeForm, values, prefix)).included:
            findings = parse_form(_FindingsForm, values, prefix).model_dump(exclude_none=True)
            requests.append(EyeDecisionRequest(eye, form.urgency, findings, form.outcome))
    if not requests:
        raise FormError({"scope": "Include at least one eye."})
    changed = [request for request in requests if request.urgency or request.findings] or requests
    return [replace(r, reason=reason) if r in changed else r for r in requests]


def to_field_errors(error: InvalidDecisionError) -> dict[str, str]:
    """Return the error's message under the name of the form field that it belongs beside."""
    name = error.field_name
    if name in _EYE_FIELD_NAMES and error.eye:
        name = FIELD_PREFIXES[error.eye] + name
    elif name != "reason":
        name = "scope"
    return {name: str(error)}
