import json
import os
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

from maculink.cli import app
from maculink.demo import datasets, synthetic_oct
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.results import Eye
from maculink.grading.graders import OctInstanceGrader
from maculink.grading.warm_up import load_sample_photograph
from maculink_models.errors import MaculinkError
from maculink_models.types import FluidLabel
from tests.imaging.factories import STUDY, build_opt, save_dicom, set_attributes
from tests.imaging.heidelberg_exports import (
    EXPORT_WRITERS,
    build_e2e_records,
    compose_export,
    write_e2e_records,
)

KEYS = ["path", "kind", "eye", "status", "reason", "urgency", "areds_step", "findings"]
KEYS += ["measurements", "measurement_withheld_reason", "urgency_reason"]


def run_grade(*arguments):
    return CliRunner().invoke(app, ["grade", *map(str, arguments)], catch_exceptions=False)


def run_grade_json(*arguments):
    return [json.loads(line) for line in run_grade("--json", *arguments).stdout.splitlines()]


def summarize_line(line):
    return line["kind"], line["eye"], line["status"], line["urgency"]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("export")
    (input_directory / "b").mkdir()
    other_study = datasets.create_study()
    wet = datasets.save_dataset(
        build_opt(synthetic_oct.generate_bscan("fluid")), input_directory / "a.dcm"
    )
    datasets.save_dataset(
        datasets.build_photograph(load_sample_photograph(), other_study, Eye.LEFT),
        input_directory / "b" / "IM1",
    )
    datasets.save_dataset(
        datasets.build_spectralis_localizer(synthetic_oct.generate_localizer(), STUDY),
        input_directory / "c.dcm",
    )
    (input_directory / "d.dcm").write_bytes(wet.read_bytes()[:-999])
    (input_directory / "e [red].txt").write_text("notes")
    (input_directory / "loop").symlink_to(input_directory)
    os.mkfifo(input_directory / "pipe")
    return input_directory


