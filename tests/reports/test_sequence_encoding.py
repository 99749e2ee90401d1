"""The sequence encoder gives the bytes that pydicom would."""

from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_sequence_item

from maculink.reports.sequence_encoding import encode_item


@settings(max_examples=30)
@given(
    text=st.text(st.characters(codec="utf-8")),
    uid=st.from_regex(r"1\.2\.[1-9][0-9]{0,9}", fullmatch=True),
    number=st.integers(0, 65535),
    coordinates=st.lists(st.floats(0, 4096, width=32), min_size=2, max_size=6),
)
def test_item_equals_pydicom_encoding(text, uid, number, coordinates):
    child, dataset = Dataset(), Dataset()
    child.TextValue, child.UID, child.SegmentNumber = text, uid, number
    dataset.ContentSequence, dataset.ConceptCodeSequence = [child, child], []
    dataset.GraphicData, dataset.DimensionIndexValues = coordinates, [number, 1]
    dataset.ValueType, dataset.DimensionIndexPointer = "NUM", (0x0062, 0x000B)
    expected = DicomBytesIO()
    expected.is_little_endian, expected.is_implicit_VR = True, False
    write_sequence_item(expected, dataset, ["UTF8"])

    encoded_child = encode_item(UID=uid, TextValue=text, SegmentNumber=[number])
    actual = encode_item(
        ValueType="NUM",
        GraphicData=coordinates,
        DimensionIndexValues=[number, 1],
        DimensionIndexPointer=(0x0062, 0x000B),
        ContentSequence=[encoded_child] * 2,
        ConceptCodeSequence=[],
        PersonName=None,
    )
    assert actual == expected.getvalue()
