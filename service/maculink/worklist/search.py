"""Search conditions for a patient's name, ID or birth date, an accession number or a study UID."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date

from sqlalchemy import ColumnElement, and_, or_, true

from maculink.db.models.studies import Study
from maculink.db.search_text import build_search_id, normalize_text

_DAY_AND_MONTH_FORMATS = ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d")
_SEPARATED_DATE_FORMATS = (
    *(
        f"{day_and_month} {year}"
        for day_and_month in _DAY_AND_MONTH_FORMATS
        for year in ("%Y", "%y")
    ),
    "%Y %m %d",
    "%Y %b %d",
)
_EIGHT_DIGIT_DATE_FORMATS = ("%Y%m%d", "%d%m%Y", "%m%d%Y")
_TRIGRAM = re.compile(r"[^\W_]{3}|[\W_][^\W_]|[^\W_]{2}[\W_]")
_DATE_FIELD = re.compile(r"([0-9]+)(?:st|nd|rd|th)?|([a-z]+)")


def build_search_condition(text: str) -> ColumnElement[bool]:
    """Return a condition for the studies that match `text`; true if it is blank.

    A study matches if it contains every word, or if `text` is its patient ID or its UID.
    """
    if not text.strip():
        return true()
    return build_exact_condition(text) | build_words_condition(text)


def build_exact_condition(text: str) -> ColumnElement[bool]:
    """Return a condition for studies whose UID, or patient ID without whitespace, is `text`."""
    return (Study.search_id == build_search_id(text)) | (Study.study_instance_uid == text.strip())


def build_words_condition(text: str) -> ColumnElement[bool]:
    """Return a condition for the studies that contain every word and date of `text`."""
    return and_(true(), *_iter_term_conditions(normalize_text(text).split()))


def _iter_term_conditions(words: list[str]) -> Iterator[ColumnElement[bool]]:
    """Yield one condition for each date of up to three words, and one for each other word."""
    index = 0
    while index < len(words):
        for length in (1, 2, 3):
            if patterns := _parse_birth_date(" ".join(words[index : index + length])):
                break
        else:
            length = 1
        if length == 1:
            patterns.add(words[index])  # an ID can look like a date
        yield or_(*map(_build_substring_condition, sorted(patterns)))
        index += length


def _build_substring_condition(text: str) -> ColumnElement[bool]:
    # Without a trigram to look up, PostgreSQL would read the whole trigram index and then every
    # row. The concatenation makes it scan a worklist index instead.
    column = Study.search_text if _TRIGRAM.search(text) else Study.search_text + ""
    return column.contains(text, autoescape=True)


def _parse_birth_date(text: str) -> set[str]:
    """Return each ISO date that `text` can mean; without the century for a two-digit year.

    "02/03/1945" is ambiguous, so both 2 March and 3 February are returned.
    """
    if _DATE_FIELD.sub("", text).strip(" ./-"):
        return set()
    fields = [number or word for number, word in _DATE_FIELD.findall(text)]
    is_eight_digits = len(text) == 8 and text.isdigit()
    formats = _SEPARATED_DATE_FORMATS if len(fields) == 3 else ()
    patterns = set()
    for date_format in _EIGHT_DIGIT_DATE_FORMATS if is_eight_digits else formats:
        with suppress(ValueError):
            iso_date = date.strptime(" ".join(fields), date_format).isoformat()
            patterns.add(iso_date[2:] if "%y" in date_format else iso_date)
    return patterns
