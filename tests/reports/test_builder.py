"""Which files a report has, their size, and their reuse by later versions."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from maculink.demo.png_export import save_report_images
from maculink.domain.results import Eye, GradeStatus, ModelVersion, Urgency
from maculink.reports.key_images import MAX_HEATMAP_PAGES_PER_EYE
from maculink.reports.types import ReportVersion
from maculink_models.types import Kind
from tests.reports.factories import (
    IDENTITY,
    PATIENT,
    REPORT_VERSION,
    StudyBuilder,
    read_dataset,
    select_files,
)

SECOND_VERSION = ReportVersion(2, REPORT_VERSION.created_at)


def index_by_content_key(files):
    return {file.content_key: file.reference for file in files if file.content_key}


def list_built_roles(files):
    return [file.role for file in files if not file.is_reused]


def test_report_files_are_ordered_by_role(study):
    study.add_measured_scan(wet=[23, 24])
    study.add_photograph(Eye.LEFT)
    study.add_ungraded(GradeStatus.UNGRADABLE, "too dark", Kind.FUNDUS)
    files = study.build_report()
    assert list_built_roles(files) == ["sr", "summary", "pdf", "heatmap", "heatmap", "segmentation"]
    assert [read_dataset(file).Laterality for file in select_files(files, "heatmap")] == ["R", "L"]
    for file in files:
        dataset = read_dataset(file)
        assert dataset.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
        assert dataset.StudyInstanceUID == IDENTITY.study_instance_uid
        assert dataset.SOPInstanceUID == file.reference.sop_instance_uid
        assert dataset.SeriesInstanceUID == file.reference.series_instance_uid
        assert not any(element.tag.is_private for element in dataset.iterall())


def test_size_is_independent_of_bscan_count():
    sizes = []
    for count in (49, 512):
        study = StudyBuilder()
        scan = study.add_scan(count=count, wet=range(count), key_bscans=(9, 3, 20, 30, 40))
        sizes.append(sum(len(file.content) for file in study.build_report()))
        key = scan.instances[0].key
        assert sorted(study.requested_frames) == [("instance-0", 0), (key, 3), (key, 9), (key, 20)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.001)
    assert sizes[0] < 9_200_000


def test_size_and_memory_are_bounded_for_200_line_scans(study, pages):
    for _ in range(199):
        study.add_scan(count=1, localizer=False)
    scan_with_fluid = study.add_measured_scan(count=1, wet=[0], localizer=False)
    study.add_photograph()
    tracemalloc.start()
    files = study.build_report()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(len(file.content) for file in files) < 25e6
    assert peak_bytes < 60e6
    heatmaps = [read_dataset(file) for file in select_files(files, "heatmap")]
    assert len(heatmaps) == MAX_HEATMAP_PAGES_PER_EYE
    last_sources = [h.SourceImageSequence[0].ReferencedSOPInstanceUID for h in heatmaps[-2:]]
    expected = [a.metadata.sop_instance_uid for a in (scan_with_fluid, study.acquisitions[-1])]
    assert last_sources == expected
    assert "200 were graded; 7 have a heatmap series." in " ".join(pages.summary)


def test_late_scan_builds_only_its_own_images(study):
    study.add_measured_scan(wet=[23, 24])
    first = study.build_report()
    study.add_scan(Eye.LEFT)
    second = study.build_report(report_version=SECOND_VERSION, reusable=index_by_content_key(first))
    assert list_built_roles(second) == ["sr", "summary", "pdf", "heatmap"]
    reused = [file.reference for file in second if file.is_reused]
    assert reused == [file.reference for file in first[3:]]
    assert all(reference.sop_instance_uid.encode() in second[0].content for reference in reused)


def test_decision_builds_no_derived_images(study):
    scan = study.add_measured_scan(wet=[23, 24, 25])
    first = study.build_report()
    study.add_decision(Urgency.ROUTINE, corrected_findings={"fluid": False})
    study.requested_frames.clear()
    second = study.build_report(report_version=SECOND_VERSION, reusable=index_by_content_key(first))
    assert list_built_roles(second) == ["sr", "summary", "pdf"]
    assert sorted(study.requested_frames) == [("instance-0", 0), (scan.instances[0].key, 23)]


@pytest.mark.parametrize("change", ["name", "model", "grade", "localizer"])
def test_changed_input_prevents_reuse(study, change):
    scan = study.add_measured_scan(wet=[24])
    reusable, identity = index_by_content_key(study.build_report()), IDENTITY
    match change:
        case "name":
            identity = replace(IDENTITY, patient=replace(PATIENT, name="Corrected^Name"))
        case "model":
            instance = replace(scan.instances[0], model=ModelVersion("oct-default", "other"))
            study.replace_last(instances=(instance,))
        case "grade":
            study.replace_last(oct=replace(scan.oct, key_bscans=(3,)))
        case "localizer":
            del study.acquisitions[0]
    files = study.build_report(identity, SECOND_VERSION, reusable)
    assert not select_files(files, "heatmap")[0].is_reused


def test_heatmap_with_missing_image_is_not_reusable(study):
    study.add_scan(wet=[24])
    study.pixels.clear()
    assert index_by_content_key(study.build_report()) == {}


def test_images_can_be_saved_as_png(study, tmp_path):
    study.add_measured_scan(wet=[23, 24])
    files = study.build_report()
    paths = save_report_images([file.content for file in reversed(files)], tmp_path / "new", "a")
    assert [p.name for p in paths] == ["a-summary-1.png", "a-heatmap-1.png", "a-heatmap-2.png"]
    (heatmap,) = select_files(files, "heatmap")
    assert np.array_equal(Image.open(paths[2]), read_dataset(heatmap).pixel_array[1])


@pytest.mark.parametrize(
    ("modules", "excluded"),
    [
        ("reports.types reports.chart_layout domain.formatting", "pydicom cv2"),
        ("reports.key_images reports.bscan_matching", "pydicom reportlab"),
        ("reports.builder", "matplotlib fontTools highdicom"),
    ],
)
def test_modules_do_not_import_heavy_libraries(modules, excluded):
    imports = "; ".join(f"import maculink.{module}" for module in modules.split())
    code = f"import sys; {imports}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(excluded.split()) & set(loaded)
