import csv
import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from maculink.cli import app
from maculink.db.models.studies import Study
from maculink.demo import datasets
from maculink.domain.results import Eye
from maculink.quality.training_manifest import assign_split
from maculink_models.errors import MaculinkError
from maculink_models.training.manifest import BINARY_GRADES, read_manifest
from maculink_models.types import Kind
from tests.quality import helpers
from tests.support import factories
from tests.support.job_runner import make_synthetic_scan, run_queued_jobs, spool_dataset


@pytest.fixture(autouse=True)
def _use_site(site, tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(f'data_dir = "{site.data_directory.root}"')
    monkeypatch.setenv("MACULINK_CONFIG", str(tmp_path / "site.toml"))
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def evaluate_labels(tmp_path, *arguments):
    """Return the misses, and {(task, device): (true positives, positives)}."""
    run_command("evaluate", "labels.csv", *arguments)
    figures = json.loads((tmp_path / "maculink-evaluation/figures.json").read_text())
    sensitivities = {
        (row["task"], row["device"]): (rate["count"], rate["total"])
        for row in figures["agreement"]
        if (rate := row["sensitivity"])
    }
    return figures["misses"], sensitivities


def save_scan(path, condition, eye=Eye.RIGHT):
    path.parent.mkdir(exist_ok=True)
    dataset = make_synthetic_scan(datasets.create_study(), condition, eye)
    datasets.save_dataset(dataset, path)
    return dataset


def test_evaluates_whole_volumes_and_directories_by_device(tmp_path):
    save_scan(tmp_path / "dry.dcm", "normal")
    save_scan(tmp_path / "both/right.dcm", "normal")
    save_scan(tmp_path / "both/left.dcm", "fluid", Eye.LEFT)
    (tmp_path / "labels.csv").write_text(
        "Path;Patient;Split;Eye;Fluid\n"
        "dry.dcm;a;test;;yes\nboth;b;test;OS;1\nboth;b;test;right;0\ndry.dcm;c;train;;1\n"
    )
    misses, sensitivities = evaluate_labels(tmp_path, "--bundle", "oct-default")
    assert [miss["row"] for miss in misses] == ["labels.csv, row 2"]
    assert sensitivities["fluid", "Heidelberg Engineering Spectralis (OCT)"] == (1, 2)


def test_rows_of_one_eye_are_triaged_together(tmp_path):
    for condition in ("normal", "fluid"):
        bscan = save_scan(tmp_path / "scan.dcm", condition).pixel_array[0]
        Image.fromarray(bscan).save(tmp_path / f"{condition}.png")
    (tmp_path / "labels.csv").write_text(
        "path,patient,eye,urgency,scan_width_mm\n"
        "normal.png,a,R,urgent,5.9\nfluid.png,a,R,urgent,5.9\n"
    )
    misses, sensitivities = evaluate_labels(tmp_path)
    assert (misses, sensitivities["urgent", "All devices"]) == ([], (1, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,fluid\nboth,1", "row 2: the images show both eyes"),
        ("path,eye,fluid\nboth/left.dcm,R,1", "row 2: eye is R, but the images show the other"),
        ("path,patient,eye,fluid\nboth,a,L,1\nboth,a,L,0", "row 3: this eye has other labels"),
        ("path,urgency\nboth,soon", "row 2: urgency is 'soon'"),
        ("path,fluid\nabsent.dcm,1", "row 2: there is no file 'absent.dcm'"),
        ("path,fluid\nsite.toml,1", "row 2: this is not DICOM"),
        ("path,diagnosis\nboth,wet", "lacks a column named urgency"),
        ("path,fluid\nboth,", "No eye in labels.csv has a label"),
    ],
)
def test_ambiguous_labels_are_rejected(tmp_path, text, message):
    for eye in Eye:
        save_scan(tmp_path / f"both/{eye.name.lower()}.dcm", "normal", eye)
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(MaculinkError, match=message):
        run_command("evaluate", "labels.csv")


@pytest.mark.parametrize("options", [(), ("--decisions",)])
def test_evaluates_exported_results(site, tmp_path, options):
    helpers.create_mixed_decisions(site)
    run_command("export", "--out", "labels.csv", *options)
    misses, sensitivities = evaluate_labels(tmp_path)
    assert [miss["missed_findings"] for miss in misses] == [["fluid"]]
    assert sensitivities["fluid", "All devices"] == (2, 3)
    assert sensitivities["fluid", "Maker Other"] == (0, 1)


@pytest.fixture
def decided_scans(site):
    """An acknowledged scan with fluid, and a normal one that the clinician corrected to fluid."""
    for condition in ("fluid", "normal"):
        spool_dataset(site, make_synthetic_scan(helpers.make_new_identity(), condition))
    run_queued_jobs(site)
    studies = factories.load_rows(site, Study)
    for study, request in zip(
        studies, (helpers.ACKNOWLEDGEMENT, helpers.MISSED_FLUID), strict=True
    ):
        factories.decide_study(site, study.id, eyes=[request])
    return studies


@pytest.mark.usefixtures("decided_scans")
def test_regrades_exported_studies_with_bundle(tmp_path):
    run_command("export", "--out", "labels.csv")
    _, sensitivities = evaluate_labels(tmp_path, "--bundle", "oct-default")
    assert sensitivities["fluid", "Heidelberg Engineering Spectralis (OCT)"] == (1, 2)


def test_manifest_labels_one_bscan_of_each_positive_eye(decided_scans, tmp_path):
    run_command("export", "--manifest", "--out", "manifest.csv")
    rows = read_manifest(tmp_path / "manifest.csv", {"fluid": BINARY_GRADES}, Kind.OCT)
    assert [(row.patient, row.split) for row in rows if row.labels["fluid"]] == [
        (f"patient-{study.patient_id}", assign_split(study.patient_id)) for study in decided_scans
    ]
    assert 0 not in {row.labels["fluid"] for row in rows}
    with (tmp_path / "manifest.csv").open() as file:
        assert "Anna" not in str(list(csv.reader(file)))


def test_manifest_without_labels_is_an_error():
    with pytest.raises(MaculinkError, match="No stored image"):
        run_command("export", "--manifest")
