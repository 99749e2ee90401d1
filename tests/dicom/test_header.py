import struct
import tracemalloc
import zlib
from dataclasses import replace

import pytest
from pydicom import uid

from maculink.demo import datasets
from maculink.dicom import equipment, limits, parser
from maculink.dicom.header import read_header
from maculink.domain.results import Eye, GradeStatus
from maculink.imaging.loader import load_image
from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError
from tests.imaging.factories import (
    LOSSLESS_CONVERSIONS,
    STUDY,
    build_nested_sequence,
    build_opt,
    build_photo,
    convert_dicom,
    generate_bscans,
    insert_before_patient_elements,
    save_dicom,
    write_file,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def write_raw_patient_name(directory, character_set, name):
    """Replace the encoded bytes directly, so that pydicom cannot normalize them."""
    content = save_dicom(directory, build_opt()).read_bytes()
    for vr, old, new in (
        (b"CS", b"ISO_IR 100", character_set.encode()),
        (b"PN", b"Sample^Anna ", name),
    ):
        new += b" " * (len(new) % 2)
        content = content.replace(
            *(vr + struct.pack("<H", len(value)) + value for value in (old, new)), 1
        )
    return write_file(directory, content)


@pytest.mark.parametrize("syntax", ["implicit", "big-endian", "deflated", "undefined-lengths"])
def test_reads_identity_in_every_encoding(tmp_path, syntax):
    study = replace(STUDY, accession_number="A 7", referring_physician="Roe^J", description="Mäk")
    scan = datasets.build_spectralis_opt(generate_bscans(), study)
    header = read_header(convert_dicom(save_dicom(tmp_path, scan), LOSSLESS_CONVERSIONS[syntax]))
    assert (header.study, header.sop_instance_uid) == (study, scan.SOPInstanceUID)
    assert (header.sop_class_uid, header.is_own_result) == (scan.SOPClassUID, False)


@pytest.mark.parametrize(
    ("character_set", "raw", "name"),
    [
        ("ISO_IR 100", "Müller^Zoë".encode("latin-1"), "Müller^Zoë"),
        ("", "Müller^Zoë".encode("latin-1"), "Müller^Zoë"),
        ("ISO_IR 192", "Łęcka^Żofia=王^小东".encode(), "Łęcka^Żofia=王^小东"),
        ("GB18030", "Wang^X=王^小东".encode("gb18030"), "Wang^X=王^小东"),
        ("GB18030", "乗^𠀀".encode("gb18030"), "乗^𠀀"),  # The second byte is a backslash.
        (
            "\\ISO 2022 IR 87",
            "Yamada=山田^太郎=やまだ".encode("iso2022_jp"),
            "Yamada=山田^太郎=やまだ",
        ),
        ("ISO 2022 IR 13\\ISO 2022 IR 87", b"\xd4\xcf\xc0\xde=\x1b$B;3ED\x1b(J", "ﾔﾏﾀﾞ=山田"),
        ("\\ISO 2022 IR 149", b"Hong=\x1b$)C\xc8\xab^\x1b$)C\xb1\xe6\xb5\xbf", "Hong=홍^길동"),
        ("\\ISO 2022 IR 58", b"Zhang=\x1b$)A\xd5\xc5^\x1b$)A\xd0\xa1", "Zhang=张^小"),
        ("ISO IR 192", "Zoë".encode(), "Zoë"),
        ("iso_ir_144", "Иванов".encode("iso8859_5"), "Иванов"),
        ("UTF-8", "Zoë".encode(), "Zoë"),
        ("zlib", b"Zo\xeb", "Zoë"),
        ("ISO_IR 100", b"Two\\Names^^^", "Two\\Names^^^"),
    ],
)
def test_decodes_patient_name_exactly(tmp_path, character_set, raw, name):
    path = write_raw_patient_name(tmp_path, character_set, raw)
    assert read_header(path).study.patient.name == name
    assert load_image(path).metadata.eye is Eye.RIGHT


def test_preserves_invalid_values_without_logging(tmp_path, caplog, recwarn):
    invalid_values = {
        "StudyInstanceUID": "../1.02.x",
        "PatientBirthDate": "1945-01-01",
        "PatientID": "7" * 70,
    }
    path = save_dicom(tmp_path, build_opt(**invalid_values))
    caplog.clear()
    recwarn.clear()
    study = read_header(path).study
    load_image(path)
    assert (study.study_instance_uid, study.patient.birth_date, study.patient.id) == (
        *invalid_values.values(),
    )
    assert (caplog.text, recwarn.list) == ("", [])


def test_reads_identity_of_truncated_file(tmp_path):
    content = save_dicom(tmp_path, build_opt()).read_bytes()
    assert read_header(write_file(tmp_path, content[:2000])).study == STUDY


def test_rejects_file_without_study_uid(tmp_path):
    with pytest.raises(UnreadableImageError, match="no Study Instance UID"):
        read_header(save_dicom(tmp_path, build_opt(StudyInstanceUID=None)))
    with pytest.raises(UnreadableImageError, match="not DICOM"):
        read_header(write_file(tmp_path, b""))


@pytest.mark.parametrize("removed_keyword", [None, "Manufacturer", "ManufacturerModelName"])
def test_recognizes_own_result_by_either_attribute(tmp_path, removed_keyword):
    result = build_photo(SOPClassUID=uid.SecondaryCaptureImageStorage)
    equipment.set_equipment(result)
    if removed_keyword:
        delattr(result, removed_keyword)
    path = save_dicom(tmp_path, result)
    assert read_header(path).is_own_result
    assert "own results" in load_image(path, secondary_capture=True).reason


def test_never_classifies_oct_as_own_result(tmp_path):
    assert not read_header(
        save_dicom(tmp_path, build_opt(Manufacturer=equipment.MANUFACTURER))
    ).is_own_result


@pytest.mark.parametrize(("frames", "columns"), [(512, 512), (61, 1536), (97, 1024)])
def test_largest_real_scans_pass_limits(tmp_path, frames, columns):
    assert (
        limits.check_file_limits(
            save_dicom(tmp_path, build_opt(NumberOfFrames=frames, Rows=496, Columns=columns))
        )
        is None
    )


@pytest.mark.parametrize(
    ("dimensions", "expected_message"),
    [
        ({"NumberOfFrames": 1025}, "1,025 frames, over the limit of 1,024"),
        ({"Rows": 65535, "Columns": 65535}, "pixels in a frame, over the limit"),
        ({"NumberOfFrames": 1000, "Rows": 1000, "Columns": 1000}, "decoded samples"),
    ],
)
def test_rejects_oversized_dimensions_from_header(tmp_path, dimensions, expected_message):
    path = save_dicom(tmp_path, build_opt(**dimensions))
    with pytest.raises(ImageTooLargeError, match=expected_message):
        limits.check_file_limits(path)
    rejection = load_image(path)
    assert (rejection.status, rejection.metadata.eye) == (GradeStatus.FAILED, Eye.RIGHT)
    assert expected_message in rejection.reason


def test_rejects_oversized_file(tmp_path):
    path = save_dicom(tmp_path, build_opt())
    with path.open("r+b") as file:
        file.truncate(limits.MAX_OBJECT_BYTES + 1)
    with pytest.raises(ImageTooLargeError, match="1024 MiB"):
        limits.check_file_limits(path)
    assert "1024 MiB" in load_image(path).reason


def test_enforces_sequence_depth_limit(tmp_path):
    path = save_dicom(tmp_path, build_opt())
    assert (
        len(
            load_image(
                insert_before_patient_elements(path, build_nested_sequence(parser.MAX_DEPTH))
            ).pixels
        )
        == 3
    )
    for depth in (parser.MAX_DEPTH + 1, 5000):
        nested_path = insert_before_patient_elements(path, build_nested_sequence(depth))
        assert read_header(nested_path).study == STUDY
        with pytest.raises(ImageTooLargeError, match="nest deeper"):
            limits.check_file_limits(nested_path)
        assert (load_image(nested_path).status, "deeper" in load_image(nested_path).reason) == (
            GradeStatus.FAILED,
            True,
        )


def test_enforces_element_count_limit(tmp_path):
    empty = struct.pack("<HH2sH", 9, 0x1000, b"LO", 0)
    path = insert_before_patient_elements(
        save_dicom(tmp_path, build_opt()), empty * parser.MAX_ELEMENTS
    )
    assert "200,000 elements" in load_image(path).reason


def test_deflate_bomb_is_rejected_in_bounded_memory(tmp_path, monkeypatch):
    scan = build_opt()
    scan.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    content = save_dicom(tmp_path, scan).read_bytes()
    start = 144 + struct.unpack_from("<L", content, 140)[0]
    body = zlib.decompress(content[start:], -15) + bytes(48 << 20)
    bomb = write_file(tmp_path, content[:start] + zlib.compress(body, 1, -15))
    tracemalloc.start()
    study = read_header(bomb).study
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert study == STUDY
    assert peak < 16 << 20
    monkeypatch.setattr("maculink.dicom.parser.MAX_INFLATED_BYTES", 32 << 20)
    rejection = load_image(bomb)
    assert (rejection.status, rejection.metadata.eye) == (GradeStatus.FAILED, Eye.RIGHT)
    assert "inflates to over the limit" in rejection.reason
