"""The PDF, read back with Poppler."""

import re
import subprocess
from dataclasses import replace

import pytest

from maculink.domain.results import Eye, Urgency
from maculink.reports.builder import build_retraction
from maculink.reports.encapsulated_pdf import extract_pdf
from tests.reports.factories import (
    AREDS,
    IDENTITY,
    PATIENT,
    PRESENT,
    REPORT_VERSION,
    read_dataset,
    select_files,
)
from tests.support.external_tools import find_program


def extract_page_texts(file):
    command = [find_program("pdftotext"), "-raw", "-", "-"]
    result = subprocess.run(command, input=extract_pdf(file.content), capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode().split("\f")[:-1]


def add_full_eye(study, eye):
    study.add_measured_scan(eye, wet=[24], dry=[24])
    study.add_photograph(eye, amd=PRESENT, areds=AREDS)
    if eye:
        study.add_history(eye)


def test_pdf_has_every_word_of_summary_image_as_text(study, pages):
    for eye in Eye:
        add_full_eye(study, eye)
    texts = extract_page_texts(study.build_file("pdf"))
    assert set(" ".join(pages.summary).split()) <= set(" ".join(texts).split())
    assert "Fluid increased since 1 Dec 2025 (6 weeks)" in " ".join(texts)
    for number, text in enumerate(texts, start=1):
        assert all(part in text for part in ("Müller, Käthe", "4711", f"Page {number} of 2"))


def test_follow_up_oct_fits_one_page(study):
    study.add_measured_scan(wet=[24])
    study.add_history()
    file = study.build_file("pdf")
    assert len(extract_page_texts(file)) == 1
    assert extract_pdf(file.content).endswith(b"%%EOF\n")
    assert read_dataset(file).VerificationFlag == "UNVERIFIED"


def test_largest_summary_fits_two_pages(study):
    for eye in (*Eye, None):
        add_full_eye(study, eye)
        study.add_decision(Urgency.URGENT, eye, override_reason="a long reason " * 35)
    file = study.build_file("pdf")
    assert len(extract_page_texts(file)) == 2
    assert read_dataset(file).VerificationFlag == "VERIFIED"


@pytest.mark.parametrize(
    "name",
    [
        "O'Brien (Sr) \\ <b>&amp; %PDF",
        "Nguyễn^Łucja",
        "Yamada^Tarou=山田^太郎=やまだ^たろう",
        "王^小东",
        "김^민준",
        "𠮷田^花子",
        "สมชาย^ใจดี",
        "शर्मा^प्रिया",
        "Wolfeschlegelsteinhausenbergerdorff^Hubert^Blaine Charles David Earl Frederick",
    ],
)
def test_any_patient_name_is_kept_as_text(study, name):
    identity = replace(IDENTITY, patient=replace(PATIENT, name=name, id="北4711"))
    (text,) = extract_page_texts(study.build_file("pdf", identity))
    assert all(part in text for part in (*re.split("[=^]", name), "北4711"))


@pytest.mark.parametrize("name", ["כהן^דוד", "حداد^ليلى"])
def test_right_to_left_name_is_kept_as_text(study, name):
    identity = replace(IDENTITY, patient=replace(PATIENT, name=name))
    command = [find_program("pdftotext"), "-", "-"]
    pdf = extract_pdf(study.build_file("pdf", identity).content)
    text = subprocess.check_output(command, input=pdf).decode()
    assert all(part in text for part in name.split("^"))


def test_retraction_lists_pdf_and_segmentation(study):
    study.add_measured_scan(wet=[24])
    references = [file.reference for file in study.build_report()]
    retraction = build_retraction(IDENTITY, REPORT_VERSION, references, "wrong patient")
    (text,) = extract_page_texts(*select_files(retraction, "pdf"))
    assert "RETRACTED" in text
    assert "wrong patient" in text
    assert all(reference.series_instance_uid in text for reference in references)
