"""HL7 v2 encoding with the standard delimiters (v2.5.1 chapter 2)."""

from maculink.domain.findings import PRIVATE_SCHEME

Fields = dict[int, str]
"""A segment's encoded fields, by field number."""

# Control characters would end a segment, or the MLLP frame.
_ESCAPES = {code: f"\\X{code:02X}\\" for code in (*range(0x20), 0x7F)} | {
    ord(character): f"\\{letter}\\" for character, letter in zip("|^~\\&", "FSRET", strict=True)
}


def format_field(*components: str) -> str:
    """Escape and join the components of one field."""
    return "^".join(component.translate(_ESCAPES) for component in components).rstrip("^")


def format_code(code: str, meaning: str) -> str:
    """Format a coded element of Maculink's private scheme."""
    return format_field(code, meaning, PRIVATE_SCHEME)


def format_segment(name: str, fields: Fields) -> str:
    """Format a segment with its terminator. MSH-1 and MSH-2 are added automatically."""
    prefix, first_number = ("MSH|^~\\&", 3) if name == "MSH" else (name, 1)
    values = [fields.get(number, "") for number in range(first_number, max(fields) + 1)]
    return "|".join([prefix, *values]) + "\r"
