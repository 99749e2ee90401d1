"""Lenient attribute access: an absent or malformed value reads as empty.

Text is decoded from the raw bytes, because pydicom's conversion logs invalid values, which may
contain patient data.
"""

import math
import re
from collections.abc import Sequence

from pydicom import Dataset, config
from pydicom.charset import STAND_ALONE_ENCODINGS, decode_bytes, default_encoding, python_encoding
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.uid import UID
from pydicom.valuerep import TEXT_VR_DELIMS

MAX_TEXT_BYTES = 1024

_NAME_DELIMITERS = TEXT_VR_DELIMS | set(b"^=")
_EMPTY_DATASET = Dataset()
_GB2312_ESCAPE = "\x1b$)A"


def _normalize_term(term: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", term.upper())


_CHARACTER_SET_TERMS = {_normalize_term(term): term for term in python_encoding} | {
    "UTF8": "ISO_IR 192"
}


def get_codecs(dataset: Dataset) -> list[str]:
    """Return the Python codecs for Specific Character Set, ignoring its case and separators."""
    declared_terms = get_text(dataset, "SpecificCharacterSet").split("\\")
    terms = [_CHARACTER_SET_TERMS.get(_normalize_term(term), "") for term in declared_terms]
    stand_alone_terms = [term for term in terms if term in STAND_ALONE_ENCODINGS]
    return [python_encoding[term] for term in stand_alone_terms[:1] or terms]


def get_text(dataset: Dataset, keyword: str, codecs: Sequence[str] = (default_encoding,)) -> str:
    """Return the decoded value of `keyword` without trailing padding, or an empty string."""
    tag = keyword_dict[keyword]
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None or not isinstance(element.value, bytes):
        return ""
    value = element.value[:MAX_TEXT_BYTES].rstrip(b"\0 ")
    delimiters = _NAME_DELIMITERS if dictionary_VR(tag) == "PN" else TEXT_VR_DELIMS
    decoded = decode_bytes(value, codecs, delimiters)
    # pydicom leaves the GB2312 escape sequence in the text, and PostgreSQL rejects NUL.
    return decoded.replace(_GB2312_ESCAPE, "").replace("\0", "\ufffd")


def get_code_strings(dataset: Dataset, keyword: str) -> list[str]:
    """Return the non-empty values of the code string `keyword`, in upper case."""
    return [
        code for part in get_text(dataset, keyword).upper().split("\\") if (code := part.strip())
    ]


def get_numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Return the values of `keyword`, or an empty tuple unless all are finite numbers."""
    try:
        if dictionary_VR(keyword) in ("DS", "IS"):
            values = [code.replace(",", ".") for code in get_code_strings(dataset, keyword)]
        else:
            element = dataset[keyword]
            values = element.value if element.VM > 1 else [element.value]
        numbers = tuple(float(value) for value in values)
    except Exception:  # pydicom raises many exception types for an invalid value.
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def get_integer(dataset: Dataset, keyword: str) -> int | None:
    """Return the first value of `keyword` as an integer, or None."""
    return next((int(number) for number in get_numbers(dataset, keyword)), None)


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of the sequence `keyword`."""
    try:
        return [item for item in dataset.get(keyword) or () if isinstance(item, Dataset)]
    except Exception:
        return []


def get_first_item(dataset: Dataset, keyword: str) -> Dataset:
    """Return the first item of the sequence `keyword`, or an empty dataset."""
    return next(iter(get_items(dataset, keyword)), _EMPTY_DATASET)


def get_uid_name(uid: str) -> str:
    """Return the standard's name for `uid`. The result never contains text from the sender."""
    parsed_uid = UID(uid, config.IGNORE)
    return parsed_uid.name.removesuffix(" Storage") if parsed_uid.keyword else "private or unknown"
