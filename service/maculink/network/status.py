"""DIMSE status codes (PS3.7 annex C; PS3.4 B.2.3, C.4 and J.3), which STOW-RS also uses."""

from enum import IntEnum


class DimseStatus(IntEnum):
    SUCCESS = 0x0000
    OPTIONAL_ATTRIBUTES_UNSUPPORTED = 0x0001
    ATTRIBUTE_LIST_ERROR = 0x0107
    PROCESSING_FAILURE = 0x0110
    DUPLICATE_INSTANCE = 0x0111
    NO_SUCH_INSTANCE = 0x0112
    INVALID_ARGUMENT = 0x0115
    ATTRIBUTE_OUT_OF_RANGE = 0x0116
    CLASS_INSTANCE_CONFLICT = 0x0119
    SOP_CLASS_UNSUPPORTED = 0x0122
    NO_SUCH_ACTION = 0x0123
    NOT_AUTHORIZED = 0x0124
    RESOURCE_LIMITATION = 0x0213
    OUT_OF_RESOURCES = 0xA700
    """A transient failure: the sender should keep the instance and retry."""
    MOVE_DESTINATION_UNKNOWN = 0xA801
    DATASET_MISMATCH = 0xA900
    CANNOT_UNDERSTAND = 0xC000
    LIMIT_EXCEEDED = 0xC100
    """Maculink's own code in the "cannot understand" range. Senders retry 0xA7xx indefinitely."""
    TRANSFER_SYNTAX_UNSUPPORTED = 0xC122
    PENDING = 0xFF00
    PENDING_WITH_WARNING = 0xFF01


def is_warning(status_code: int) -> bool:
    """Return whether the operation succeeded with a warning."""
    return status_code >> 12 == 0xB or status_code in (
        DimseStatus.OPTIONAL_ATTRIBUTES_UNSUPPORTED,
        DimseStatus.ATTRIBUTE_LIST_ERROR,
        DimseStatus.ATTRIBUTE_OUT_OF_RANGE,
    )


def is_out_of_resources(status_code: int) -> bool:
    return status_code >> 8 == 0xA7 or status_code == DimseStatus.RESOURCE_LIMITATION


def format_status(status_code: int) -> str:
    return f"status 0x{status_code:04X}"