@pytest.fixture(scope="module")
def png(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "scan.png"
    Image.fromarray(synthetic_oct.generate_bscan("drusen")).save(path)
    return path


def test_json_has_one_line_per_file_in_order(input_directory):
    lines = run_grade_json(input_directory)
    names = ["a.dcm", "b/IM1", "c.dcm", "d.dcm", "e [red].txt"]
    assert [line["path"] for line in lines] == [str(input_directory / name) for name in names]
    assert [list(line) for line in lines] == [KEYS] * 5
    assert [summarize_line(line) for line in lines] == [
        ("oct", "R", "graded", "urgent"),
        ("fundus", "L", "graded", "none"),
        (None, "R", "skipped", None),
        ("oct", "R", "failed", "review"),
        (None, None, "skipped", None),
    ]
    assert [bool(line["reason"]) for line in lines] == [False, False, True, True, True]
    assert list(lines[0]["findings"]) == ["amd", "fluid", "wet_amd", "other_disease"]
    assert list(lines[1]["findings"]) == ["amd", "wet_amd", "other_disease"]
    assert list(lines[0]["findings"]["fluid"]) == ["present", "probability"]


def test_table_shows_findings_and_disclaimer(input_directory):
    table = run_grade(input_directory).stdout
    for expected_text in (
        "fluid on OCT",
        "e [red].txt",
        "failed: the file is cut short",
        "machine",
    ):
        assert expected_text in table
    assert "1 urgent, 1 review, 1 none, 2 skipped" in table


def test_files_of_one_volume_share_result(tmp_path):
    lines = build_raster_lines(5)
    scan = datasets.build_spectralis_opt(
        synthetic_oct.generate_volume("fluid", lines=lines), STUDY, lines=lines
    )
    for instance in datasets.split_into_instances(scan):
        save_dicom(tmp_path, instance)
    assert [line["urgency"] for line in run_grade_json(tmp_path)] == ["urgent"] * 5


def test_copies_with_one_uid_are_graded_separately(tmp_path):
    scan = build_opt(synthetic_oct.generate_bscan())
    first = save_dicom(tmp_path, scan)
    unchecked = save_dicom(tmp_path, set_attributes(scan, Manufacturer="Other"))
    assert [line["urgency"] for line in run_grade_json(first, first, unchecked)] == [
        "none",
        "none",
        "review",
    ]


def test_image_file_needs_no_laterality(png):
    assert summarize_line(*run_grade_json(png, "--as", "oct")) == ("oct", None, "graded", "routine")
    assert summarize_line(*run_grade_json(png, "--as", "oct", "--eye", "os")) == (
        "oct",
        "L",
        "graded",
        "routine",
    )


def test_dicom_without_laterality_is_review(tmp_path):
    path = save_dicom(
        tmp_path, datasets.build_spectralis_opt(synthetic_oct.generate_bscan(), STUDY, None)
    )
    assert summarize_line(*run_grade_json(path)) == ("oct", None, "graded", "review")


def test_out_writes_one_report_per_study(input_directory, png, tmp_path):
    run_grade(input_directory, png, "--as", "oct", "--out", tmp_path / "new")
    results = [pydicom.dcmread(path) for path in (tmp_path / "new").iterdir()]
    studies = [result.StudyInstanceUID for result in results if result.Modality == "SR"]
    assert len(set(studies)) == len(studies) == 3
    for role in ("summary", "pdf", "heatmap"):
        assert len(list((tmp_path / "new").glob(f"*-{role}-*"))) == 3
    assert STUDY.study_instance_uid in studies
    assert {line["status"] for line in run_grade_json(tmp_path / "new")} == {"skipped"}


def test_model_error_fails_only_that_file(input_directory, monkeypatch):
    monkeypatch.setattr(OctInstanceGrader, "grade", lambda *_: 1 / 0)
    lines = run_grade_json(input_directory / "a.dcm", input_directory / "b")
    assert [line["status"] for line in lines] == ["failed", "graded"]


def test_config_uses_site_copy_of_bundles(png, tmp_path):
    (tmp_path / "site.toml").write_text('data_dir = "data"')
    options = ("--as", "oct", "--config", tmp_path / "site.toml")
    assert run_grade_json(png, *options) == run_grade_json(
        png, "--as", "oct", "--bundle", "oct-default"
    )
    assert len(list((tmp_path / "data" / "bundles").iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--eye R", "--eye goes with --as"),
        ("--as oct --eye both", "R or L"),
        ("--as fundus --scan-width-mm 6", "goes with --as oct"),
        ("--as oct --scan-width-mm 6000", "from 2 to 20"),
        ("--bundle nowhere", "not a bundle"),
        ("--bundle oct-default --bundle oct-default", "once at most"),
        ("--device tpu", "Unknown device"),
    ],
)
def test_invalid_option_is_named(png, options, message):
    with pytest.raises(MaculinkError, match=message):
        run_grade(png, *options.split())


def test_invalid_path_fails_before_grading(png, tmp_path):
    with pytest.raises(MaculinkError, match=r"nowhere\.dcm does not exist"):
        run_grade(png, tmp_path / "nowhere.dcm")
    with pytest.raises(MaculinkError, match="no files in the directory"):
        run_grade(tmp_path)


def test_cpu_grading_is_quiet_without_torch(input_directory):
    script = (
        "import sys; from maculink.cli import app; app(standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "grade", "--json", "--device", "cpu", input_directory]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr, len(process.stdout.splitlines())) == (0, "", 5)


@pytest.fixture(scope="module")
def wet_scan():
    lines = build_raster_lines(3, height_mm=0.4)
    return synthetic_oct.generate_volume("fluid", lines=lines), lines


@pytest.mark.parametrize("export_format", EXPORT_WRITERS)
def test_heidelberg_export_has_result_of_same_scan_as_dicom(tmp_path, wet_scan, export_format):
    bscans, lines = wet_scan
    dicom_path = save_dicom(tmp_path, datasets.build_spectralis_opt(bscans, STUDY, lines=lines))
    (directory := tmp_path / "export").mkdir()
    EXPORT_WRITERS[export_format](directory / f"scan.{export_format}", bscans, lines)
    expected, actual = run_grade_json(dicom_path, directory)
    assert summarize_line(actual) == summarize_line(expected) == ("oct", "R", "graded", "urgent")
    for key, finding in expected["findings"].items():
        assert actual["findings"][key] == pytest.approx(finding, abs=1e-3)


def test_e2e_gives_line_and_report_per_scan(tmp_path, wet_scan):
    records = [
        *build_e2e_records(*wet_scan, eye="OS", series_id=1),
        *build_e2e_records(*wet_scan, pattern=2, series_id=2),
    ]
    path = write_e2e_records(tmp_path / "visit.e2e", records)
    lines = run_grade_json(path, "--out", tmp_path / "reports")
    assert [(line["series"], line["eye"], line["urgency"]) for line in lines] == [
        ("1", "L", "urgent"),
        ("2", "R", None),
    ]
    assert len(list((tmp_path / "reports").glob("visit-sr-*"))) == 1


def read_mask_pages(path):
    with Image.open(path) as image:
        assert image.mode == "L"
        return np.stack([np.asarray(page) for page in ImageSequence.Iterator(image)])


def test_masks_match_inputs_and_reported_areas(tmp_path, wet_scan):
    bscans, lines = wet_scan
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    scan = datasets.build_spectralis_opt(bscans, STUDY, lines=lines)
    datasets.save_dataset(scan, tmp_path / "a" / "scan.dcm")
    Image.fromarray(compose_export(bscans[1])).save(tmp_path / "b" / "scan.png")
    options = ("--as", "oct", "--masks", tmp_path / "masks")
    volume, export = run_grade_json(tmp_path / "a", tmp_path / "b", *options)

    volume_masks = read_mask_pages(tmp_path / "masks" / "scan.tif")
    assert volume_masks.shape == bscans.shape
    pixel_mm2 = datasets.AXIAL_MM * 5.9 / 512
    for label in FluidLabel:
        area_mm2 = (volume_masks == label).sum(axis=(1, 2)).max() * pixel_mm2
        expected_mm2 = volume["measurements"][f"{label.name.lower()}_mm2"]
        assert area_mm2 == pytest.approx(expected_mm2, rel=0.1, abs=0.005)
    assert volume["measurements"]["srf_nl"] > 0

    assert export["mask"] == str(tmp_path / "masks" / "scan-2.tif")
    [export_mask] = read_mask_pages(export["mask"])
    assert export_mask.shape == (596, 1008)
    assert np.array_equal(export_mask[:496, 496:], volume_masks[1])
    assert export["measurements"]["srf_nl"] is None


def test_masks_are_refused_before_grading(png, tmp_path):
    with pytest.raises(MaculinkError, match="segments fluid"):
        run_grade(png, "--masks", tmp_path, "--bundle", "oct-motozawa")
    Image.open(png).save(tmp_path / "scan.tif")
    with pytest.raises(MaculinkError, match="could overwrite the input"):
        run_grade(tmp_path / "scan.tif", "--masks", tmp_path)
