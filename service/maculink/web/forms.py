"""Validating HTML forms so that each error can be shown beside its field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

_MESSAGES = {
    "date_from_datetime_parsing": "Enter a date as YYYY-MM-DD.",
    "date_from_datetime_inexact": "Enter a date as YYYY-MM-DD.",
    "enum": "Choose one of {expected}.",
    "missing": "This is required.",
    "string_too_long": "Use at most {max_length} characters.",
    "value_error": "{error}",
}


@dataclass(frozen=True)
class FormState:
    """A submitted form, for rendering it again: its raw values and its errors by field name."""

    values: Mapping[str, str] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)


class FormError(Exception):
    """A form has invalid values. `errors` maps each field's name to a message."""

    def __init__(self, errors: Mapping[str, str]) -> None:
        super().__init__(", ".join(errors))
        self.errors = errors


def parse_form[T: BaseModel](model: type[T], values: Mapping[str, str], prefix: str = "") -> T:
    """Validate the entries of `values` whose names start with `prefix`.

    Raises:
        FormError: A value is invalid. The field names in it include `prefix`.
    """
    fields = {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        messages = {f"{prefix}{d['loc'][0]}": _format_error(d) for d in error.errors()}
        raise FormError(messages) from None


def parse_query[T: BaseModel](model: type[T], request: Request) -> tuple[T, FormState]:
    """Validate the query string, with the default in place of each invalid parameter."""
    values = dict(request.query_params)
    try:
        return parse_form(model, values), FormState(values)
    except FormError as error:
        valid_values = {name: values[name] for name in values.keys() - error.errors.keys()}
        return parse_form(model, valid_values), FormState(values, error.errors)


def _format_error(detail: ErrorDetails) -> str:
    template = _MESSAGES.get(detail["type"])
    return template.format_map(detail.get("ctx", {})) if template else f"{detail['msg']}."


async def _read_form(request: Request) -> dict[str, str]:
    # A browser counts a line break as one character for `maxlength`, but sends it as CRLF.
    async with request.form() as form:
        return {
            name: value.replace("\r\n", "\n")
            for name, value in form.items()
            if isinstance(value, str)
        }


FormValues = Annotated[dict[str, str], Depends(_read_form)]
