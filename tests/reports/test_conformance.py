"""Other implementations accept the objects: dicom3tools, DCMTK, dcmjs and Orthanc."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from maculink.demo.scan_patterns import build_radial_lines
from maculink.dicom.header import read_header
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye, GradeStatus, Outcome, TriageReason, Urgency
from maculink.reports.builder import build_retraction
from maculink.reports.encapsulated_pdf import extract_pdf
from maculink.reports.secondary_capture import split_into_single_frames
from maculink.reports.sop_instance import encode_report_file
from maculink.reports.types import ReportVersion
from maculink_models.types import Kind, ScanPattern
from tests.reports.factories import (
    AREDS,
    IDENTITY,
    PATIENT,
    PRESENT,
    REPORT_VERSION,
    StudyBuilder,
    read_dataset,
    select_files,
)
from tests.support.external_tools import find_program

DCMJS_DIRECTORY = Path(__file__).with_name("dcmjs")
IOD_NAMES = {
    "sr": {"ComprehensiveSR"},
    "summary": {"SCImage"},
    "pdf": {"EncapsulatedPDF"},
    "heatmap": {"SCImage", "MultiframeTrueColorSCImage"},
    "segmentation": {"Segmentation"},
}


def add_both_eyes(study):
    study.add_measured_scan(wet=[23, 24], dry=[24])
    study.add_history()
    study.add_photograph(amd=PRESENT, wet_amd=PRESENT, no_step="wet AMD is suspected")
    study.add_scan(Eye.LEFT, 6, dry=[1, 2], lines=build_radial_lines(6))
    study.replace_last(pattern=ScanPattern.RADIAL)
    study.add_photograph(Eye.LEFT, amd=PRESENT, areds=AREDS)


def add_verified_eye(study):
    study.add_measured_scan(count=1, wet=[0])
    study.add_decision(
        Urgency.ROUTINE,
        clinician="Dr\\Müller=^" + "é" * 70,
        outcome=Outcome.MONITOR,
        corrected_findings={"fluid": False},
        override_reason="first line\r\nsecond\x00line",
    )


def add_malformed_sources(study):
    study.add_ungraded(GradeStatus.UNGRADABLE, "blank", sop_instance_uid="1.2.03.4")
    for uids in (
        {"series_instance_uid": "../no uid"},
        {"sop_class_uid": "", "sop_instance_uid": "1." + "2" * 70},
        {"sop_class_uid": "1.3.6.1.4.1.33437.11.10.240.10"},
    ):
        study.add_ungraded(GradeStatus.FAILED, "truncated", **uids)


def add_unreadable_images(study):
    study.add_measured_scan(wet=[3, 4])
    study.add_photograph()
    study.pixels.clear()
    study.heatmaps.clear()


STUDIES = {
    "both eyes": add_both_eyes,
    "verified": add_verified_eye,
    "line scan": lambda s: s.add_scan(count=1, wet=[0], localizer=False, lines=()),
    "not assessed": lambda s: s.add_scan(fluid=None),
    "ungradable": lambda s: s.add_ungraded(GradeStatus.UNGRADABLE, "too dark", Kind.FUNDUS),
    "failed": lambda s: s.add_ungraded(
        GradeStatus.FAILED, "bad\x00byte\\\t\udcff 山" * 90, None, None
    ),
    "skipped only": lambda s: s.add_ungraded(GradeStatus.SKIPPED, "a PDF", None, None),
    "localizer only": lambda s: s.add_localizer(),
    "unknown eye": lambda s: s.add_measured_scan(None, wet=[1, 2]),
    "empty": lambda s: setattr(s, "reasons", (TriageReason(Urgency.REVIEW, "no_image", "none"),)),
    "malformed source UIDs": add_malformed_sources,
    "unreadable images": add_unreadable_images,
}
IDENTITIES = {
    "blank": StudyIdentity(""),
    "zeros": replace(
        IDENTITY, patient=PatientIdentity(birth_date="00000000", sex="U"), date="00000000"
    ),
    "separators": replace(IDENTITY, date="2026.01.12", time="09:30:00.5", timezone_offset="-0500"),
    "invalid": replace(IDENTITY, date="20261345", time="256100", timezone_offset="CET"),
    "long in UTF-8": replace(IDENTITY, description="ä" * 64),
    "Japanese": replace(IDENTITY, patient=replace(PATIENT, name="Yamada^Tarou=山田^太郎=やまだ")),
}


def run_program(name, *arguments):
    command = [find_program(name), *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def write_files(files, directory):
    paths = [directory / f"{index}.dcm" for index in range(len(files))]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file.content)
    return paths


def list_validation_errors(files, directory):
    errors = []
    for path, file in zip(write_files(files, directory), files, strict=True):
        assert read_header(path).is_own_result
        lines = run_program("dciodvfy", path).stderr.splitlines()
        assert IOD_NAMES[file.role] & set(lines)
        errors += [line for line in lines if "Error" in line]
        if file.role == "sr":
            dump = run_program("dsrdump", path)
            assert dump.returncode == 0, dump.stderr
            assert '"Urgency"' in dump.stdout
    return errors


@pytest.mark.parametrize("name", STUDIES)
def test_objects_are_valid_and_recognised_as_own(study, name, tmp_path):
    STUDIES[name](study)
    assert list_validation_errors(study.build_report(), tmp_path) == []


@pytest.mark.parametrize("name", IDENTITIES)
def test_irregular_header_gives_valid_objects(study, name, tmp_path):
    study.add_photograph()
    assert list_validation_errors(study.build_report(IDENTITIES[name]), tmp_path) == []


def test_malformed_study_uid_is_kept_and_is_only_error(study, tmp_path):
    study.add_photograph()
    files = study.build_report(replace(IDENTITY, study_instance_uid="1.2.03.4"))
    assert all(b"1.2.03.4" in file.content for file in files)
    errors = [e for e in list_validation_errors(files, tmp_path) if "Study Instance UID" not in e]
    assert [error for error in errors if "contains invalid data values" not in error] == []


def test_replacement_retraction_and_single_frames_are_valid(study, tmp_path):
    study.add_scan(wet=[23, 24])
    first = study.build_report()
    version = ReportVersion(2, REPORT_VERSION.created_at, first[0].reference)
    retraction = build_retraction(IDENTITY, version, [f.reference for f in first], "wrong eye")
    frames = split_into_single_frames(read_dataset(first[-1]))
    files = [
        *study.build_report(report_version=version),
        *retraction,
        *(encode_report_file("heatmap", frame) for frame in frames),
    ]
    assert list_validation_errors(files, tmp_path) == []


def test_objects_agree_on_patient_study_and_series(study, tmp_path):
    add_both_eyes(study)
    result = run_program("dcentvfy", *write_files(study.build_report(), tmp_path))
    assert result.returncode == 0
    assert "Error" not in result.stderr


def test_dcmjs_finds_what_ohif_needs(tmp_path):
    if not (DCMJS_DIRECTORY / "node_modules").is_dir():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"dcmjs is not installed: run `npm ci` in {DCMJS_DIRECTORY}")
    names = ["both eyes", "verified", "ungradable", "malformed source UIDs", "empty"]
    studies = {name: StudyBuilder() for name in names}
    for name, study in studies.items():
        STUDIES[name](study)
    files = [study.build_file("sr") for study in studies.values()]
    files.append(build_retraction(IDENTITY, REPORT_VERSION, [files[0].reference], "wrong eye")[0])
    result = run_program("node", DCMJS_DIRECTORY / "read_reports.js", *write_files(files, tmp_path))
    assert result.returncode == 0, result.stderr
    reports = json.loads(result.stdout)
    assert [report["viewport"] for report in reports] == ["measurements"] * 3 + ["text"] * 3
    assert all("Urgency" in report["names"] for report in reports[3:])
    groups = reports[0]["groups"]
    graded = [a for a in studies["both eyes"].acquisitions if a.status is GradeStatus.GRADED]
    assert [g["instanceUid"] for g in groups] == [a.metadata.sop_instance_uid for a in graded]
    assert [group["frameNumber"] for group in groups] == [24, 1, 2, 1]
    assert len({group["trackingUid"] for group in groups}) == 4
    assert groups[0]["graphicData"] == [0, 0, 512, 0, 512, 496, 0, 496, 0, 0]
    assert groups[0]["values"].items() >= {"SRF_VOLUME": "112.5 nL", "57109-1": "319 um"}.items()


def test_orthanc_stores_report_and_serves_its_pdf(study, orthanc):
    study.add_measured_scan(wet=[24])
    files = study.build_report()
    responses = [orthanc.http.post("/instances", content=file.content) for file in files]
    stored = {f.role: r.raise_for_status().json() for f, r in zip(files, responses, strict=True)}
    assert len({instance["ParentStudy"] for instance in stored.values()}) == 1
    pdf = orthanc.http.get(f"/instances/{stored['pdf']['ID']}/pdf").raise_for_status().content
    assert pdf.rstrip(b"\0") == extract_pdf(select_files(files, "pdf")[0].content)
    tags = orthanc.http.get(f"/instances/{stored['sr']['ID']}/simplified-tags").json()
    assert tags["ContentSequence"][-1]["ConceptNameCodeSequence"][0]["CodeValue"] == "126010"
