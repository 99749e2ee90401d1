"""Encoded SR content items (PS3.3 section C.17.3), one function for each value type."""

from collections.abc import Iterable, Sequence
from datetime import date
from functools import lru_cache

from maculink.domain.findings import CodedConcept
from maculink.reports.sequence_encoding import Item, Value, encode_code_sequence, encode_item
from maculink.reports.sop_instance import encode_reference
from maculink.reports.types import SopReference

CONTAINS = "CONTAINS"
HAS_CONCEPT_MOD = "HAS CONCEPT MOD"
HAS_OBS_CONTEXT = "HAS OBS CONTEXT"
SELECTED_FROM = "SELECTED FROM"

_MAX_NAME_BYTES = 64


def encode_container(
    name: CodedConcept, children: Iterable[Item], template_id: str | None = None
) -> Item:
    return _encode_content_item(
        "CONTAINER",
        name,
        CONTAINS,
        ContinuityOfContent="SEPARATE",
        ContentTemplateSequence=[encode_template(template_id)] if template_id else None,
        ContentSequence=list(children),
    )


def encode_template(template_id: str) -> Item:
    return encode_item(MappingResource="DCMR", TemplateIdentifier=template_id)


@lru_cache(maxsize=512)
def encode_code(
    name: CodedConcept,
    value: CodedConcept,
    relationship: str = CONTAINS,
    children: tuple[Item, ...] = (),
) -> Item:
    return _encode_content_item(
        "CODE",
        name,
        relationship,
        ConceptCodeSequence=encode_code_sequence(value),
        ContentSequence=children or None,
    )


def encode_number(
    name: CodedConcept, value: float, unit: CodedConcept, children: Sequence[Item] = ()
) -> Item:
    measured_value = encode_item(
        MeasurementUnitsCodeSequence=encode_code_sequence(unit), NumericValue=f"{value:.8g}"
    )
    return _encode_content_item(
        "NUM",
        name,
        CONTAINS,
        MeasuredValueSequence=[measured_value],
        ContentSequence=children or None,
    )


def encode_text(name: CodedConcept, text: str, relationship: str = CONTAINS) -> Item:
    """Control characters become spaces: `text` can quote a file, a library or a user."""
    return _encode_content_item("TEXT", name, relationship, TextValue=_replace_unprintable(text))


def encode_date(name: CodedConcept, day: date) -> Item:
    return _encode_content_item("DATE", name, CONTAINS, Date=f"{day:%Y%m%d}")


def encode_uid(name: CodedConcept, value: str) -> Item:
    return _encode_content_item("UIDREF", name, HAS_OBS_CONTEXT, UID=value)


def encode_person_name(name: CodedConcept, user_name: str) -> Item:
    person_name = convert_to_person_name(user_name)
    return _encode_content_item("PNAME", name, HAS_OBS_CONTEXT, PersonName=person_name)


def encode_image(
    name: CodedConcept,
    reference: SopReference,
    frame_number: int | None = None,
    relationship: str = CONTAINS,
) -> Item:
    item = encode_reference(reference, frame_number)
    return _encode_content_item("IMAGE", name, relationship, ReferencedSOPSequence=[item])


def encode_polyline(name: CodedConcept, points: Sequence[tuple[float, float]], image: Item) -> Item:
    """Encode `points` (column, row) on `image`, whose relationship must be `SELECTED_FROM`."""
    return _encode_content_item(
        "SCOORD",
        name,
        CONTAINS,
        GraphicType="POLYLINE",
        GraphicData=[coordinate for point in points for coordinate in point],
        ContentSequence=[image],
    )


def convert_to_person_name(user_name: str) -> str:
    """Return a user's name as a PN value with a family name only, without PN's delimiters."""
    text = _replace_unprintable(user_name.translate(str.maketrans("\\^=", "   ")))
    return text.encode()[: _MAX_NAME_BYTES - 1].decode(errors="ignore") + "^"


def _encode_content_item(
    value_type: str, name: CodedConcept, relationship: str, **values: Value | None
) -> Item:
    return encode_item(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=encode_code_sequence(name),
        **values,
    )


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip()
