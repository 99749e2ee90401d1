"""Encode sequence items directly as Explicit VR Little Endian bytes (PS3.5 sections 7.1 and 7.5).

An SR's content tree and a Segmentation's functional groups have thousands of small elements.
Building and writing those as pydicom datasets takes longer than drawing all the images. pydicom
still supplies the dictionary, and writes the top-level dataset and the file.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import cache

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import ItemTag, Tag

from maculink.domain.findings import CodedConcept

type Item = bytes
"""One encoded sequence item, with its item tag and length."""
type Value = str | Sequence[Item] | Sequence[float]
"""Text for a string VR, items for SQ, and numbers for a binary VR."""

_NUMBER_FORMATS = {"US": "H", "UL": "I", "FL": "f", "AT": "H"}


def encode_item(**values: Value | None) -> Item:
    """Encode an item from DICOM keywords and their values. None omits an attribute.

    Text is encoded as UTF-8, so the enclosing dataset must declare ISO_IR 192. It is not validated.
    """
    elements = sorted(
        (*_look_up_attribute(keyword), value)
        for keyword, value in values.items()
        if value is not None
    )
    content = b"".join(_encode_element(*element) for element in elements)
    return struct.pack("<HHI", ItemTag.group, ItemTag.element, len(content)) + content


@cache
def encode_code_sequence(code: CodedConcept) -> tuple[Item]:
    """Return the value of a code sequence that holds `code`."""
    value, scheme, meaning = code
    return (encode_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning),)


def set_sequence(dataset: Dataset, keyword: str, items: Iterable[Item]) -> None:
    """Add encoded `items` to a dataset from `create_instance`, which writes them unparsed."""
    tag, content = Tag(keyword), b"".join(items)
    dataset[tag] = RawDataElement(tag, "SQ", len(content), content, 0, False, True)


@cache
def _look_up_attribute(keyword: str) -> tuple[tuple[int, int], str]:
    tag = Tag(keyword)
    return (tag.group, tag.element), str(dictionary_VR(tag))


def _encode_element(tag: tuple[int, int], vr: str, value: Value) -> bytes:
    if isinstance(value, str):
        content = value.encode("latin-1" if vr == "UI" else "utf-8", "replace")
        content += (b"\0" if vr == "UI" else b" ") * (len(content) % 2)
    elif vr == "SQ":
        content = b"".join(value)  # type: ignore[arg-type]
    else:
        content = struct.pack(f"<{len(value)}{_NUMBER_FORMATS[vr]}", *value)
    header_format = "<HH2s2xI" if vr in ("SQ", "UT") else "<HH2sH"
    return struct.pack(header_format, *tag, vr.encode(), len(content)) + content
