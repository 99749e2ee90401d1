"""Locates the elements of a DICOM file in bounded time and memory; pydicom converts the values.

`pydicom.dcmread` has no limit on the inflated size, the nesting depth or the element count, so it
is unsuitable for untrusted input.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.charset import default_encoding
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, STANDARD_VR

from maculink.dicom.attributes import get_text
from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError

MAX_DEPTH = 32
MAX_ELEMENTS = 200_000
MAX_INFLATED_BYTES = 512 << 20

_MAX_LEADING_BYTES = 4 << 20
"""The inflation limit of `parse_leading_elements`, and the maximum length of a retained value."""
_META_TAGS, _PIXEL_DATA_TAG = range(0x00020000, 0x00030000), 0x7FE00010
_ITEM_TAG, _DELIMITER_TAGS, _UNDEFINED_LENGTH = 0xFFFEE000, (0xFFFEE00D, 0xFFFEE0DD), 0xFFFFFFFF
_VRS = {vr.encode(): str(vr.value) for vr in STANDARD_VR}
_SEQUENCE_TAGS = {tag for tag in keyword_dict.values() if dictionary_VR(tag) == "SQ"}
_TRUNCATED = "the file is cut short or damaged"


@dataclass(frozen=True)
class DicomFile:
    """A parsed file. If `error` is set, it holds the elements that precede the error."""

    meta: Dataset
    dataset: Dataset
    """The public elements that precede Pixel Data."""
    pixel_data: memoryview | None = None
    error: UnreadableImageError | None = None

    @property
    def transfer_syntax_uid(self) -> str:
        return get_text(self.meta, "TransferSyntaxUID") or uid.ImplicitVRLittleEndian

    @property
    def sop_class_uid(self) -> str:
        return get_text(self.dataset, "SOPClassUID") or get_text(
            self.meta, "MediaStorageSOPClassUID"
        )

    @property
    def sop_instance_uid(self) -> str:
        return get_text(self.dataset, "SOPInstanceUID") or get_text(
            self.meta, "MediaStorageSOPInstanceUID"
        )


def is_dicom(path: Path) -> bool:
    """Return whether `path` starts like a DICOM file, with or without a preamble."""
    with path.open("rb") as file:
        return _find_first_element(file.read(132)) is not None


def parse_file(path: Path) -> DicomFile:
    """Parse up to the end of Pixel Data, which is memory-mapped and not read until it is used."""
    return _parse_elements(path, _PIXEL_DATA_TAG, MAX_INFLATED_BYTES, MAX_DEPTH)


def parse_leading_elements(
    source: Path | bytes, last_tag: int, max_depth: int = MAX_DEPTH
) -> DicomFile:
    """Parse the top-level elements up to and including `last_tag`."""
    return _parse_elements(source, last_tag, _MAX_LEADING_BYTES, max_depth)


def _find_first_element(start: bytes) -> int | None:
    if start[128:132] == b"DICM":
        return 132
    # Old archives write no preamble, and begin with a low element of group 2 or 8.
    return 0 if start[:2] in (b"\x02\0", b"\x08\0") and start[3:4] == b"\0" else None


def _map_content(source: Path | bytes) -> memoryview:
    if isinstance(source, bytes):
        return memoryview(source)
    with source.open("rb") as file:
        is_empty = not file.read(1)  # an empty file cannot be mapped
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _parse_elements(
    source: Path | bytes, last_tag: int, max_inflated: int, max_depth: int
) -> DicomFile:
    meta, dataset, pixel_data = Dataset(), Dataset(), None
    parse_error: UnreadableImageError | None = None
    data = _map_content(source)
    if (offset := _find_first_element(bytes(data[:132]))) is None:
        return DicomFile(meta, dataset, error=UnreadableImageError("the file is not DICOM"))
    data = data[offset:]
    try:
        offset = 0
        for tag, vr, start, offset in _iter_elements(data, _META_TAGS, True, max_depth):
            _add_element(meta, tag, vr, data[start:offset], True)
        data, syntax = data[offset:], get_text(meta, "TransferSyntaxUID")
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            data = _inflate_data(data, max_inflated)
            if last_tag == _PIXEL_DATA_TAG and len(data) == max_inflated:
                parse_error = ImageTooLargeError(
                    f"the file inflates to over the limit of {max_inflated >> 20} MiB"
                )
        is_little_endian = syntax != uid.ExplicitVRBigEndian
        # `attributes.get_text` decodes text, so pydicom never sees an invalid character set.
        dataset.set_original_encoding(False, is_little_endian, default_encoding)
        for tag, vr, start, end in _iter_elements(
            data, range(last_tag + 1), is_little_endian, max_depth
        ):
            if tag == _PIXEL_DATA_TAG:
                pixel_data = data[start:end]
            else:
                _add_element(dataset, tag, vr, data[start:end], is_little_endian)
    except UnreadableImageError as error:
        parse_error = parse_error or error.with_traceback(None)
    return DicomFile(meta, dataset, pixel_data, parse_error)


def _add_element(
    dataset: Dataset, tag: int, vr: str | None, value: memoryview, is_little_endian: bool
) -> None:
    if tag >> 16 & 1 or (len(value) > _MAX_LEADING_BYTES and tag not in _SEQUENCE_TAGS):
        return
    # Routers forward unknown elements as UN, whose content is implicit VR (PS3.5 6.2.2).
    vr = None if vr == "UN" else vr
    key = BaseTag(tag)
    dataset[key] = RawDataElement(
        key, vr, len(value), bytes(value), 0, vr is None, is_little_endian
    )


def _inflate_data(data: memoryview, limit: int) -> memoryview:
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
    try:
        for start in range(0, len(data), 1 << 14):
            inflated += inflater.decompress(data[start : start + (1 << 14)], limit - len(inflated))
            if inflater.eof or len(inflated) == limit:
                break
    except zlib.error:
        raise UnreadableImageError("the deflated data is damaged") from None
    return memoryview(inflated)


def _iter_elements(
    data: memoryview, tags: range, is_little_endian: bool, max_depth: int
) -> Iterator[tuple[int, str | None, int, int]]:
    """Yield the tag, VR, start and end of each top-level value, after validating its items."""
    byte_order = "<" if is_little_endian else ">"
    tag_and_vr, long_length = struct.Struct(f"{byte_order}HH2sH"), struct.Struct(f"{byte_order}L")
    # Writers often declare the wrong transfer syntax, so detect explicit VR from the data.
    is_explicit_vr = bytes(data[4:6]) in _VRS
    open_ends: list[int | None] = []
    top_level: tuple[int, str | None, int] = (0, None, 0)
    offset, size, in_fragments = 0, len(data), False
    for _ in range(MAX_ELEMENTS):
        if offset == size and not open_ends:
            return
        if offset + 8 > size:
            raise UnreadableImageError(_TRUNCATED)
        group, element, vr_bytes, length = tag_and_vr.unpack_from(data, offset)
        tag = group << 16 | element
        if not open_ends and tag not in tags:
            return
        vr = _VRS.get(vr_bytes) if is_explicit_vr and group != 0xFFFE else None
        if vr is None or vr in EXPLICIT_VR_LENGTH_32:
            offset += 4 if vr else 0
            length = long_length.unpack_from(data, offset + 4)[0] if offset + 8 <= size else size
        offset += 8
        if not open_ends:
            top_level = (tag, vr, offset)
        is_delimiter = tag in _DELIMITER_TAGS
        if is_delimiter:
            if not open_ends or open_ends.pop() is not None:
                raise UnreadableImageError(_TRUNCATED)
            in_fragments = False
        elif length == _UNDEFINED_LENGTH:
            open_ends.append(None)
            in_fragments = tag == _PIXEL_DATA_TAG or vr in ("OB", "OW")
        elif offset + length > size:
            raise UnreadableImageError(_TRUNCATED)
        elif vr == "SQ" or tag in _SEQUENCE_TAGS or (tag == _ITEM_TAG and not in_fragments):
            open_ends.append(offset + length)
        else:
            offset += length
        if len(open_ends) > 2 * max_depth:
            raise ImageTooLargeError(f"the sequences nest deeper than the limit of {max_depth}")
        while open_ends and open_ends[-1] == offset:
            open_ends.pop()
            is_delimiter = False
        if not open_ends:
            yield *top_level, offset - 8 if is_delimiter else offset
            if top_level[0] == tags[-1]:
                return
    raise ImageTooLargeError(f"the header has over the limit of {MAX_ELEMENTS:,} elements")
