import json

import cv2
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from maculink.cli import training
from maculink.demo import datasets
from maculink_models.runtime.bundle import Bundle, find_bundle

LABELS = {"normal": "0,0", "drusen": "1,0", "fluid": "1,1"}
ONE_STEP = ("--epochs", "1", "--steps-per-epoch", "1", "--device", "cpu")


def run_command(*arguments):
    app = typer.Typer()
    app.command()(training.train)
    app.command("evaluate")(training.evaluate_images)
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def manifest(tmp_path, synthetic_bscan):
    """Image files to train and test on, and the frames of one DICOM volume as `val`."""
    lines = ["path,patient,split,amd,fluid,scan_width_mm,frame,manufacturer,model,mask"]
    volume = np.stack([synthetic_bscan(condition, 1) for condition in LABELS])
    datasets.save_dataset(
        datasets.build_spectralis_opt(volume, datasets.create_study()), tmp_path / "volume.dcm"
    )
    for frame, (condition, labels) in enumerate(LABELS.items(), 1):
        lines.append(f"volume.dcm,v,val,{labels},,{frame},Acme,Scanner 2,")
        for seed, split in ((0, "train"), (2, "test")):
            cv2.imwrite(str(tmp_path / f"{condition}{seed}.png"), synthetic_bscan(condition, seed))
            mask = "mask.png" if condition == "fluid" else ""
            lines.append(f"{condition}{seed}.png,{split},{split},{labels},5.9,,,,{mask}")
    mask = np.zeros((496, 512), np.uint8)
    mask[200:260, 280:400] = 255
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    cv2.imwrite(str(tmp_path / "small.png"), mask[::2])
    (tmp_path / "scans.csv").write_text("\n".join(lines))
    return tmp_path / "scans.csv"


def test_adapted_bundle_is_written_and_evaluated(manifest, tmp_path):
    output_directory, plots = tmp_path / "ours", tmp_path / "plots"
    options = ("--start-from", "oct-default", "--batch-size", 4, *ONE_STEP)
    assert run_command("train", manifest, "--out", output_directory, *options).exit_code == 0
    adapted = Bundle.open(output_directory)
    assert adapted.version != find_bundle("oct-default").version
    assert adapted.thresholds["wet_amd"] == find_bundle("oct-default").thresholds["wet_amd"]
    assert adapted.is_checked_on("ACME Inc.", "Scanner 2")
    assert adapted.is_checked_on("Heidelberg Engineering", "Spectralis")
    assert not list(output_directory.glob(".*"))

    assert (
        run_command(
            "evaluate", manifest, "--bundle", output_directory, "--out", plots, "--record"
        ).exit_code
        == 0
    )
    figures = json.loads((plots / "figures.json").read_text())["figures"]["test"]
    assert figures["tasks"]["Exudative against dry"]["auroc"]["value"] == 1
    assert 0.1 < figures["masks"]["Fluid"]["dice"] < 0.9
    assert {"test-roc.png", "test-confusion.png"} <= {path.name for path in plots.iterdir()}
    assert Bundle.open(output_directory).version == adapted.version
    card = (output_directory / "CARD.md").read_text()
    assert all(text in card for text in ("--start-from oct-default", "Kermany", "Pooled Dice"))
    assert str(tmp_path) not in card
    assert "already holds a bundle" in str(
        run_command("train", manifest, "--out", output_directory).exception
    )


def test_motozawa_recipe_writes_both_networks(manifest, tmp_path):
    output_directory = tmp_path / "paper"
    options = ("--recipe", "oct-motozawa", "--batch-size", 1, *ONE_STEP)
    assert run_command("train", manifest, "--out", output_directory, *options).exit_code == 0
    assert set(Bundle.open(output_directory).manifest["graphs"]) == {"amd", "fluid"}
    assert (output_directory / "transfer.png").exists()
    assert "From scratch" in (output_directory / "CARD.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("v,val,1,1", "v,val,1,0", "No val row has fluid = 1"),
        (",,1,Acme", ",,,Acme", "row 2: the file holds 3 B-scans"),
        ("train,0,0,5.9", "train,0,0,", "row 3: an image file does not hold its scale"),
        ("mask.png", "small.png", "the mask small.png has (248, 512) rows and columns"),
        ("mask.png", "absent.png", "cannot read the mask absent.png"),
        ("normal0.png", "scans.csv", "row 3: cannot read scans.csv as an image"),
    ],
)
def test_invalid_manifest_error_names_cause(manifest, tmp_path, old, new, message):
    manifest.write_text(manifest.read_text().replace(old, new))
    result = run_command("train", manifest, "--out", tmp_path / "x", "--start-from", "oct-default")
    assert message in str(result.exception)
