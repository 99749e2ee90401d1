"""A result is filed under the patient and the study that the device named."""

import logging
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset, FileMetaDataset, uid

from maculink.dicom.header import read_header
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.reports.builder import build_retraction
from tests.reports.factories import IDENTITY, REPORT_VERSION, StudyBuilder, read_dataset

NAMES = [
    ("ISO_IR 100", "Müller^Käthe", "Klinik Köln"),
    ("ISO_IR 192", "Nguyễn^Łucja", "Szpital Łódź"),
    ("GB18030", "Wang^XiaoDong=王^小东", "北京医院"),
    (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう", "東京病院"),
]


def build_photograph_report(identity):
    study = StudyBuilder()
    study.add_photograph()
    return study.build_report(identity)


def read_raw_value(file, keyword):
    return read_dataset(file).get_item(keyword).value.rstrip(b" \0")


@pytest.mark.parametrize(("character_set", "name", "issuer"), NAMES)
def test_identity_round_trips_from_any_character_set(tmp_path, character_set, name, issuer):
    source = Dataset()
    source.SpecificCharacterSet = character_set
    source.SOPClassUID, source.SOPInstanceUID = uid.OphthalmicTomographyImageStorage, "1.2.3"
    source.StudyInstanceUID, source.StudyID, source.AccessionNumber = "1.2.4", "no id", "A 17"
    source.PatientName = source.ReferringPhysicianName = name
    source.PatientID, source.IssuerOfPatientID, source.StudyDescription = (
        f"007 {issuer}",
        issuer,
        issuer,
    )
    source.PatientBirthDate, source.PatientSex = "19450302", "F"
    source.file_meta = FileMetaDataset()
    source.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    source.save_as(tmp_path / "source.dcm", enforce_file_format=True)
    identity = read_header(tmp_path / "source.dcm").study

    for file in (
        *build_photograph_report(identity),
        *build_retraction(identity, REPORT_VERSION, [], "wrong eye"),
    ):
        assert read_raw_value(file, "PatientName") == name.encode()
        assert read_raw_value(file, "IssuerOfPatientID") == issuer.encode()
        (tmp_path / "result.dcm").write_bytes(file.content)
        assert read_header(tmp_path / "result.dcm").study == identity


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0 "), min_size=1, max_size=80)


@settings(max_examples=25)
@given(name=TEXT | st.sampled_from(["A^B==", "A^^^^", "A\\B", "=山"]), patient_id=TEXT, other=TEXT)
def test_any_text_round_trips_byte_for_byte(name, patient_id, other):
    patient = PatientIdentity(patient_id, other, name, other, other)
    identity = StudyIdentity(other, patient, other, other, other, other, other, other)
    for file in build_retraction(identity, REPORT_VERSION, [], other):
        assert read_raw_value(file, "PatientName") == name.encode()
        assert read_raw_value(file, "PatientID") == patient_id.encode()
        assert read_raw_value(file, "IssuerOfPatientID") == other.encode()


@pytest.mark.filterwarnings("error")
def test_invalid_name_or_id_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    build_photograph_report(
        replace(IDENTITY, patient=PatientIdentity("SECRET" * 20, name="SECRET" * 20))
    )
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("source", "expected"),
    [("1945-01-02", "19450102"), ("1945.01.02", "19450102"), ("00000000", ""), ("01.02.1945", "")],
)
def test_date_is_normalised_or_empty(source, expected):
    result = read_dataset(
        build_photograph_report(
            replace(IDENTITY, patient=PatientIdentity(birth_date=source), date=source)
        )[0]
    )
    assert result.PatientBirthDate == result.StudyDate == expected


@pytest.mark.parametrize(
    ("source", "expected"), [("09:30:05", "093005"), ("0930", "0930"), ("9h", "")]
)
def test_time_is_normalised_or_empty(source, expected):
    assert (
        read_dataset(build_photograph_report(replace(IDENTITY, time=source))[0]).StudyTime
        == expected
    )


@pytest.mark.parametrize(("source", "expected"), [("U", ""), ("f", "F"), ("Male", "M"), ("O", "O")])
def test_unknown_sex_is_empty_not_other(source, expected):
    assert (
        read_dataset(
            build_photograph_report(replace(IDENTITY, patient=PatientIdentity(sex=source)))[0]
        ).PatientSex
        == expected
    )


def test_objects_share_generated_study_uid():
    (study_uid,) = {
        read_dataset(file).StudyInstanceUID for file in build_photograph_report(StudyIdentity(""))
    }
    assert study_uid.is_valid


def test_device_time_zone_offset_applies_to_content_time():
    dataset = read_dataset(build_photograph_report(replace(IDENTITY, timezone_offset="-0500"))[0])
    assert (dataset.TimezoneOffsetFromUTC, dataset.ContentTime) == ("-0500", "033105")
