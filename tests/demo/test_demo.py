import pytest
from PIL import Image

from maculink.demo import synthetic_oct
from maculink.demo.mock_pacs import MockPacs
from maculink.demo.runner import DemoSite
from maculink.demo.samples import build_manifest_studies
from maculink_models.errors import MaculinkError


@pytest.fixture
def build_sample(tmp_path):
    Image.fromarray(synthetic_oct.generate_bscan()).save(tmp_path / "scan.png")

    def build_sample(eye="R", fluid="0"):
        rows = f"path,patient,split,eye,fluid,scan_width_mm\nscan.png,p,test,{eye},{fluid},5.9"
        (tmp_path / "m.csv").write_text(rows)
        (study,) = build_manifest_studies(tmp_path / "m.csv")
        return study

    return build_sample


def test_unknown_laterality_value_is_rejected(build_sample):
    assert build_sample(eye="left").datasets[0].ImageLaterality == "L"
    assert "sent as a right eye" in build_sample(eye="").description
    with pytest.raises(MaculinkError, match="row 2: eye is 'gauche'"):
        build_sample(eye="gauche")


def test_unlabelled_image_is_described_as_unlabelled(build_sample):
    assert build_sample(fluid="").description == "scan.png (not labelled)"


def test_save_reports_removes_only_previous_output(site, tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    for name in ("study-1-heatmap-9.png", "study-1-heatmap-9 copy.png", "notes.txt"):
        (output_directory / name).touch()
    DemoSite(site, None, MockPacs()).save_reports([], output_directory)
    assert {path.name for path in output_directory.iterdir()} == {
        "study-1-heatmap-9 copy.png",
        "notes.txt",
    }
