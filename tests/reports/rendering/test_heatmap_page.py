"""The evidence pages of one acquisition."""

import numpy as np

from maculink.domain.findings import FLUID_DEFINITIONS
from maculink.domain.results import Eye
from tests.reports.factories import ABSENT, PRESENT, read_dataset

LEFT_BSCAN, RIGHT_BSCAN = np.s_[100:400, 280:750], np.s_[100:400, 772:1242]
RIGHT_PHOTOGRAPH = np.s_[100:480, 450:830]


def render_page(study):
    return read_dataset(study.build_file("heatmap")).pixel_array.astype(int)


def has_colour(image, colour):
    return (np.abs(image - colour).max(axis=2) < 45).any()


def test_names_eye_and_bscan_and_has_legend(study, pages):
    study.add_scan(Eye.LEFT, wet=[30, 7])
    study.build_report()
    assert "Left eye  ·  B-scan 31 of 49" in pages.heatmaps[0]
    expected = {"Left eye  ·  B-scan 8 of 49", "Evidence, weak to strong", "Fluid"}
    assert expected <= set(pages.heatmaps[1])


def test_plain_frame_is_beside_its_overlay(study):
    scan = study.add_scan(wet=[30])
    intensities = np.arange(100, 149, dtype=np.uint8).reshape(49, 1, 1)
    study.pixels[scan.instances[0].key] = np.broadcast_to(intensities, (49, 496, 512))
    page = render_page(study)
    assert (page[LEFT_BSCAN] == 130).all()
    assert (page[RIGHT_BSCAN][-1] == 130).all()
    assert (page[RIGHT_BSCAN][..., 2] - page[RIGHT_BSCAN][..., 0]).max() > 150


def test_outlines_are_beside_heat_of_classified_findings(study, pages):
    study.add_measured_scan(wet=[24], dry=[24])
    page = render_page(study)
    assert all(has_colour(page[LEFT_BSCAN], fluid.colour) for fluid in FLUID_DEFINITIONS)
    red_minus_blue = page[RIGHT_BSCAN][..., 0] - page[RIGHT_BSCAN][..., 2]
    assert red_minus_blue.min() == 0
    assert red_minus_blue.max() > 150
    assert {"IRF", "SRF", "PED", "AMD"} <= set(pages.heatmaps[0])


def test_fluid_that_is_not_found_is_not_outlined(study):
    study.add_measured_scan(wet=[24], fluid=ABSENT)
    image = render_page(study)[RIGHT_BSCAN]
    assert [has_colour(image, fluid.colour) for fluid in FLUID_DEFINITIONS] == [False, False, True]


def test_finding_that_is_not_found_has_no_heat(study):
    study.add_photograph()
    assert np.ptp(render_page(study)[RIGHT_PHOTOGRAPH], axis=2).max() == 0
    study.acquisitions.clear()
    study.add_photograph(amd=PRESENT)
    image = render_page(study)[RIGHT_PHOTOGRAPH]
    assert (image[..., 0] - image[..., 2]).min() == 0
    assert (image[..., 0] - image[..., 2]).max() > 150


def test_scan_without_findings_has_one_page(study):
    study.add_scan(key_bscans=(24, 12, 36))
    assert render_page(study).ndim == 3
