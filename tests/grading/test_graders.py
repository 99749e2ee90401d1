"""Grading with the shipped bundles."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pydicom import uid

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.demo import datasets as devices
from maculink.demo import synthetic_oct
from maculink.demo.samples import build_manifest_studies, build_sample_studies
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.results import Eye, GradeStatus, Urgency
from maculink.domain.triage import triage_study
from maculink.grading.graders import Graders, grade_file
from maculink.grading.warm_up import load_sample_photograph
from maculink.imaging.pixel_data import read_frames
from maculink.imaging.training_images import read_training_image
from maculink_models.errors import MaculinkError
from maculink_models.fundus import postprocessing as fundus_judge
from maculink_models.fundus.postprocessing import calibrate_logit
from maculink_models.runtime.bundle import open_default_bundle
from maculink_models.types import Kind
from tests.imaging.factories import (
    STUDY,
    build_opt,
    build_photo,
    convert_dicom,
    generate_bscans,
    load_rgb_pixels,
    save_dicom,
)
from tests.support.real_images import list_real_images, needs_real_images


@pytest.fixture(scope="module")
def graders():
    graders = Graders({kind: open_default_bundle(kind) for kind in Kind})
    graders.warm_up()
    return graders


@pytest.fixture
def grade_study(tmp_path, graders):
    def grade_datasets(*datasets, **options):
        paths = [save_dicom(tmp_path, dataset) for dataset in datasets]
        return triage_study(
            assemble_acquisitions([grade_file(p, p.name, graders, **options)[0] for p in paths])
        )

    return grade_datasets


def test_demo_samples_have_expected_urgency(grade_study):
    samples = build_sample_studies()
    assert [grade_study(*s.datasets).urgency for s in samples] == [
        s.expected_urgency for s in samples
    ]
    assert {sample.expected_urgency for sample in samples} == set(Urgency)
    earlier, later = samples[:2]
    assert earlier.identity.patient == later.identity.patient
    assert earlier.identity.date < later.identity.date


def test_result_has_model_version_and_heatmap_per_frame(tmp_path, graders):
    path = save_dicom(
        tmp_path,
        build_opt(
            synthetic_oct.generate_volume("fluid", lines=build_raster_lines(2, height_mm=0.2))
        ),
    )
    result, heatmaps = grade_file(path, "key", graders)
    assert (result.key, result.status, result.device_checked) == ("key", GradeStatus.GRADED, True)
    assert result.model.version == graders.bundles[Kind.OCT].version
    assert [bscan.fluid.present for bscan in result.bscans] == [True, True]
    assert {len(maps) for maps in heatmaps.values()} == {2}
    assert grade_file(convert_dicom(path, "dcmcjpeg"), "key", graders)[0] == result


def test_nan_probability_fails_instance(grade_study, monkeypatch):
    monkeypatch.setattr(
        fundus_judge, "calibrate_logit", lambda _, point: calibrate_logit(math.nan, point)
    )
    result = grade_study(build_photo(load_sample_photograph()))
    assert result.reason == "Right eye: grading failed (the model gave no number)."


def test_multiframe_and_single_instances_grade_equally(grade_study):
    lines = build_raster_lines(7, height_mm=1.5)
    scan = devices.build_spectralis_opt(
        synthetic_oct.generate_volume("fluid", lines=lines), STUDY, lines=lines
    )
    [multiframe] = grade_study(scan).acquisitions
    [joined] = grade_study(*devices.split_into_instances(scan)[::-1]).acquisitions
    assert (joined.incomplete_reason, joined.oct.key_bscans) == (None, multiframe.oct.key_bscans)
    assert joined.oct.fluid.probability == pytest.approx(multiframe.oct.fluid.probability, abs=1e-4)


@pytest.mark.parametrize(("condition", "urgency"), [("normal", "review"), ("fluid", "urgent")])
def test_unchecked_device_detects_fluid_but_cannot_clear(grade_study, condition, urgency):
    scan = build_opt(
        synthetic_oct.generate_bscan(condition), Manufacturer="Other", ManufacturerModelName="OCT 1"
    )
    assert grade_study(scan).urgency == urgency


@pytest.mark.parametrize("shape", [(496, 512), (1, 1), (2, 3000), (3000, 2)])
def test_blank_images_are_ungradable(grade_study, shape):
    black = np.zeros(shape, np.uint8)
    red = np.dstack([black + 200, black, black])
    study = grade_study(build_opt(black), build_photo(np.dstack([black] * 3)), build_photo(red))
    assert [a.status for a in study.acquisitions] == [GradeStatus.UNGRADABLE] * 3
    assert study.urgency is Urgency.REVIEW


def test_secondary_capture_screenshot_is_skipped(grade_study):
    page = np.full((700, 900, 3), 255, np.uint8)
    page[:90], page[300:396, 100:204] = (20, 60, 160), load_rgb_pixels()
    captures = [
        build_photo(pixels, SOPClassUID=uid.SecondaryCaptureImageStorage)
        for pixels in (load_sample_photograph(), page)
    ]
    study = grade_study(*captures, secondary_capture=True)
    assert [a.status for a in study.acquisitions] == [GradeStatus.GRADED, GradeStatus.SKIPPED]


def test_referenced_color_photograph_is_graded(grade_study):
    photograph = build_photo(load_sample_photograph(), lossless=False)
    study = grade_study(
        photograph,
        devices.build_spectralis_opt(synthetic_oct.generate_bscan(), STUDY, localizer=photograph),
    )
    assert [a.status for a in study.acquisitions] == [GradeStatus.GRADED] * 2


def test_missing_file_reason_omits_path(tmp_path, graders):
    result, _ = grade_file(tmp_path / "Anna Sample.dcm", "key", graders)
    assert result.status is GradeStatus.FAILED
    assert result.reason == "the file cannot be read (No such file or directory)"


def test_concurrent_access_loads_grader_once():
    graders = Graders({Kind.OCT: open_default_bundle(Kind.OCT)})
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: graders.get_grader(Kind.OCT), range(4)))) == 1


def test_training_reader_returns_graded_pixels(tmp_path):
    scan = read_training_image(save_dicom(tmp_path, build_opt()))
    assert (scan.kind, scan.spacing.axial_mm) == (Kind.OCT, devices.AXIAL_MM)
    assert np.array_equal(scan.pixels, generate_bscans())
    assert np.array_equal(
        read_training_image(save_dicom(tmp_path, build_photo())).pixels, load_rgb_pixels()
    )
    with pytest.raises(MaculinkError, match="localizer"):
        read_training_image(
            save_dicom(tmp_path, devices.build_spectralis_localizer(generate_bscans()[0], STUDY))
        )


def test_manifest_samples_alternate_test_labels(tmp_path):
    name = save_dicom(tmp_path, build_opt(generate_bscans()[0])).name
    rows = [f"{name},p,test,{fluid},L" for fluid in (0, 0, 0, 1)]
    rows.append(f"{save_dicom(tmp_path, build_opt()).name},q,train,,R")
    (tmp_path / "m.csv").write_text("\n".join(["path,patient,split,fluid,eye", *rows]))
    dry, wet = build_manifest_studies(tmp_path / "m.csv", 2)
    assert (dry.description, wet.description) == (
        f"{name} (labelled: no finding)",
        f"{name} (labelled: fluid)",
    )
    assert wet.datasets[0].ImageLaterality == Eye.LEFT
    assert np.array_equal(wet.datasets[0].pixel_array, generate_bscans()[0])


@needs_real_images
@pytest.mark.parametrize("label", ["CNV", "NORMAL"])
def test_real_scan_urgency_is_independent_of_encoding(tmp_path, graders, label):
    row = list_real_images("oct", split="val", label=label, scan_width_mm="5.9")[0]
    pixels = read_frames(row["path"])
    path = save_dicom(tmp_path, build_opt(pixels))
    percent = build_opt(pixels)
    percent.set_pixel_data(np.rint(pixels / 2.55).astype(np.uint16), "MONOCHROME2", 16)
    paths = [path, convert_dicom(path, "dcmcjpeg +eb"), save_dicom(tmp_path, percent)]
    urgencies = {
        triage_study(assemble_acquisitions([grade_file(p, "key", graders)[0]])).urgency
        for p in paths
    }
    # A neovascular lesion is urgent with fluid, and needs review without.
    [urgency] = urgencies
    assert urgency in ({Urgency.URGENT, Urgency.REVIEW} if label == "CNV" else {Urgency.NONE})


def test_wrong_color_space_is_ungradable_with_its_cause(grade_study):
    photograph = build_photo(load_sample_photograph(), PhotometricInterpretation="YBR_FULL")
    [acquisition] = grade_study(photograph).acquisitions
    assert acquisition.status is GradeStatus.UNGRADABLE
    assert "colour space" in acquisition.reason
